"""Measure how long a request waits for the idle refresh, compared with one chunk of it.

Short requests arrive at random moments of a long session's refresh. A wait is the time to the
first token, less the median on the idle server. A chunk costs more the deeper it lies, so each
wait is held against a plain request that computes as many tokens at the same depth.
Flags after `--` go to the server.
"""

import argparse
import random
import statistics
import sys
import time
import uuid

from scr.config import DEFAULT_MODEL
from scrbench import results, server
from scrbench.client import Client
from scrbench.edits import Editor

DELETED = 100  # Tokens that the edit takes from the session's start.


def probe(client: Client, editor: Editor) -> float:
    return client.timed(editor.text(1), 1).first_token_seconds


def chunks_done(client: Client, chunk: int) -> int:
    """The HTTP process answers this alone, so it does not wait for a chunk."""
    return round(client.metrics().get("refresh_tokens_total", 0) / chunk)


def one_refresh(client: Client, chunk: int, count: int, seed: int) -> list[tuple[float, float]]:
    """Return each request's wait, and the time of the chunk that it met."""
    editor, rng = Editor(seed), random.Random(seed)
    idle = statistics.median(probe(client, editor) for _ in range(9))
    # The edited turn computes its first tokens exactly, and the refresh begins after them.
    exact = client.info()["scr"]["repair_tokens"]
    old = editor.text(DELETED + exact + count * chunk)
    client.timed(old[:exact], 1)
    ends = range(exact + chunk, exact + count * chunk + 1, chunk)
    costs = [client.timed(old[:end], 1).first_token_seconds for end in ends]

    session, first = uuid.uuid4().hex, chunks_done(client, chunk)
    client.timed(old, 1, session_id=session)
    if not (report := client.timed(old[DELETED:], 1, session_id=session).report).spans:
        sys.exit(f"refresh: the edit reused nothing ({report.reason}), so there is no refresh")
    rows: list[tuple[float, float]] = []
    deadline = time.monotonic() + 60 + 10 * sum(costs)
    while time.monotonic() < deadline:
        time.sleep(rng.uniform(0, min(costs)))
        if (before := chunks_done(client, chunk) - first) >= count:
            return rows
        rows.append((probe(client, editor) - idle, costs[before]))
    sys.exit("refresh: the server did not finish the refresh; is its pool too small?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chunks", type=int, default=12, help="the session's length (default 12)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.chunks < 2 or args.repeats < 1:
        parser.error("--chunks must be at least 2, and --repeats at least 1")

    flags = ["--model-path", args.model, "--scr-refresh", "idle", "--enable-metrics"]
    with server.running([*flags, *args.server_flags]) as running:
        client = Client(running.url)
        chunk = client.info()["scr"]["refresh_chunk_tokens"]
        runs = [one_refresh(client, chunk, args.chunks, seed) for seed in range(args.repeats)]
    waits, costs = zip(*(row for run in runs for row in run), strict=True)
    ratios = [wait / cost for wait, cost in zip(waits, costs, strict=True)]
    print(f"{args.model}, {results.hardware()}; median (min-max) of {len(waits)} requests")
    print(f"a chunk of {chunk} tokens: {results.show(results.spread(costs), 1000)} ms")
    print(f"the wait: {results.show(results.spread(waits), 1000)} ms")
    print(f"the wait over its chunk: {results.show(results.spread(ratios), digits=2)}")


if __name__ == "__main__":
    main()
