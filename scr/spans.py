"""A span is a run that is reused, and a gap one that is computed. Intervals are half-open."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]  # An image's are a hash of 62 bits.
Gap = tuple[int, int]
NOWHERE = sys.maxsize  # A position after all others.


@dataclass(frozen=True, slots=True)
class Span:
    """A span's `length` tokens stood at `source` in a record, and are at `target` in the prompt."""

    source: int
    target: int
    length: int

    @property
    def end(self) -> int:
        return self.target + self.length

    @property
    def source_end(self) -> int:
        return self.source + self.length

    @property
    def shift(self) -> int:
        return self.target - self.source

    def clip(self, start: int, end: int) -> "Span":
        """Return the part whose targets lie in `[start, end)`; its length is 0 if there is none."""
        start, end = max(start, self.target), min(end, self.end)
        return Span(start - self.shift, start, max(end - start, 0))

    def where(self, keep: NDArray[np.bool_]) -> list["Span"]:
        """Return the stretches for which `keep`, one flag per token, is set."""
        if keep.all():
            return [self] if self.length else []
        edges = np.flatnonzero(np.diff(keep, prepend=False, append=False)) + self.target
        return [self.clip(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def total_length(spans: Iterable[Span]) -> int:
    return sum(span.length for span in spans)


def spans_within(spans: Iterable[Span], start: int, end: int) -> list[Span]:
    return [part for span in spans if (part := span.clip(start, end)).length]


def gaps_within(spans: Iterable[Span], start: int, end: int) -> list[Gap]:
    """Return what `spans`, in target order, leave to compute in `[start, end)`."""
    gaps = []
    for span in spans_within(spans, start, end):
        if span.target > start:
            gaps.append((start, span.target))
        start = span.end
    if start < end:
        gaps.append((start, end))
    return gaps


def reach(spans: Iterable[Span], start: int, end: int, budget: int) -> int:
    """Return the furthest position up to `end` that `budget` computed tokens reach from `start`."""
    for gap_start, gap_end in gaps_within(spans, start, end):
        if gap_end - gap_start > budget:
            return gap_start + budget
        budget -= gap_end - gap_start
    return end


def without_position(spans: Iterable[Span], position: int) -> list[Span]:
    """Return `spans`, with the token at `position` left to compute."""
    parts = (
        part
        for span in spans
        for part in (span.clip(span.target, position), span.clip(position + 1, span.end))
    )
    return [part for part in parts if part.length]
