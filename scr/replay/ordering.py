"""Put requests in the order of time. One without a time stays behind the one before it."""

import heapq
import itertools
import math
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence

from scr.replay.entry import Entry

Opener = Callable[[], Iterator[Entry]]


def in_order(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Sort one file, such as an export with the newest first. Meanwhile it waits on disk."""
    for entry in entries:
        if entry.in_order or entry.time is None:
            yield entry
            continue
        with tempfile.TemporaryFile() as spool:
            index = []
            for time, each in _timed(itertools.chain([entry], entries)):
                index.append((time, spool.tell()))
                pickle.dump(each, spool)
            for _, offset in sorted(index):
                spool.seek(offset)
                yield pickle.load(spool)


def merged(files: Sequence[tuple[float | None, Opener]]) -> Iterator[Entry]:
    """Interleave files, each with its first time. Only those that overlap are open at once."""
    heap: list[tuple[float, int, Entry | None]] = [
        (-math.inf if start is None else start, number, None)
        for number, (start, _) in enumerate(files)
    ]
    heapq.heapify(heap)
    opened: dict[int, Iterator[tuple[float, Entry]]] = {}
    while heap:
        _, number, entry = heapq.heappop(heap)
        if entry is None:
            opened[number] = _timed(files[number][1]())
        else:
            yield entry
        if following := next(opened[number], None):
            heapq.heappush(heap, (following[0], number, following[1]))
        else:
            del opened[number]


def _timed(entries: Iterator[Entry]) -> Iterator[tuple[float, Entry]]:
    time = -math.inf
    for entry in entries:
        time = time if entry.time is None else entry.time
        yield time, entry
