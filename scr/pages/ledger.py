"""The ledger counts who holds each of the pages that sessions have taken from a pool.

Pages go by ledger numbers, not by their place in the pool, so all bookkeeping stays on the host
and never waits for the device. The server keeps the table from number to place.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]
NO_PAGES: Pages = np.empty(0, dtype=np.int64)


class PageLedger:
    """It counts, per page, the records that list it and the requests that pin it.

    A page is *pinned* while a request reads it, *idle* while only records list it, and goes to
    `free` the moment neither holds. No call may name a page twice.
    """

    def __init__(self, capacity: int, free: Callable[[Pages], None]) -> None:
        self.capacity = capacity
        self.pinned = 0
        self.contents = np.zeros(capacity, dtype=np.int64)  # Equal for copies; 0 if it is free.
        self._free = free
        self._records = np.zeros(capacity, dtype=np.int32)
        self._pins = np.zeros(capacity, dtype=np.int32)
        self._numbers = np.arange(capacity, dtype=np.int64)  # Unused from `_held` on.
        self._held = self._adopted = 0

    @property
    def idle(self) -> int:
        return self._held - self.pinned

    def adopt(self, count: int) -> Pages:
        """Number `count` pages that a request hands over. They start pinned."""
        if self._held + count > self.capacity:
            raise RuntimeError(f"sessions would hold more than the pool's {self.capacity} pages")
        pages = self._numbers[self._held : self._held + count].copy()
        self._held += count
        self.renew(pages)
        self.pin(pages)
        return pages

    def renew(self, pages: Pages) -> None:
        """Take the pages for no copy of any other."""
        self.contents[pages] = np.arange(len(pages)) + self._adopted + 1
        self._adopted += len(pages)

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

    def hand_over(self, pages: Pages) -> None:
        """Give a request the pages that only it has pinned. This undoes `adopt`."""
        self._pins[pages] = 0
        self.pinned -= len(pages)
        self._forget(pages)

    def all_pinned(self, pages: Pages) -> bool:
        return bool(self._pins[pages].all())

    def loose_end(self, pages: Pages, wanted: int) -> int:
        """Return how many of a record's last pages to give up for `wanted`. None is pinned.

        Records share their starts, so if the last page is shared, none would be freed alone.
        """
        if not len(pages) or self._pins[pages[-1]]:
            return 0
        if self._records[pages[-1]] > 1:
            return len(pages)
        pinned = self._pins[pages[: -wanted - 1 : -1]] > 0
        return int(pinned.argmax()) if pinned.any() else len(pinned)

    def unshared(self, pages: Pages) -> int:
        """Return how many of a record's `pages` would be freed if it gave them up."""
        return int(np.count_nonzero(self._records[pages] + self._pins[pages] == 1))

    def only_with(self, pages: Pages, lists: Sequence[Pages]) -> NDArray[np.bool_]:
        """Return which of `pages` have one pin, and no holder but those with these `lists`."""
        for listed in lists:
            self._records[listed] -= 1
        alone: NDArray[np.bool_] = (self._records[pages] == 0) & (self._pins[pages] == 1)
        for listed in lists:
            self._records[listed] += 1
        return alone

    def _collect(self, pages: Pages) -> None:
        unowned = pages[(self._records[pages] == 0) & (self._pins[pages] == 0)]
        if len(unowned):
            self._forget(unowned)
            self._free(unowned)

    def _forget(self, pages: Pages) -> None:
        self._numbers[self._held - len(pages) : self._held] = pages
        self._held -= len(pages)
        self.contents[pages] = 0
