"""Run the command `scr agent`."""

import argparse
import os
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openai

from scr.agent import POLICIES, Agent, AgentError, Endpoint, Run, Sandbox, Step
from scr.agent.replies import sendable
from scr.text import printable

# A resumed run keeps these, unless they are given again. Permissions are never kept.
_DEFAULTS: dict[str, Any] = {
    "url": "http://127.0.0.1:30000/v1",
    "model": None,
    "policy": "clm",
    "budget": 32_000,
    "work": ".",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scr agent",
        description="Run an agent that edits its own context. The API key is OPENAI_API_KEY.",
    )
    add = parser.add_argument
    add("task", nargs="?", help="what to do; with --resume, further input")
    add("--url", help=f"an OpenAI-compatible endpoint (default {_DEFAULTS['url']})")
    add("--model", help="default: the first that the endpoint lists")
    add("--policy", choices=POLICIES, help="who makes room (default clm: the model itself)")
    add("--budget", type=int, help=f"most tokens in a request (default {_DEFAULTS['budget']})")
    add("--work", metavar="FOLDER", help="where commands run and may write (default: here)")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--run", type=Path, metavar="FOLDER", help="default: a new one in ~/.local/state/scr")
    where("--resume", type=Path, metavar="FOLDER", help="go on with this run")
    add("--restore", type=int, metavar="VERSION", help="with --resume: from this context")
    add("--max-steps", type=int, default=200, help="default 200")
    add("--timeout", type=float, default=120, help="seconds for a command (default 120)")
    add("--allow-network", action="store_true", help="let commands use the network")
    add("--no-sandbox", action="store_true", help="run commands unconfined, with your rights")
    return parser


def describe(step: Step) -> str:
    """Return the step's time, its reuse and its commands, in one line."""
    line = f"{step.run.folder.name}, version {step.run.version}: {step.seconds:.1f} s"
    if report := (step.response.get("sglext") or {}).get("scr"):
        counts = (f"{report[f'{kind}_tokens']} {kind}" for kind in ("prefix", "reused", "computed"))
        line += f"; {', '.join(counts)}" + (f" ({report['reason']})" if report["reason"] else "")
    for call in sendable(step.response["choices"][0].get("message") or {}).get("tool_calls", []):
        line += f"; {call['function']['arguments'][:100]}"
    return printable(line)


def _show(step: Step) -> None:
    print(describe(step), file=sys.stderr)


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.resume and (not args.task or args.restore is not None):
        parser.error("give a task, or --resume a run (which --restore needs)")
    if not all(0 < n < 1e9 for n in (args.budget, args.max_steps, args.timeout) if n is not None):
        parser.error("--budget, --max-steps and --timeout must be positive")
    run = Run(args.resume) if args.resume else None
    given = {name: value for name in _DEFAULTS if (value := getattr(args, name)) is not None}
    settings = _DEFAULTS | (run.settings if run else {}) | given
    work = settings["work"] = os.path.realpath(str(settings["work"]))
    sandbox = Sandbox(Path(work), args.allow_network, args.timeout, not args.no_sandbox)
    if run is None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        folder = args.run or state / "scr" / f"{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
        sandbox.check(folder)
        run = Run.create(folder, args.task, **settings)
    print(f"The run is kept in {printable(str(run.folder))}", file=sys.stderr)

    endpoint, policy = Endpoint(settings["url"], settings["model"]), POLICIES[settings["policy"]]()
    agent = Agent(run, endpoint, sandbox, policy, settings["budget"], args.max_steps, _show)
    if args.restore is not None:
        run.save(run.load(args.restore))
    if args.resume and args.task:
        agent.deliver(args.task)
    try:
        answer = agent.work()
    except (AgentError, openai.OpenAIError) as error:
        cause = f"{settings['url']}: {error}" if isinstance(error, openai.OpenAIError) else error
        sys.exit(printable(f"scr: {cause} (go on with --resume {run.folder})"))
    print(printable(answer, keep="\n\t") if sys.stdout.isatty() else answer)
