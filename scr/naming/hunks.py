"""Find where two texts differ, given the runs that they share."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scr.diff import common_prefix
from scr.spans import Gap, Span, Tokens


class Hunk(NamedTuple):
    """The old text's `[source, source_end)` became the new one's `[target, end)`."""

    source: int
    source_end: int
    target: int
    end: int

    @property
    def removed(self) -> int:
        return self.source_end - self.source

    @property
    def added(self) -> int:
        return self.end - self.target


def in_order(runs: Sequence[Span]) -> list[Span]:
    """Return the heaviest chain of runs whose sources ascend, cut so that none overlap there.

    All else counts as changed or moved. So a value that takes another's place is a change, even
    where the diff has covered it with a copy from a similar passage.
    """
    chain = list(runs)
    if any(a.source_end >= b.source_end or a.source > b.source for a, b in pairwise(runs)):
        ends = np.array([run.source_end for run in runs])
        best, before = np.zeros(len(runs), dtype=np.int64), [-1] * len(runs)
        for index, run in enumerate(runs):
            gains = np.minimum(run.source_end - ends[:index], run.length)
            totals = np.where(gains > 0, best[:index] + gains, 0)
            best[index] = run.length
            if index and totals[previous := int(totals.argmax())] > run.length:
                best[index], before[index] = totals[previous], previous
        chain, index = [], int(best.argmax())
        while index >= 0:
            chain.append(runs[index])
            index = before[index]
        chain.reverse()
    return chain[:1] + [
        run if run.source >= last.source_end else run.clip(last.source_end + run.shift, run.end)
        for last, run in pairwise(chain)
    ]


def between(anchors: Iterable[Span], whole: Hunk) -> Iterator[Hunk]:
    """Return what the anchors leave of `whole`.

    They are in order, and may lie partly outside it.
    """
    source, target = whole.source, whole.target
    for run in anchors:
        start = max(run.target, target, source + run.shift)
        end = min(run.end, whole.end, whole.source_end + run.shift)
        if start < end:
            if (start - run.shift, start) != (source, target):
                yield Hunk(source, start - run.shift, target, start)
            source, target = end - run.shift, end
    if (source, target) != (whole.source_end, whole.end):
        yield Hunk(source, whole.source_end, target, whole.end)


def trimmed(hunk: Hunk, old: Tokens, new: Tokens) -> Hunk:
    """Return the hunk without what its two sides begin and end with alike."""
    source, source_end, target, end = hunk
    if source < source_end and target < end and old.item(source) == new.item(target):
        head = common_prefix(old[source:source_end], new[target:end])
        source, target = source + head, target + head
    if source < source_end and target < end and old.item(source_end - 1) == new.item(end - 1):
        tail = common_prefix(old[source:source_end][::-1], new[target:end][::-1])
        source_end, end = source_end - tail, end - tail
    return hunk if (target, end) == hunk[2:] else Hunk(source, source_end, target, end)


class Cover:
    """A cover is the positions that some of the given stretches hold."""

    def __init__(self, stretches: Iterable[Gap]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(gap for gap in stretches if gap[0] < gap[1]):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __bool__(self) -> bool:
        return bool(self._starts)

    def holds_some_of(self, start: int, end: int) -> bool:
        return self.left_of(start, end) != [(start, end)]

    def left_of(self, start: int, end: int) -> list[Gap]:
        """Return what it leaves of `[start, end)`."""
        if start >= end:
            return []
        first, last = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end)
        gaps = zip([start, *self._ends[first:last]], [*self._starts[first:last], end], strict=True)
        return [(a, b) for a, b in gaps if a < b]
