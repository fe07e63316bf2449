"""Time the diff against `difflib`, and show how the time to diff and plan grows."""

import argparse
import difflib
import sysconfig
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scr.config import DEFAULT_MODEL, Settings
from scr.diff import find_runs
from scr.pages.ledger import NO_PAGES
from scr.planning.plan import Bounds, Plan
from scr.planning.planner import make_plan
from scr.planning.short_runs import with_short_runs
from scr.records.match import compare
from scr.records.record import Record
from scr.replay.render import Renderer
from scr.spans import Tokens, total_length
from scrbench.results import hardware

MIN_RUN = 64
SMALL, LARGE = 128_000, 1_280_000


def real_text(tokens: int) -> Tokens:
    """Return tokens of Python's standard library."""
    renderer, parts = Renderer(DEFAULT_MODEL), []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        parts.append(renderer.encode(file.read_text(errors="replace")))
        if sum(map(len, parts)) >= tokens:
            break
    return np.concatenate(parts)[:tokens]


def edited(old: Tokens) -> Tokens:
    """Replace six blocks by short new text, and swap two of those that stay."""
    random, parts = np.random.default_rng(0), np.array_split(old, 14)[::2]
    parts[2], parts[4] = parts[4], parts[2]
    pieces = [piece for part in parts for piece in (part, random.integers(0, 40_000, 21))]
    return np.concatenate(pieces).astype(np.int64)


def diff_seconds(old: Tokens) -> tuple[float, float]:
    """Return the best of several runs, and the share of the new sequence that was found."""
    new = edited(old)
    run = partial(find_runs, old, new, MIN_RUN)
    return min(timeit.repeat(run, number=1, repeat=9)), total_length(run()) / len(new)


def plan_seconds(old: Tokens) -> tuple[float, float]:
    """Time a whole plan, with its repairs, as `diff_seconds` times the diff."""
    new, record = edited(old), Record.fresh(old, len(old), len(old), NO_PAGES)

    def run() -> Plan:
        match = with_short_runs(compare(record, new, MIN_RUN), Settings())
        return make_plan(
            match, Bounds(len(new), match.common, len(new) - 1, len(old), 9), Settings()
        )

    covered = compare(record, new, MIN_RUN).covered
    return min(timeit.repeat(run, number=1, repeat=9)), covered / len(new)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    text, random = real_text(LARGE), np.random.default_rng(1)
    old = text[:32_000]
    ours, found = diff_seconds(old)
    print(f"32K tokens of real text: {ours * 1e3:.2f} ms, {found:.1%} found")
    for autojunk in (True, False):
        a, b = old.tolist(), edited(old).tolist()
        started = timeit.default_timer()
        blocks = difflib.SequenceMatcher(None, a, b, autojunk).get_matching_blocks()
        taken = timeit.default_timer() - started
        found = sum(block.size for block in blocks if block.size >= MIN_RUN) / len(b)
        print(f"  difflib, autojunk={autojunk}: {taken:.2f} s ({taken / ours:,.0f}x), {found:.1%}")

    rows = random.integers(0, 40_000, (50, 40))
    inputs: dict[str, NDArray[np.generic]] = {
        "real text": text,
        "one token": np.zeros(LARGE),
        "period 7": np.arange(LARGE) % 7,
        "period 1000": np.arange(LARGE) % 1000,
        "50 log lines": rows[random.integers(0, 50, LARGE // 40)].ravel(),
        "two tokens": random.integers(0, 2, LARGE),
    }
    for name, tokens in inputs.items():
        (small, _), (large, found) = (
            plan_seconds(tokens[:n].astype(np.int64)) for n in (SMALL, LARGE)
        )
        print(
            f"{name:13} 128K {small * 1e3:6.2f} ms   1.28M {large * 1e3:7.2f} ms   "
            f"{large / small:4.1f}x   {found:.1%} found"
        )


if __name__ == "__main__":
    main()
