"""Run the command `scr agent`."""

import argparse
import os
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

import openai

from scr.agent import POLICIES, Agent, AgentError, Endpoint, Run, Sandbox, Step
from scr.agent.fold import Batch
from scr.agent.replies import sendable
from scr.config import InvalidInputError, Reuse
from scr.text import printable

# A resumed run keeps these, unless they are given again. Permissions are never kept.
_DEFAULTS: dict[str, Any] = {
    "url": "http://127.0.0.1:30000/v1",
    "model": None,
    "policy": "clm",
    "budget": 32_000,
    "work": ".",
    "reuse": None,
    "clean_output": False,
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
    add(
        "--fold", nargs="+", type=Path, default=[], metavar="FILE", help="batches, to fold in order"
    )
    add(
        "--reuse",
        choices=get_args(Reuse),
        help="all: also after a correction (default: the server's)",
    )
    add(
        "--clean-output",
        action=argparse.BooleanOptionalAction,
        help="drop colours and progress lines",
    )
    add("--max-subagents", type=int, default=8, help="that run at the same time (default 8)")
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
    sys.stderr.write(describe(step) + "\n")  # In one write, since subagents share the stream.


def _text(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {file} as UTF-8 text: {error}") from None
    if "\0" in text:
        raise InvalidInputError(f"{file} has a NUL character, so it is not UTF-8 text")
    return text


def _sum_up(agent: Agent) -> None:
    fold, counts = agent.run.fold, agent.cleaning
    if waiting := fold.waiting():
        print(printable(f"{len(waiting)} batches are not folded: {fold.problem}"), file=sys.stderr)
    if printed := counts["printed"]:
        saved = printed - counts["cleaned"]
        line = (
            f"Cleaning saved {saved:,} of {printed:,} characters of output ({saved / printed:.1%})"
        )
        print(line, file=sys.stderr)


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.resume and (not args.task or args.restore is not None):
        parser.error("give a task, or --resume a run (which --restore needs)")
    limits = args.budget, args.max_steps, args.timeout, args.max_subagents
    if not all(0 < n < 1e9 for n in limits if n is not None):
        parser.error("--budget, --max-steps, --timeout and --max-subagents must be positive")
    files = {os.path.realpath(file): file for file in args.fold}
    batches = [Batch(_text(file), source) for source, file in files.items()]
    run = Run(args.resume) if args.resume else None
    given = {name: value for name in _DEFAULTS if (value := getattr(args, name)) is not None}
    settings = _DEFAULTS | (run.settings if run else {}) | given
    work = settings["work"] = os.path.realpath(str(settings["work"]))
    sandbox = Sandbox(Path(work), args.allow_network, args.timeout, not args.no_sandbox)
    if run is None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        folder = args.run or state / "scr" / f"{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:6]}"
        sandbox.check(folder)
        run = Run.create(folder, args.task, batches, **settings)
    print(f"The run is kept in {printable(str(run.folder))}", file=sys.stderr)
    with closing(run):
        answer = _work(run, sandbox, settings, args, batches)
    print(printable(answer, keep="\n\t") if sys.stdout.isatty() else answer)


def _work(
    run: Run,
    sandbox: Sandbox,
    settings: dict[str, Any],
    args: argparse.Namespace,
    batches: list[Batch],
) -> str:
    endpoint, policy = Endpoint(settings["url"], settings["model"]), POLICIES[settings["policy"]]()
    if args.restore is not None:
        run.restore(args.restore)
    options = {name: settings[name] for name in ("budget", "reuse", "clean_output")}
    options |= {"max_steps": args.max_steps, "max_subagents": args.max_subagents}
    agent = Agent(run, endpoint, sandbox, policy, on_step=_show, **options)
    # All input is stored before the first request, which may fail.
    if args.resume:
        agent.add_batches(batches)
        if args.task:
            agent.deliver(args.task)
    try:
        answer = agent.work()
    except (AgentError, openai.OpenAIError) as error:
        cause = f"{settings['url']}: {error}" if isinstance(error, openai.OpenAIError) else error
        sys.exit(printable(f"scr: {cause} (go on with --resume {run.folder})"))
    _sum_up(agent)
    return answer
