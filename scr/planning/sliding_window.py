"""Plan for sliding-window layers, whose entries a pool may hold for only some of a record.

A computed token reads the `window` entries before it. So a span needs none but its last window,
and can end only where that is held.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from scr.spans import Gap, Span


def cut_back(spans: Iterable[Span], held: Sequence[Gap], window: int, shortest: int) -> list[Span]:
    """Cut each span back to the last place at which a gap could start. `held` is of sources."""
    kept, present = [], _mask(held)
    for span in spans:
        length = int(np.flatnonzero(_ends(span, present, window))[-1])
        if length == span.length or length >= shortest:
            kept.append(span.clip(span.target, span.target + length))
    return kept


def gap_starts(
    spans: Iterable[Span], held: Sequence[Gap], window: int, length: int
) -> NDArray[np.bool_]:
    """Return, for each of a prompt's positions, whether a gap could start there."""
    allowed, present = np.ones(length, dtype=np.bool_), _mask(held)
    for span in spans:
        allowed[span.target : span.end] = _ends(span, present, window)[:-1]
    return allowed


def read_by_gaps(spans: Iterable[Span], window: int) -> list[Gap]:
    """Return the sources whose window entries must be there."""
    return [(max(span.source_end - window, span.source), span.source_end) for span in spans]


def _mask(held: Sequence[Gap]) -> NDArray[np.bool_]:
    present = np.zeros(max((end for _, end in held), default=0), dtype=np.bool_)
    for start, end in held:
        present[start:end] = True
    return present


def _ends(span: Span, present: NDArray[np.bool_], window: int) -> NDArray[np.bool_]:
    """Return, for each length from 0 to the span's, whether it could end there.

    The window before the span is whole, since a gap could start where it starts.
    """
    missing = np.ones(span.length, dtype=np.bool_)
    known = present[span.source : span.source_end]
    missing[: len(known)] = ~known
    before = np.concatenate([np.zeros(window + 1, dtype=np.int64), missing.cumsum()])
    ends: NDArray[np.bool_] = before[window:] == before[:-window]
    return ends
