"""Check that SCR computes no more than stock SGLang. It counts tokens, so a tiny model will do.

Flags after `--` go to the server.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from scrbench import server, tiny, traffic
from scrbench.client import Client

FAMILIES = {"dense": "llama", "hybrid": "qwen3_5"}
FLAGS = ("--max-total-tokens", 16384, "--max-running-requests", 4, "--max-mamba-cache-size", 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=FAMILIES, default="dense")
    parser.add_argument("--url", help="use this server, and flush its cache again and again")
    parser.add_argument("--seeds", type=int, default=1, help="of the random kind, `mixed`")
    parser.add_argument("--full", action="store_true", help="fill the pools before each play")
    parser.add_argument("--kinds", nargs="+", metavar="NAME", help="default: all of the model's")
    parser.add_argument("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    limits = {kind.__name__: (kind, most) for kind, most in traffic.LIMITS[args.model].items()}
    if unknown := set(args.kinds or ()) - limits.keys():
        parser.error(f"no kind {min(unknown)!r}; there are {', '.join(limits)}")
    over = []
    with ExitStack() as stack:
        if (url := args.url) is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags = ["--model-path", tiny.build(FAMILIES[args.model], folder), *FLAGS]
            flags += ["--scr-reuse", "all"]  # Most edits of random tokens are corrections.
            url = stack.enter_context(server.running([*flags, *args.server_flags])).url
        for name in args.kinds or limits:
            kind, most = limits[name]
            for seed in range(args.seeds if kind is traffic.mixed else 1):
                shares = traffic.compare(Client(url), kind, seed, full=args.full)
                for who, share in shares.items():
                    print(
                        f"{name:22} {who:9} {share:.2f} of stock's tokens (limit {most})",
                        flush=True,
                    )
                    over += [name] * (share > most)
    sys.exit(f"Over the limit: {', '.join(over)}" if over else 0)


if __name__ == "__main__":
    main()
