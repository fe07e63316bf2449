"""What the plugin costs where it cannot help: a patched server against a stock one.

Both get the same waves of concurrent requests, in turn. Flags after `--` go to both servers.
"""

import argparse
import sys
import uuid
from itertools import zip_longest

from scr.config import DEFAULT_MODEL
from scrbench import results, server, workloads
from scrbench.arms import Run, in_parallel
from scrbench.client import Client, Reply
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
    ratios, differing, requests = [], 0, 0
    for repeat in range(args.repeats):
        salt, seconds = uuid.uuid4().hex, {stock: 0.0, patched: 0.0}
        for number, wave in enumerate(waves):
            order = (stock, patched) if (number + repeat) % 2 else (patched, stock)
            runs = [send(client, wave, salt, with_ids, args.new_tokens) for client in order]
            for client, run in zip(order, runs, strict=True):
                seconds[client] += run.seconds
            pairs = zip(runs[0].replies, runs[1].replies, strict=True)
            differing += sum(one.tokens != other.tokens for (one,), (other,) in pairs)
            requests += len(wave)
        ratios.append(seconds[stock] / seconds[patched])
    print(
        f"{'with' if with_ids else 'without'} session ids: "
        f"{results.show(results.spread(ratios), 100, 1)}% of stock's throughput; "
        f"{differing} of {requests} answers differ",
        flush=True,
    )
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--trace", help="append-only chat requests; default: seeded sessions")
    parser.add_argument("--max-tokens", type=int, default=8000, help="leave out longer prompts")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=4)
    parser.add_argument("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trace:
        sessions = [script.turns for script in workloads.from_trace(args.trace, args.model)]
    else:
        texts = [Editor(seed).text(1000) for seed in range(8)]
        sessions = [[text[:end] for end in range(300, 1001, 100)] for text in texts]
    sessions = [[prompt for prompt in own if len(prompt) <= args.max_tokens] for own in sessions]
    waves = [[(n, p) for n, p in enumerate(wave) if p] for wave in zip_longest(*sessions)]
    if not waves:
        parser.error("--max-tokens leaves no prompt")

    flags = ["--model-path", args.model, *args.server_flags]
    with server.running([*flags, "--scr-disable"]) as stock, server.running(flags) as patched:
        print(f"{args.model}, {results.hardware()}")
        clients = Client(stock.url), Client(patched.url)
        same = [compare(*clients, waves, with_ids, args) for with_ids in (True, False)]
    sys.exit(0 if all(same) else "Answers differ.")


if __name__ == "__main__":
    main()
