"""Let a move go *in place*: the record gives up the sources, and their slots can be targets."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from scr.records.record import Record
from scr.sessions.lease import Lease
from scr.sessions.request import SessionRequest
from scr.spans import NOWHERE, Span, spans_within


class Handover:
    """It has those of a lease's sources that no other request pins, and no stranger lists.

    Nothing changes before `commit`. From then on they are the lease's alone, until it lets go.
    """

    def __init__(
        self,
        request: SessionRequest,
        record: Record,
        lease: Lease,
        spans: Iterable[Span],
        most: int,
    ) -> None:
        """It takes the last of them, and no more pages than a credit of `most` needs."""
        self._store, self._lease, self._base = request.store, lease, lease.base
        self._request = request
        self._size, self._records = record.page_size, [record]
        read = np.isin(lease.record_pages, lease.sources, kind="table")
        self._given = read & lease.ledger.only_with(lease.record_pages, [record.pages])
        if (self._given != read).any():  # Its branches and subagents share their start with it.
            family = self._store.sessions.family(request.session)
            self._records = [each for session in family for each in session.records]
            listed = [each.pages for each in self._records]
            self._given = read & lease.ledger.only_with(lease.record_pages, listed)
        tokens = self._tokens_read(spans, lease.borrowed_end).sum(axis=1) * self._given
        later = tokens[::-1].cumsum()[::-1] - tokens
        self._given &= later - (self._size - 1) < most

    def credit(self, spans: Iterable[Span], start: int) -> int:
        """Return how many slots the spans from `start` on bring with them, in chunks of any size.

        Where a chunk ends within a source's page, that page stays.
        """
        read = self._tokens_read(spans, start)[self._given]
        return max(int(np.count_nonzero(read)) - (self._size - 1), 0)

    def commit(self) -> None:
        """Cut each record before the first page that it gives up."""
        pages, cut = self._lease.record_pages[self._given], []
        for record in self._records:
            if len(found := np.flatnonzero(np.isin(record.pages, pages, kind="table"))):
                self._store.pages.keep_only(record, 0, int(found[0]))
                self._store.changed(record)
                cut.append(record)
        self._records = cut
        self._lease.ledger.renew(pages)
        self._request.in_place |= bool(len(pages))

    def free_before(self, spans: Iterable[Span], end: int) -> None:
        """Free the pages that no span reads from `end` on."""
        done = self._given & ~self._tokens_read(spans, end).any(axis=1)
        self._given &= ~done
        self._lease.release_some(self._lease.record_pages[done])

    def finish(self) -> None:
        """Drop the states and windows of what was cut, which the move has needed until now."""
        while self._records:
            self._store.shortened(self._records.pop())

    def _tokens_read(self, spans: Iterable[Span], start: int) -> NDArray[np.bool_]:
        """Return flags as `[pages, tokens of a page]`."""
        read = np.zeros(len(self._given) * self._size, dtype=np.bool_)
        for span in spans_within(spans, start, NOWHERE):
            read[max(span.source - self._base, 0) : max(span.source_end - self._base, 0)] = True
        return read.reshape(-1, self._size)
