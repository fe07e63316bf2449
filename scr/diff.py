"""Find the runs of an old token sequence that survive in a new one, in any order.

The old sequence is cut into aligned blocks, and every block of the new one, aligned or not, is
looked up among them by hash. A run of at least `2 * block - 1` tokens must contain a whole block,
so it gives a seed. Seeds are grown by comparing tokens: a hash only ever suggests where to look.

Time is near-linear on any input, because blocks that recur often give few seeds and both the seeds
and the work of growing them are capped. Hitting a cap loses reuse, never correctness.
"""

import bisect
import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from scr.spans import Span, Tokens

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_MAX_BLOCK = 32
_MAX_COPIES = 8  # A block with more copies than this in the old sequence is "common".
_MAX_SEEDS = 256  # Seeds grown per diff. A plan can use only the longest runs.
_MAX_PASSES = 32  # Tokens compared per diff, in multiples of the new sequence's length.
_STRIDE = 1 << 14  # Tokens hashed at a time, so that temporaries stay in the CPU's cache.
_MULTIPLIER = 0x9E3779B97F4A7C15


def common_prefix(a: Tokens, b: Tokens) -> int:
    """Return the length of the common prefix, in time proportional to that length."""
    limit, start, step = min(len(a), len(b)), 0, 256
    while start < limit:
        end = min(start + step, limit)
        differs = a[start:end] != b[start:end]
        first = int(differs.argmax())
        if differs[first]:
            return start + first
        start, step = end, min(step * 8, 1 << 16)
    return limit


def find_runs(old: Tokens, new: Tokens, min_length: int) -> list[Span]:
    """Return runs of at least `min_length` tokens common to both, in target order.

    Targets do not overlap. Where candidates do, the longest wins, and then the one that moved
    least, so a repeated stretch follows the copy whose surroundings survive with it.
    """
    if min(len(old), len(new)) < min_length:
        return []
    block = min(_MAX_BLOCK, 1 << (((min_length + 1) // 2).bit_length() - 1))
    index = _BlockIndex(old, block)
    targets, buckets = index.look_up(new)
    common = index.copies[buckets] > _MAX_COPIES
    grower = _Grower(old, new, block)

    for source, target, length in _chains(index, targets[~common], buckets[~common]):
        if not grower.holds(target, length):
            grower.grow(source, target)

    targets, buckets = targets[common], buckets[common]
    hit = 0
    while hit < len(targets) and not grower.spent:
        target = int(targets[hit])
        if not grower.holds(target, block):
            for source in index.sample(int(buckets[hit]), near=target):
                grower.grow(source, target)
        resume = max(grower.reach(target) - block, target) + 1
        hit = int(np.searchsorted(targets, resume))

    return _longest_first(grower.runs, len(new), min_length)


def block_hashes(tokens: Tokens, block: int, aligned: bool) -> Hashes:
    """Return a polynomial hash of each `block` tokens in a row, or of the aligned ones only."""
    hashes = tokens.astype(np.uint64)
    width, factor = 1, _MULTIPLIER
    while width < block:
        if aligned:
            hashes = hashes[::2] * np.uint64(factor) + hashes[1::2]
        else:
            hashes = hashes[:-width] * np.uint64(factor) + hashes[width:]
        width, factor = width * 2, factor * factor % (1 << 64)
    return hashes * np.uint64(_MULTIPLIER)


class _BlockIndex:
    """This holds the old sequence's aligned blocks, in buckets of equal hash."""

    def __init__(self, old: Tokens, block: int) -> None:
        self.block = block
        whole = old[: len(old) // block * block]
        hashes = np.concatenate(
            [
                block_hashes(whole[start : start + _STRIDE], block, aligned=True)
                for start in range(0, len(whole), _STRIDE)
            ]
        )
        order = np.argsort(hashes, kind="stable")
        self.sources = order * block  # Bucket after bucket, ascending within each.
        hashes = hashes[order]
        self.first = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
        self.copies = np.diff(self.first, append=len(hashes))
        self._hashes = hashes[self.first]
        # A sieve on the top bits spares most blocks the binary search.
        bits = len(self._hashes).bit_length() + 5
        self._drop = np.uint64(64 - bits)
        self._sieve = np.zeros(1 << bits, dtype=np.bool_)
        self._sieve[(self._hashes >> self._drop).view(np.int64)] = True

    def look_up(self, new: Tokens) -> tuple[Indices, Indices]:
        """Return the ascending starts of `new`'s blocks that hash to a bucket, and the buckets."""
        targets, buckets = [], []
        for start in range(0, len(new) - self.block + 1, _STRIDE):
            piece = new[start : start + _STRIDE + self.block - 1]
            hashes = block_hashes(piece, self.block, aligned=False)
            hits = np.flatnonzero(self._sieve.take((hashes >> self._drop).view(np.int64)))
            found = np.searchsorted(self._hashes, hashes[hits]).clip(max=len(self._hashes) - 1)
            equal = self._hashes[found] == hashes[hits]
            # Inside a repetition nearly every start hits; one hit per block is enough there.
            common = self.copies[found] > _MAX_COPIES
            keep = equal & ~common
            repeats = np.flatnonzero(equal & common)
            keep[repeats[np.diff(hits[repeats] // self.block, prepend=-1) > 0]] = True
            targets.append(hits[keep] + start)
            buckets.append(found[keep])
        return np.concatenate(targets), np.concatenate(buckets)

    def sample(self, bucket: int, near: int) -> list[int]:
        """Return a common block's most promising copies: the nearest, the first and the last."""
        sources = self.sources[self.first[bucket] :][: self.copies[bucket]]
        nearest = min(int(np.searchsorted(sources, near)), len(sources) - 1)
        return list(dict.fromkeys(sources[[nearest, 0, -1]].tolist()))


def _chains(index: _BlockIndex, targets: Indices, buckets: Indices) -> Iterator[list[int]]:
    """Merge seeds that follow each other into `[source, target, length]`, longest first."""
    if not len(targets):
        return
    # Text that survives has a seed per block. Where there are far more, a sample will do.
    most = 2 * _STRIDE + _MAX_COPIES * int(targets[-1]) // index.block
    step = -(-int(index.copies[buckets].sum()) // most)
    targets, buckets = targets[::step], buckets[::step]
    copies = index.copies[buckets]
    copy = np.arange(copies.sum()) - np.repeat(copies.cumsum() - copies, copies)
    sources = index.sources[np.repeat(index.first[buckets], copies) + copy]
    targets = np.repeat(targets, copies)
    order = np.argsort(targets - sources, kind="stable")
    sources, targets = sources[order], targets[order]
    follows = (np.diff(sources) == index.block) & (np.diff(targets) == index.block)
    starts = np.flatnonzero(np.concatenate([[True], ~follows]))
    lengths = np.diff(starts, append=len(targets)) * index.block
    best = np.lexsort((targets[starts], -lengths))[:_MAX_SEEDS]
    yield from np.stack([sources[starts[best]], targets[starts[best]], lengths[best]], 1).tolist()


class _Grower:
    """It grows seeds into maximal runs, within the diff's budget of work."""

    def __init__(self, old: Tokens, new: Tokens, block: int) -> None:
        self.runs: list[Span] = []
        self._old, self._new, self._block = old, new, block
        self._starts: list[int] = []  # Of the runs that lie within no other, ascending,
        self._ends: list[int] = []  # and so these ascend too.
        self._seeds_left = _MAX_SEEDS
        self._tokens_left = _MAX_PASSES * len(new)

    @property
    def spent(self) -> bool:
        return self._seeds_left <= 0 or self._tokens_left <= 0

    def reach(self, target: int) -> int:
        """Return the furthest end of a run found so far that starts by `target`."""
        index = bisect.bisect_right(self._starts, target)
        return self._ends[index - 1] if index else 0

    def holds(self, target: int, length: int) -> bool:
        """Return whether a run found so far contains the seed and is longer than it can become.

        A chain of seeds grows by less than a block on each side.
        """
        return self.reach(max(target - self._block, 0)) >= min(
            target + length + self._block, len(self._new)
        ) and bool(self.runs)

    def grow(self, source: int, target: int) -> None:
        if self.spent:
            return
        after = common_prefix(self._old[source:], self._new[target:])
        before = common_prefix(self._old[:source][::-1], self._new[:target][::-1])
        self._seeds_left -= 1
        self._tokens_left -= before + after
        run = Span(source - before, target - before, before + after)
        self.runs.append(run)
        if self.reach(run.target) < run.end:
            first = bisect.bisect_left(self._starts, run.target)
            within = slice(first, bisect.bisect_right(self._ends, run.end))
            self._starts[within], self._ends[within] = [run.target], [run.end]


def _longest_first(candidates: list[Span], size: int, min_length: int) -> list[Span]:
    def entry(run: Span) -> tuple[int, int, int, int]:
        return -run.length, abs(run.shift), run.target, run.source

    heap = [entry(run) for run in candidates if run.length >= min_length]
    heapq.heapify(heap)
    free = np.ones(size, dtype=np.bool_)
    chosen = []
    while heap:
        length, _, target, source = heapq.heappop(heap)
        run = Span(source, target, -length)
        parts = run.where(free[run.target : run.end])
        if parts == [run]:
            free[run.target : run.end] = False
            chosen.append(run)
            continue
        for part in parts:
            if part.length >= min_length:
                heapq.heappush(heap, entry(part))
    return sorted(chosen, key=lambda run: run.target)
