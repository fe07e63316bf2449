"""Measure how the time and the memory of `scr replay` grow with a log's length.

Other flags go to `scr replay`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

TURNS = 5


def write_log(path: Path, requests: int) -> None:
    """Write short conversations with a timestamp, ten at a time. One in twenty can reuse text."""
    with path.open("w") as log:
        for number in range(requests):
            block, place = divmod(number, 10 * TURNS)
            name, turn = f"{block} {place % 10}", place // 10
            rules = 1 if block % 20 else 40
            messages = [{"role": "system", "content": f"Time {number}. " + "Be brief. " * rules}]
            messages += [
                {"role": "user", "content": f"Step {n} of {name}"} for n in range(turn + 1)
            ]
            print(json.dumps({"session_id": name, "messages": messages}), file=log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[10_000, 100_000])
    args, flags = parser.parse_known_args()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    with tempfile.TemporaryDirectory() as folder:
        for requests in args.requests:
            write_log(log := Path(folder, "log"), requests)
            command = [sys.executable, "-m", "scr", "replay", str(log), *flags]
            started = time.perf_counter()
            child = os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet)
            _, status, usage = os.wait4(child, 0)
            if status:
                sys.exit("scr replay failed")
            each = (time.perf_counter() - started) / requests
            print(f"{requests:,} requests: {each * 1e3:.2f} ms each, {usage.ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
