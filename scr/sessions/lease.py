"""A lease pins the pages of the record that a request's spans come from."""

import math
from dataclasses import dataclass

import numpy as np

from scr.pages.ledger import NO_PAGES, PageLedger, Pages
from scr.planning.plan import Plan
from scr.records.match import Match
from scr.spans import spans_within


@dataclass(eq=False, slots=True)
class Lease:
    """A lease pins `borrowed` pages until the request ends, and `sources` until they are copied.

    Borrowed pages follow the tree's prefix unmoved, so the request attends to them in place.
    """

    ledger: PageLedger
    base: int  # Both as at admission, since the record may gain pages or lose them.
    record_pages: Pages
    prefix_len: int
    borrowed_end: int
    borrowed: Pages
    sources: Pages

    @classmethod
    def take(
        cls, ledger: PageLedger, match: Match, plan: Plan, prefix_len: int, window: int = 0
    ) -> "Lease":
        """Pin what the plan reads, until `release`.

        A sliding `window` at the end of what could be borrowed is copied. With that the prefix
        can grow over entries that the tree has without their window.
        """
        record, size, first = match.record, match.record.page_size, plan.spans[0]
        borrowed_end = prefix_len
        in_place = record.base <= prefix_len or (window and first.end <= match.common)
        if in_place and prefix_len == first.target and not match.moves(first):
            # Whole pages only: the request writes into the page in which the span ends.
            borrowed_end = max((first.end - window) // size * size, prefix_len)
            prefix_len = max(prefix_len, min(record.base, borrowed_end))
        borrowed = NO_PAGES
        if borrowed_end > prefix_len:
            start, end = (prefix_len - record.base) // size, (borrowed_end - record.base) // size
            borrowed = record.pages[start:end]
        read = np.zeros(len(record.pages), dtype=np.bool_)
        for span in spans_within(plan.spans, borrowed_end, plan.spans[-1].end):
            start = max(span.source - record.base, 0) // size
            read[start : math.ceil(max(span.source_end - record.base, 0) / size)] = True
        sources = record.pages[read]
        ledger.pin(borrowed)
        ledger.pin(sources)
        return cls(ledger, record.base, record.pages, prefix_len, borrowed_end, borrowed, sources)

    def extend(self, pages: Pages) -> None:
        """Hold the row's next pages too, fresh from `PageLedger.adopt`."""
        self.borrowed = np.concatenate([self.borrowed, pages])

    def release_some(self, sources: Pages) -> None:
        self.sources = self.sources[~np.isin(self.sources, sources, kind="table")]
        self.ledger.unpin(sources)

    def release_sources(self) -> None:
        self.ledger.unpin(self.sources)
        self.sources = NO_PAGES

    def release(self) -> None:
        self.release_sources()
        self.ledger.unpin(self.borrowed)
        self.borrowed = NO_PAGES
