"""Who holds the pool's pages that belong to sessions.

Pages go by ledger numbers, not by their place in the pool, so all bookkeeping stays on the host
and never waits for the device. The server keeps the table from number to place.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
NO_PAGES: Pages = np.empty(0, dtype=np.int64)


class PageLedger:
    """Counts, per page, the records that list it and the requests that pin it.

    A page is *pinned* while a request reads it, *idle* while only records list it, and goes to
    `free` the moment neither holds. No call may name a page twice.
    """

    def __init__(self, capacity: int, free: Callable[[Pages], None]) -> None:
        self.capacity = capacity
        self.pinned = 0
        self._free = free
        self._records = np.zeros(capacity, dtype=np.int32)
        self._pins = np.zeros(capacity, dtype=np.int32)
        self._numbers = np.arange(capacity, dtype=np.int64)  # Unused from `_held` on.
        self._held = 0

    @property
    def idle(self) -> int:
        return self._held - self.pinned

    def adopt(self, count: int) -> Pages:
        """Number `count` pages that a request hands over. They start pinned."""
        if self._held + count > self.capacity:
            raise RuntimeError(f"sessions would hold more than the pool's {self.capacity} pages")
        pages = self._numbers[self._held : self._held + count].copy()
        self._held += count
        self.pin(pages)
        return pages

    def retain(self, pages: Pages) -> None:
        self._records[pages] += 1

    def release(self, pages: Pages) -> None:
        self._records[pages] -= 1
        self._collect(pages)

    def pin(self, pages: Pages) -> None:
        self.pinned += int(np.count_nonzero(self._pins[pages] == 0))
        self._pins[pages] += 1

    def unpin(self, pages: Pages) -> None:
        self._pins[pages] -= 1
        self.pinned -= int(np.count_nonzero(self._pins[pages] == 0))
        self._collect(pages)

    def all_pinned(self, pages: Pages) -> bool:
        return bool(self._pins[pages].all())

    def unshared(self, pages: Pages) -> int:
        """How many of a record's `pages` would be freed if it gave them up."""
        return int(np.count_nonzero(self._records[pages] + self._pins[pages] == 1))

    def _collect(self, pages: Pages) -> None:
        unowned = pages[(self._records[pages] == 0) & (self._pins[pages] == 0)]
        if len(unowned):
            self._numbers[self._held - len(unowned) : self._held] = unowned
            self._held -= len(unowned)
            self._free(unowned)


class Holder(Protocol):
    pages: Pages  # Eviction empties it.


class Residents:
    """What lists a ledger's pages, in the order in which it is evicted.

    Age is measured in the radix tree's growth, so it compares with the tree's own entries
    and needs no clock.
    """

    def __init__(self, ledger: PageLedger) -> None:
        self.ledger = ledger
        self.tree_growth = 0
        self._used_at: OrderedDict[Holder, float] = OrderedDict()  # Least recent first.

    def add(self, holder: Holder) -> None:
        if len(holder.pages):
            self.ledger.retain(holder.pages)
            self._used_at[holder] = self.tree_growth

    def used(self, holder: Holder, *, superseded: bool) -> None:
        """A `superseded` holder is now the first to be evicted."""
        if holder in self._used_at:
            self._used_at[holder] = -math.inf if superseded else self.tree_growth
            self._used_at.move_to_end(holder, last=not superseded)

    def drop(self, holder: Holder, count: int | None = None) -> None:
        """Give up the holder's pages, or only its first `count`."""
        count = len(holder.pages) if count is None else count
        dropped, holder.pages = holder.pages[:count], holder.pages[count:]
        if not len(holder.pages):
            self._used_at.pop(holder, None)
        self.ledger.release(dropped)

    def evict(self, pages: int, *, min_age: int = 0) -> int:
        """Free at least `pages` idle pages if possible, least recent first. Returns how many.

        Only holders go that have been unused while the tree grew by `min_age`.
        """
        if pages <= 0:
            return 0
        before = self.ledger.idle
        for holder, used_at in list(self._used_at.items()):
            if before - self.ledger.idle >= pages or self.tree_growth - used_at < min_age:
                break
            if not self.ledger.all_pinned(holder.pages):
                self.drop(holder)
        return before - self.ledger.idle

    def trim(self, fraction: float) -> None:
        """Evict until idle pages are at most this share of the pool."""
        self.evict(self.ledger.idle - int(fraction * self.ledger.capacity))
