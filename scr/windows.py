"""Who holds the entries of sliding-window layers, which have a pool of their own.

Stock SGLang frees them once they leave the window. Sessions keep those as spare, since the next
edit may need the window at any place.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from scr.records import Record, Window
from scr.residents import Residents
from scr.slots import Pages


class WindowKeeper:
    def __init__(
        self, residents: Residents[Window], page_size: int, drop: Callable[[Window], None]
    ) -> None:
        """`drop` frees a window in both tiers."""
        self.residents, self._page_size, self._drop = residents, page_size, drop

    def append(self, windows: list[Window], start: int, pages: Pages, *, extra: bool) -> None:
        """Add pinned pages to a request's list."""
        last = windows[-1] if windows else None
        joins = last and (last.end, last.extra, last.users, last.parked) == (start, extra, 1, None)
        if last and joins and last in self.residents:
            self.residents.ledger.retain(pages)
            last.pages = np.concatenate([last.pages, pages])
            self.residents.set_spare(last, extra)
        else:
            windows.append(Window(start, pages, self._page_size, extra))
            self.residents.add(windows[-1], spare=extra)

    def share(self, windows: Iterable[Window], end: float = math.inf) -> list[Window]:
        """Those that have something before `end`, for one more user."""
        shared = [window for window in windows if window.start < min(window.end, end)]
        for window in shared:
            window.users += 1
        return shared

    def inherit(self, record: Record, end: int) -> list[Window]:
        """For a request that has the record's very entries up to `end`: their whole pages."""
        windows = self.share(window for window in record.windows if window.end <= end)
        for cut in (window for window in record.windows if window.start < end < window.end):
            if len(pages := cut.pages[: (end - cut.start) // self._page_size]):
                windows.append(Window(cut.start, pages, self._page_size, cut.extra))
                self.residents.add(windows[-1], spare=cut.extra)
        return windows

    def release(self, windows: Iterable[Window]) -> None:
        for window in windows:
            window.users -= 1
            if not window.users:
                self._drop(window)

    def shorten(self, record: Record, end: int) -> None:
        """Without the other layers' entries, those from `end` on are of no use."""
        self.release(window for window in record.windows if window.start >= end)
        record.windows = [window for window in record.windows if window.start < end]
