"""A session's records, and the few of them that are worth a diff against a prompt."""

import bisect
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from scr.diff import Hashes, common_prefix, window_hashes
from scr.records import Record
from scr.spans import Tokens

_NEIGHBOURS = 2  # On each side of a prompt, since the nearest may have lost its entries.
_SIMILAR = 3
_SKETCHED = 256  # The newest records, among which the similar ones are sought.
_SKETCH_SIZE, _WINDOW = 64, 16
_MUCH = 0.25  # Of a record's text.
_text = attrgetter("text")


class Records:
    def __init__(self) -> None:
        self._sorted: list[Record] = []  # So the longest common prefix is with a neighbour.
        self._serials: dict[Record, int] = {}  # Oldest first.
        self._sketches: dict[Record, Hashes] = {}
        self._lost: Hashes | None = None  # The sketch of the last record that a limit pushed out.

    def __len__(self) -> int:
        return len(self._serials)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._serials)

    def __contains__(self, record: Record | None) -> bool:
        return record in self._serials

    @property
    def newest(self) -> Record | None:
        return next(reversed(self._serials), None)

    def recent(self, count: int) -> list[Record]:
        return list(islice(reversed(self._serials), count))

    def add(self, record: Record) -> None:
        newest = self.newest
        self._serials[record] = 0 if newest is None else self._serials[newest] + 1
        bisect.insort(self._sorted, record, key=_text)

    def remove(self, record: Record) -> None:
        del self._serials[record]
        self._sketches.pop(record, None)
        start = bisect.bisect_left(self._sorted, record.text, key=_text)
        del self._sorted[self._sorted.index(record, start)]

    def note_loss(self, record: Record) -> None:
        """The record is about to be dropped for lack of room."""
        self._lost = _sketch(record.tokens)

    def lost_the_source_of(self, prompt: Tokens) -> bool:
        """Whether the session has lost all its records, or one of which `prompt` holds much."""
        if self._lost is None:
            return False
        return not self._serials or bool(_shares(self._lost[None], prompt)[0] >= _MUCH)

    def prefix_of(self, text: bytes) -> Record | None:
        """The record that `text` repeats whole, if it is its neighbour."""
        place = bisect.bisect_right(self._sorted, text, key=_text)
        return (
            self._sorted[place - 1]
            if place and text.startswith(self._sorted[place - 1].text)
            else None
        )

    def nearest(self, prompt: Tokens) -> list[tuple[int, Record]]:
        """Records by their common prefix with `prompt`, the longest and then the newest first."""
        place = bisect.bisect_left(self._sorted, prompt.tobytes(), key=_text)
        around = self._sorted[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        found = [(common_prefix(record.tokens, prompt), record) for record in around]
        return sorted(found, key=lambda pair: (-pair[0], -self._serials[pair[1]]))

    def candidates(self, prompt: Tokens, min_run: int) -> list[Record]:
        """At most six and the origin of a retry, the newest first, however many there are."""
        nearest = self.nearest(prompt)
        chosen = [*self.recent(1), *(record for _, record in nearest if record.evicted)][:2]
        common, whole = next(((n, [r]) for n, r in nearest if not r.evicted), (0, []))
        chosen += whole + (
            self._similar(prompt[common:]) if len(prompt) - common >= min_run else []
        )
        origins = (record.origin_of(prompt) for _, record in nearest)
        chosen += [origin for origin in origins if origin and origin in self][:1]
        return sorted(set(chosen), key=lambda record: -self._serials[record])

    def _similar(self, prompt: Tokens) -> list[Record]:
        """Those with the most text in `prompt`, estimated from a sample of each one's windows."""
        records = self.recent(_SKETCHED)
        if len(records) <= _SIMILAR or len(prompt) < _WINDOW:
            return records[:_SIMILAR]
        for record in records:
            if record not in self._sketches:
                self._sketches[record] = _sketch(record.tokens)
        sketches = np.stack([self._sketches[record] for record in records])
        shared = _shares(sketches, prompt) * [record.held for record in records]
        return [records[i] for i in np.argsort(-shared, kind="stable")[:_SIMILAR] if shared[i]]


def _shares(sketches: Hashes, prompt: Tokens) -> NDArray[np.float64]:
    """Estimate, for each row of `sketches`, the share of its text that `prompt` holds."""
    windows = window_hashes(prompt, _WINDOW, aligned=False)
    windows = np.sort(np.append(windows[windows <= sketches.max()], np.uint64(0)))
    found = windows[np.searchsorted(windows, sketches, side="right") - 1] == sketches
    shares: NDArray[np.float64] = found.mean(axis=1)
    return shares


def _sketch(tokens: Tokens) -> Hashes:
    """The smallest hashes of its windows: a sample that does not depend on positions."""
    if len(tokens) < _WINDOW:
        return np.ones(_SKETCH_SIZE, dtype=np.uint64)
    hashes = window_hashes(tokens, _WINDOW, aligned=False)
    count = min(_SKETCH_SIZE, len(hashes))
    return np.resize(np.partition(hashes, count - 1)[:count], _SKETCH_SIZE)
