"""Run a ledger task under each of the agent's policies, with and without Suffix Cache Reuse.

By default a script writes the replies and the server prefills every request: that measures
cost and that nothing is lost, not a model's accuracy. Flags after `--` go to the server.
The runs are kept beside `--out`, and the same command goes on with them after a stop.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import httpx
import openai
from rich import box
from rich.console import Console
from rich.table import Table

from scr.agent import AgentError
from scr.config import DEFAULT_MODEL, InvalidInputError, Reuse
from scrbench import ledger, results, server
from scrbench.client import Client, RequestError
from scrbench.ledger_run import ARMS, LedgerRun, Setup

SHOWN = "policy scr right_answers balances details rule_followed evidence_kept computed_tokens"


def show(rows: list[dict[str, Any]], setup: Setup) -> None:
    table = Table(*(name.replace("_", "\n") for name in SHOWN.split()), box=box.SIMPLE_HEAD)
    for row in sorted(rows, key=lambda row: (-row["right_answers"], row["computed_tokens"])):
        table.add_row(*(str(row[name]) for name in SHOWN.split()))
    print(
        f"Replies are {setup.replies}. There are {rows[0]['inputs']} inputs, 3 questions about "
        f"balances, and {setup.details} about details."
    )
    Console(width=100).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--url", help="use this running `scr serve`")
    add("--live", action="store_true", help="let the model write the answers, notes and scripts")
    add("--policies", nargs="+", choices=ARMS, default=ARMS, help="fold: the keeper, with a fold")
    add("--reuse", choices=get_args(Reuse), default="safe")
    add("--budget", type=int, default=1800, help="tokens (default 1800)")
    add("--batches", type=int, default=36)
    add("--updates", type=int, default=20, help="per batch, of about 6 tokens each")
    add("--memos", type=int, default=8, help="of about 80 tokens; the first half are asked about")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="runs at the same time; they then share their seconds")
    add("--no-sandbox", action="store_true")
    add("--out", type=Path, default=Path("results/agent_policies.json"))
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.jobs, args.batches, args.updates) < 1 or not 0 <= args.memos <= ledger.MAX_MEMOS:
        parser.error(f"counts must be positive, and --memos from 0 to {ledger.MAX_MEMOS}")
    try:
        with ExitStack() as stack:
            flags = ["--model-path", args.model, *args.server_flags]
            url = args.url or stack.enter_context(server.running(flags)).url
            url = url.rstrip("/").removesuffix("/v1")
            if "scr" not in (info := Client(url).info()):
                raise InvalidInputError(f"{url} does not serve with Suffix Cache Reuse")
            setup = Setup(**{name: getattr(args, name) for name in Setup._fields})
            setup = setup._replace(model=info["model_path"])
            runs = [
                LedgerRun(args.out.with_suffix(".runs"), setup, policy, scr)
                for policy in dict.fromkeys(args.policies)
                for scr in (False, True)
            ]
            pool = ThreadPoolExecutor(args.jobs)
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            rows = list(pool.map(lambda run: run.play(url, not args.no_sandbox), runs))
    except (InvalidInputError, AgentError, RequestError, server.StartError) as error:
        sys.exit(f"agent_policies: {error}")
    except (httpx.HTTPError, openai.OpenAIError) as error:
        sys.exit(f"agent_policies: {args.url or 'its own server'}: {error}")
    except KeyboardInterrupt:
        sys.exit("agent_policies: stopped. The same command goes on from here.")
    show(rows, setup)
    results.write(args.out, hardware=results.hardware(), replies=setup.replies, results=rows)
    print(f"The runs are in {runs[0].folder.parent}. Remove that folder to measure again.")


if __name__ == "__main__":
    main()
