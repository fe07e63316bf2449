"""Measure what the plugin costs where it cannot help, on a patched and a stock server.

Both get the same waves of concurrent requests, in turn. Intervals are 95%, from a bootstrap
over the waves. Flags after `--` go to both servers.
"""

import argparse
import sys
import tempfile
import uuid
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import httpx

from scr.config import DEFAULT_MODEL, InvalidInputError
from scrbench import results, server, tiny, workloads
from scrbench.arms import Run, in_parallel
from scrbench.client import Client, Reply, RequestError
from scrbench.edits import Editor

Wave = list[tuple[int, list[int]]]  # Session numbers and their prompts.


def send(client: Client, wave: Wave, salt: str, with_ids: bool, new_tokens: int) -> Run:
    def play(index: int) -> list[Reply]:
        session, prompt = wave[index]
        fields = {"session_id": f"{salt}-{session}"} if with_ids else {}
        return [client.timed(prompt, new_tokens, cache_salt=salt, **fields)]

    return in_parallel(len(wave), len(wave), play)


def compare(
    stock: Client, patched: Client, waves: list[Wave], with_ids: bool, args: argparse.Namespace
) -> bool:
    seconds, differing, requests = [], 0, 0
    for repeat in range(args.repeats):
        salt = uuid.uuid4().hex
        for number, wave in enumerate(waves):
            order = (stock, patched) if (number + repeat) % 2 else (patched, stock)
            runs = {client: send(client, wave, salt, with_ids, args.new_tokens) for client in order}
            seconds.append((runs[stock].seconds, runs[patched].seconds))
            pairs = zip(runs[stock].replies, runs[patched].replies, strict=True)
            differing += sum(one.tokens != other.tokens for (one,), (other,) in pairs)
            requests += len(wave)
    print(
        f"{'with' if with_ids else 'without'} session ids: "
        f"{results.show_ratio(results.ratio(seconds))} of stock's throughput; "
        f"{differing} of {requests} answers differ",
        flush=True,
    )
    return not differing


def waves_of(args: argparse.Namespace) -> list[Wave]:
    if args.trace:
        sessions = [script.turns for script in workloads.from_trace(args.trace, args.model)]
    else:
        texts = [Editor(seed).text(1000) for seed in range(8)]
        sessions = [[text[:end] for end in range(300, 1001, 100)] for text in texts]
    fitting = [[prompt for prompt in own if len(prompt) <= args.max_tokens] for own in sessions]
    if not any(fitting):
        raise InvalidInputError("--max-tokens leaves no prompt")
    print(f"{sum(map(len, fitting))} of {sum(map(len, sessions))} prompts are within --max-tokens")
    rounds = [[(n, p) for n, p in enumerate(turns) if p] for turns in zip_longest(*fitting)]
    size = args.concurrency
    return [own[start : start + size] for own in rounds for start in range(0, len(own), size)]


def measure(args: argparse.Namespace, stack: ExitStack) -> bool:
    waves, model = waves_of(args), args.model
    if args.tiny:
        model = tiny.build("llama", Path(stack.enter_context(tempfile.TemporaryDirectory())))
    flags = ["--model-path", model, *args.server_flags]
    stock, patched = (
        Client(stack.enter_context(server.running(own)).url)
        for own in ([*flags, "--scr-disable"], flags)
    )
    print(f"{'a tiny random Llama' if args.tiny else model}, {results.hardware()}")
    for client in (stock, patched):  # So that neither pays for the first use of a kernel.
        send(client, waves[0][:1], "warm-up", True, args.new_tokens)
    same = [compare(stock, patched, waves, with_ids, args) for with_ids in (True, False)]
    return all(same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--tiny", action="store_true", help="serve a model so small that it hides no overhead")
    add("--trace", help="append-only chat requests; default: seeded sessions")
    add("--max-tokens", type=int, default=8000, help="leave out longer prompts (default 8000)")
    add("--concurrency", type=int, default=8, help="requests per wave (default 8)")
    add("--repeats", type=int, default=3)
    add("--new-tokens", type=int, default=4)
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.concurrency, args.repeats, args.new_tokens) < 1:
        parser.error("--concurrency, --repeats and --new-tokens must be positive")
    if args.tiny and args.model != DEFAULT_MODEL:
        parser.error("--tiny and --model exclude each other")
    try:
        with ExitStack() as stack:
            same = measure(args, stack)
    except (InvalidInputError, RequestError, server.StartError, httpx.HTTPError, OSError) as error:
        sys.exit(f"overhead: {error}")
    sys.exit(0 if same else "Answers differ.")


if __name__ == "__main__":
    main()
