"""Keep the entries of sliding-window layers, which have a pool of their own.

Stock SGLang frees them once they leave the window. Sessions keep those as spare, since the next
edit may need the window at any place.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from scr.pages.eviction import EvictionOrder
from scr.pages.ledger import Pages
from scr.records.record import Record, WindowPages


class WindowStore:
    def __init__(
        self, order: EvictionOrder[WindowPages], page_size: int, drop: Callable[[WindowPages], None]
    ) -> None:
        """`drop` frees a window in both tiers."""
        self.order, self._page_size, self._drop = order, page_size, drop

    def append(self, windows: list[WindowPages], start: int, pages: Pages, *, extra: bool) -> None:
        """Add pinned pages to a request's list."""
        last = windows[-1] if windows else None
        joins = last and (last.end, last.extra, last.users, last.parked) == (start, extra, 1, None)
        if last and joins and last in self.order:
            self.order.ledger.retain(pages)
            last.pages = np.concatenate([last.pages, pages])
            self.order.set_spare(last, extra)
        else:
            windows.append(WindowPages(start, pages, self._page_size, extra))
            self.order.add(windows[-1], spare=extra)

    def share(self, windows: Iterable[WindowPages], end: float = math.inf) -> list[WindowPages]:
        """Return those that have something before `end`, and count one more user of each."""
        shared = [window for window in windows if window.start < min(window.end, end)]
        for window in shared:
            window.users += 1
        return shared

    def inherit(self, record: Record, end: int) -> list[WindowPages]:
        """Return the whole pages before `end`, for a request that has those very entries."""
        windows = self.share(window for window in record.windows if window.end <= end)
        for cut in (window for window in record.windows if window.start < end < window.end):
            if len(pages := cut.pages[: (end - cut.start) // self._page_size]):
                windows.append(WindowPages(cut.start, pages, self._page_size, cut.extra))
                self.order.add(windows[-1], spare=cut.extra)
        return windows

    def release(self, windows: Iterable[WindowPages]) -> None:
        for window in windows:
            window.users -= 1
            if not window.users:
                self._drop(window)

    def shorten(self, record: Record, end: int) -> None:
        """Release those from `end` on, which are of no use without the other layers' entries."""
        self.release(window for window in record.windows if window.start >= end)
        record.windows = [window for window in record.windows if window.start < end]
