"""Find the few records of a session that are worth a diff against a prompt."""

import bisect
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from scr.diff import Hashes, block_hashes, common_prefix
from scr.records.record import Record
from scr.spans import Tokens

_NEIGHBOURS = 2  # On each side of a prompt, since the nearest may have lost its entries.
_SIMILAR = 3
_SKETCHED = 256  # The newest records, among which the similar ones are sought.
_SKETCH_SIZE, _BLOCK = 64, 16
_MUCH = 0.25  # Of a record's text.
_text = attrgetter("text")


class RecordIndex:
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
        """Return whether all records were lost, or one of which `prompt` holds much."""
        if self._lost is None:
            return False
        return not self._serials or bool(_shares(self._lost[None], prompt)[0] >= _MUCH)

    def prefix_of(self, text: bytes) -> Record | None:
        """Return the record that `text` repeats whole, if the two sort next to each other."""
        place = bisect.bisect_right(self._sorted, text, key=_text)
        return (
            self._sorted[place - 1]
            if place and text.startswith(self._sorted[place - 1].text)
            else None
        )

    def nearest(self, prompt: Tokens) -> list[tuple[int, Record]]:
        """Return records with their common prefix, the longest and then the newest first."""
        place = bisect.bisect_left(self._sorted, prompt.tobytes(), key=_text)
        around = self._sorted[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        found = [(common_prefix(record.tokens, prompt), record) for record in around]
        return sorted(found, key=lambda pair: (-pair[0], -self._serials[pair[1]]))

    def candidates(self, prompt: Tokens, min_run: int) -> list[Record]:
        """Return at most six records to diff, and the origin of a retry, the newest first."""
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
        """Return the records with the most text in `prompt`, estimated from their sketches."""
        records = self.recent(_SKETCHED)
        if len(records) <= _SIMILAR or len(prompt) < _BLOCK:
            return records[:_SIMILAR]
        for record in records:
            if record not in self._sketches:
                self._sketches[record] = _sketch(record.tokens)
        sketches = np.stack([self._sketches[record] for record in records])
        shared = _shares(sketches, prompt) * [record.held for record in records]
        return [records[i] for i in np.argsort(-shared, kind="stable")[:_SIMILAR] if shared[i]]


def _shares(sketches: Hashes, prompt: Tokens) -> NDArray[np.float64]:
    """Estimate, for each row of `sketches`, the share of its text that `prompt` holds."""
    blocks = block_hashes(prompt, _BLOCK, aligned=False)
    blocks = np.sort(np.append(blocks[blocks <= sketches.max()], np.uint64(0)))
    found = blocks[np.searchsorted(blocks, sketches, side="right") - 1] == sketches
    shares: NDArray[np.float64] = found.mean(axis=1)
    return shares


def _sketch(tokens: Tokens) -> Hashes:
    """Return the smallest hashes of its blocks, a sample that does not depend on positions."""
    if len(tokens) < _BLOCK:
        return np.ones(_SKETCH_SIZE, dtype=np.uint64)
    hashes = block_hashes(tokens, _BLOCK, aligned=False)
    count = min(_SKETCH_SIZE, len(hashes))
    return np.resize(np.partition(hashes, count - 1)[:count], _SKETCH_SIZE)
