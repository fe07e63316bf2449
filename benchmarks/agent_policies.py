"""Run a ledger task under each of the agent's policies, with and without Suffix Cache Reuse.

By default a script writes the replies and the server prefills every request: that measures
cost and that no batch is lost, not a model's accuracy. Flags after `--` go to the server.
"""

import argparse
import re
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import httpx
import openai
from rich import box
from rich.console import Console
from rich.table import Table

from scr.agent import POLICIES, Agent, AgentError, Endpoint, Run, Sandbox, Step
from scr.config import DEFAULT_MODEL, InvalidInputError
from scr.report import Report
from scrbench import ledger, results, server
from scrbench.client import Client, RequestError


def play(args: argparse.Namespace, url: str, policy: str, reuse: bool) -> dict[str, Any]:
    task = ledger.Ledger.seeded(args.seed, args.batches, args.updates)
    flops = Client(url).flop_model()
    remote, salt = Endpoint(f"{url}/v1"), uuid.uuid4().hex
    steps: list[Step] = []

    def endpoint(body: dict[str, Any]) -> dict[str, Any]:
        body = {"temperature": 0, "max_tokens": 160, **body, "cache_salt": salt}
        body["scr"] = {"reuse": "all"}  # The paper's setting: the model may update any of its text.
        return remote(body if reuse else {**body, "session_id": None})

    with tempfile.TemporaryDirectory() as folder:
        (work := Path(folder, "work")).mkdir()
        with closing(Run.create(Path(folder, "run"), ledger.TASK)) as run:
            model = endpoint if args.live else ledger.scripted(endpoint)
            parts = Sandbox(work, enabled=not args.no_sandbox), POLICIES[policy]()
            agent = Agent(run, model, *parts, args.budget, max_steps=4, on_step=steps.append)
            started, answers, failures = time.perf_counter(), {}, 0
            for text in (*task.batches, *task.questions):
                agent.deliver(text)
                try:
                    answers[text] = re.findall(r"-?\d+", agent.work())[-1:]
                except AgentError:  # It rambled or looped, which counts as a wrong answer.
                    answers[text], failures = [], failures + 1
            seconds = time.perf_counter() - started
        archive = {file.name: file.read_text() for file in (run.folder / "archive").iterdir()}

    reports = [Report.from_json(step.response["sglext"]["scr"]) for step in steps]
    generated = [step.response["usage"]["completion_tokens"] for step in steps]
    return {
        "policy": policy,
        "scr": reuse,
        "right_answers": sum(answers[q] == [str(n)] for q, n in task.questions.items()),
        "unanswered": failures,
        "batches_lost": len(set(task.batches) - set(archive.values())),
        "largest_request": max(report.prompt_tokens for report in reports),
        "overflows": sum(name.startswith("overflow") for name in archive),
        "computed_tokens": sum(report.computed_tokens for report in reports),
        "modelled_flops": flops and sum(map(flops.of_turn, reports, generated)),
        "request_seconds": round(sum(step.seconds for step in steps), 1),
        "seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--url", help="use this running `scr serve`")
    add("--live", action="store_true", help="let the model write the replies")
    add("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    add("--budget", type=int, default=1500, help="tokens (default 1500)")
    add("--batches", type=int, default=36)
    add("--updates", type=int, default=20, help="per batch, of about 6 tokens each")
    add("--seed", type=int, default=0)
    add("--no-sandbox", action="store_true")
    add("--out", type=Path, default=Path("results/agent_policies.json"))
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        with ExitStack() as stack:
            flags = ["--model-path", args.model, *args.server_flags]
            url = args.url or stack.enter_context(server.running(flags)).url
            url = url.rstrip("/").removesuffix("/v1")
            if "scr" not in Client(url).info():
                raise InvalidInputError(f"{url} does not serve with Suffix Cache Reuse")
            rows = [play(args, url, p, reuse) for p in args.policies for reuse in (False, True)]
    except (InvalidInputError, AgentError, RequestError, server.StartError) as error:
        sys.exit(f"agent_policies: {error}")
    except (httpx.HTTPError, openai.OpenAIError) as error:
        sys.exit(f"agent_policies: {args.url}: {error}")
    replies = "the model's" if args.live else "scripted"
    table = Table(*(name.replace("_", "\n") for name in rows[0]), box=box.SIMPLE_HEAD)
    for row in rows:
        flops = row["modelled_flops"]
        shown = {**row, "modelled_flops": f"{flops:.3g}" if flops else "-"}
        table.add_row(*map(str, shown.values()))
    Console(width=130).print(f"Replies are {replies}; there are three questions.", table)
    results.write(args.out, hardware=results.hardware(), replies=replies, results=rows)


if __name__ == "__main__":
    main()
