"""Watch a small model delete a turn from its own context, and see what that edit costs.

Flags after `--` go to the server that this starts.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import openai

from scr.agent import Agent, AgentError, Endpoint, Run, Sandbox, Step
from scr.agent.command import describe
from scr.config import InvalidInputError
from scr.report import Report
from scr.spans import total_length
from scr.text import printable
from scrbench import server

TASK = "Run each command that I give you, once, and then say in one sentence what it printed."
FILES = ("old.log", "build.log", "test.log")
COMMANDS = [*(f"cat {name}" for name in FILES), "sed -i 1,4d $CONTEXT"]


def play(url: str, folder: Path, sandboxed: bool) -> list[Report]:
    (work := folder / "work").mkdir()
    for name in FILES:
        (work / name).write_text("".join(f"{name}, step {n}: passed\n" for n in range(25)))
    remote, reports = Endpoint(url), []

    def show(step: Step) -> None:
        print(f"  {describe(step)}", flush=True)
        reports.append(Report.from_json(step.response["sglext"]["scr"]))

    with closing(Run.create(folder / "run", TASK)) as run:
        agent = Agent(
            run,
            lambda body: remote({**body, "temperature": 0, "max_tokens": 200}),
            Sandbox(work, enabled=sandboxed),
            max_steps=4,
            on_step=show,
        )
        for command in COMMANDS:
            print(f"user: Run: {command}", flush=True)
            agent.deliver(f"Run: {command}")
            print(f"agent: {printable(agent.work())}")
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-4.0-350m", help="default %(default)s")
    add("--url", help="use this running `scr serve`, which must parse tool calls")
    add("--no-sandbox", action="store_true", help="run the model's commands without bwrap")
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    flags = ["--model-path", args.model, "--tool-call-parser", "qwen25", *args.server_flags]
    try:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            url = args.url or stack.enter_context(server.running(flags)).url
            url = url.rstrip("/").removesuffix("/v1")
            reports = play(f"{url}/v1", folder, not args.no_sandbox)
    except (InvalidInputError, AgentError, server.StartError, openai.OpenAIError) as error:
        sys.exit(f"agent_demo: {error}")
    edits = [report for report in reports if any(span.shift for span in report.spans)]
    if not edits:
        sys.exit("agent_demo: the model did not edit its context")
    computed = sum(report.computed_tokens for report in edits)
    moved = total_length(span for report in edits for span in report.spans if span.shift)
    print(
        f"After the edit, SCR moved {moved} tokens and computed {computed}. "
        f"A prefix cache would have computed all {moved + computed}."
    )


if __name__ == "__main__":
    main()
