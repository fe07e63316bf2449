"""Measure what the shadow and the audit cost, each against a server without it.

Several agents replay one log's sessions at once, with no pause, on each server in turn. Intervals
are 95%, from a bootstrap over the repeats. Flags after `--` go to all servers.
"""

import argparse
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from scr.config import DEFAULT_MODEL, InvalidInputError
from scrbench import results, server, tiny, workloads
from scrbench.arms import Run, in_parallel
from scrbench.client import Client, Reply, RequestError
from scrbench.workloads import Script

# By comparison: the flags without the feature, and with it.
PAIRS = {
    "shadow": ("--scr-disable", "--scr-shadow 1"),
    "audit": ("", "--scr-audit 0.02"),
    "audit-all": ("", "--scr-audit 1"),
}


def play(client: Client, scripts: list[Script], args: argparse.Namespace) -> Run:
    def agent(index: int) -> list[Reply]:
        own, turns = uuid.uuid4().hex, scripts[index % len(scripts)].turns
        return [client.timed(t, args.new_tokens, session_id=own, cache_salt=own) for t in turns]

    run = in_parallel(args.agents, args.agents, agent)
    client.flush()  # Or audits would go on while the other server is timed.
    return run


def compare(name: str, model: Any, scripts: list[Script], args: argparse.Namespace) -> Any:
    flags = ["--model-path", model, "--enable-metrics", "--sleep-on-idle", *args.server_flags]
    with ExitStack() as stack:
        servers = (stack.enter_context(server.running(flags + own.split())) for own in PAIRS[name])
        without, feature = clients = [Client(each.url) for each in servers]
        seconds, same = [], []
        for repeat in range(args.repeats + 1):  # The first only warms up.
            runs = {each: play(each, scripts, args) for each in clients[:: 1 if repeat % 2 else -1]}
            seconds += [(runs[without].seconds, runs[feature].seconds)] if repeat else []
            answers = ([r.tokens for own in runs[each].replies for r in own] for each in clients)
            same += [one == other for one, other in zip(*answers, strict=True)]
        audits = sum(n for key, n in feature.metrics().items() if key.startswith("audit_kl_count"))
    share = results.ratio(seconds)
    print(
        f"{PAIRS[name][1]}: {results.show_ratio(share)} of the throughput without; "
        f"{same.count(False)} of {len(same)} answers differ; {audits:.0f} audits ended",
        flush=True,
    )
    return {
        "throughput": share,
        "seconds": seconds,
        "differing": same.count(False),
        "audits": audits,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("trace", help="a log of requests")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--model", default=DEFAULT_MODEL)
    which("--tiny", action="store_true", help="serve a model so small that it hides no overhead")
    add("--compare", nargs="+", choices=PAIRS, default=list(PAIRS))
    add("--agents", type=int, default=4)
    add("--repeats", type=int, default=10)
    add("--new-tokens", type=int, default=32)
    add("--out", type=Path, default=Path("results/rollout.json"))
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if min(args.agents, args.repeats, args.new_tokens) < 1:
        parser.error("--agents, --repeats and --new-tokens must be positive")
    try:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny.build("llama", Path(folder)) if args.tiny else args.model
            scripts = workloads.from_trace(args.trace, str(model))
            print(f"{'a tiny random Llama' if args.tiny else model}, {results.hardware()}")
            found = {name: compare(name, model, scripts, args) for name in args.compare}
    except (InvalidInputError, RequestError, server.StartError, httpx.HTTPError, OSError) as error:
        sys.exit(f"rollout: {error}")
    results.write(args.out, hardware=results.hardware(), results=found)
    sys.exit("Answers differ." if any(each["differing"] for each in found.values()) else 0)


if __name__ == "__main__":
    main()
