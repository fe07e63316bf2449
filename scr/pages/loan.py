"""Lend pages to background work, which gives them all back when a request needs room."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from scr.pages.eviction import EvictionOrder
from scr.pages.ledger import NO_PAGES, Pages


class Loan:
    """Its pages count as idle. Eviction recalls them as though they were last used at `rank`."""

    def __init__(self, orders: Iterable[EvictionOrder[Any]], rank: int) -> None:
        self.rank, self.recalled = rank, False
        self.pages = dict.fromkeys(orders, NO_PAGES)
        for order in self.pages:
            order.loan = self

    def add(self, order: EvictionOrder[Any], pages: Pages) -> None:
        """Take pages that are fresh from `PageLedger.adopt`."""
        order.ledger.retain(pages)
        order.ledger.unpin(pages)
        self.pages[order] = np.concatenate([self.pages[order], pages])

    def keep_last(self, order: EvictionOrder[Any], count: int) -> None:
        pages = self.pages[order]
        gone, self.pages[order] = np.split(pages, [max(len(pages) - count, 0)])
        order.ledger.release(gone)

    def recall(self) -> None:
        self.recalled = True
        for order in self.pages:
            order.loan = None
            self.keep_last(order, 0)
