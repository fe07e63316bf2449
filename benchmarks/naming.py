"""Measure what naming the changes adds to the time that a plan takes, at 128K tokens."""

import argparse
import random
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import diff
from scr.config import DEFAULT_MODEL, Settings
from scr.pages.ledger import NO_PAGES
from scr.planning import policy
from scr.planning.plan import Bounds, shortest_run
from scr.planning.planner import make_plan
from scr.planning.short_runs import with_short_runs
from scr.records.match import Match, compare
from scr.records.record import Record
from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scr.spans import Tokens
from scrbench.results import hardware

STEPS, THOUGHT, CALL, OUTPUT, TOOLS, TOOL = 100, 250, 100, 900, 24, 130
CLEARED = "[Old tool result content cleared]"


def edits(renderer: Renderer) -> Iterator[tuple[str, Tokens, Tokens]]:
    """Make edits to a coding agent's session of 100 steps, whose text is Python's library."""
    text = diff.real_text(2 * diff.SMALL)
    taken = 0

    def take(tokens: int) -> str:
        nonlocal taken
        taken += tokens
        return renderer.decode(text[taken - tokens : taken])

    tools = [" ".join(take(TOOL).split()) for _ in range(TOOLS)]
    steps = [(take(THOUGHT), take(CALL), take(OUTPUT)) for _ in range(STEPS)]

    def chat(
        cleared: int = 0, thinks: bool = True, first: int = 0, time: str = "09:41", order: int = 0
    ) -> Tokens:
        listed = random.Random(order).sample(tools, TOOLS)
        system = "\n".join([f"Current time: {time}", *listed])
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": "Fix the failing test."})
        for number, (thought, call, output) in list(enumerate(steps))[first:]:
            said = f"<think>{thought}</think>\n{call}" if thinks else call
            messages.append({"role": "assistant", "content": said})
            messages.append({"role": "tool", "content": CLEARED if number < cleared else output})
        return renderer.prompt(Entry(0, {"messages": messages}, None))

    old = chat()
    yield "one result cleared", old, chat(cleared=1)
    yield "97 results cleared", old, chat(cleared=97)
    yield "100 thoughts dropped", old, chat(thinks=False)
    yield "30 steps dropped", old, chat(first=30)
    yield "a clock", old, chat(time="09:43")
    yield "24 tools reordered", old, chat(order=1)
    yield (
        "token ids: the reference",
        text[:128_000],
        np.delete(text[:128_000], range(14_000, 40_000)),
    )
    yield (
        "token ids: six blocks",
        text[:128_000],
        np.concatenate(np.array_split(text[:128_000], 13)[::2]),
    )


def best_of(*runs: Callable[[], object]) -> list[float]:
    """Time the tasks in turn, so that a slow spell of the machine meets all alike."""
    rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(25)]
    return list(map(min, zip(*rounds, strict=True)))


def plan(record: Record, new: Tokens) -> Match:
    settings = Settings()
    match = with_short_runs(compare(record, new, shortest_run(settings)), settings)
    make_plan(match, Bounds(len(new), match.common, len(new) - 1, record.length, 9), settings)
    return match


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer and template")
    renderer = Renderer(parser.parse_args().model)
    print(hardware())
    for name, old, new in edits(renderer):
        planning = partial(plan, Record.fresh(old, len(old), len(old), NO_PAGES), new)
        naming = partial(policy.judge, planning(), renderer.template)
        planned, named = best_of(planning, naming)
        print(
            f"{name:25} {len(old):,} tokens  plan {planned * 1e3:5.1f} ms"
            f"  naming {named * 1e3:5.2f} ms  {named / planned:4.0%}  {', '.join(naming().edits)}"
        )


if __name__ == "__main__":
    main()
