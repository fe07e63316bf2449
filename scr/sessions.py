"""Sessions, their records, and the leases by which requests read them.

Nothing here reads a clock or depends on hash order, so tensor-parallel ranks that see the same
requests make the same decisions.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scr.config import Settings
from scr.records import Match, Record
from scr.slots import NO_PAGES, PageLedger, Pages
from scr.spans import Span, Tokens, spans_within

MAX_RECORDS = 4


class SessionKey(NamedTuple):
    """Entries pass only between requests that agree on all of this."""

    session_id: str
    cache_salt: str | None = None
    extra_key: str | None = None
    adapter: str | None = None


@dataclass(eq=False, slots=True)
class Session:
    """One generation of a session. Once closed it has no records and accepts none."""

    key: SessionKey
    last_used: float
    records: list[Record] = field(default_factory=list)  # Oldest first.
    closed: bool = False


@dataclass(eq=False, slots=True)
class Lease:
    """A request's hold on the record that its spans come from.

    `borrowed` pages follow the tree's prefix unmoved, so the request attends to them in place
    and pins them until it ends. `sources` are pinned only until they have been relocated.
    """

    record: Record
    record_pages: Pages  # As at admission: eviction may empty the record's own list.
    spans: Sequence[Span]
    prefix_len: int
    borrowed_end: int
    borrowed: Pages
    sources: Pages


class SessionStore:
    def __init__(self, settings: Settings, ledger: PageLedger, page_size: int) -> None:
        self.ledger = ledger
        self._settings = settings
        self._page_size = page_size
        self._sessions: OrderedDict[SessionKey, Session] = OrderedDict()  # Least recent first.
        # Records with pages, least recent first, each with `_tree_growth` at its last use.
        self._resident: OrderedDict[Record, float] = OrderedDict()
        self._tree_growth = 0
        self._now = -math.inf

    def __len__(self) -> int:
        return len(self._sessions)

    def join(self, key: SessionKey, now: float, *, fresh: bool = False) -> Session:
        """The session of a request that arrived at `now`; a new generation if `fresh`."""
        self._now = max(self._now, now)
        deadline = self._now - self._settings.session_ttl
        while self._sessions and self._oldest().last_used < deadline:
            self._close(self._oldest())
        if fresh and key in self._sessions:
            self._close(self._sessions[key])
        if key not in self._sessions:
            if len(self._sessions) >= self._settings.max_sessions:
                self._close(self._oldest())
            self._sessions[key] = Session(key, self._now)
        self._touch(self._sessions[key])
        return self._sessions[key]

    def end(self, session_id: str) -> None:
        """Close the session under every salt and adapter."""
        for session in [s for s in self._sessions.values() if s.key.session_id == session_id]:
            self._close(session)

    def end_all(self) -> None:
        while self._sessions:
            self._close(self._oldest())

    def lease(self, match: Match, spans: Sequence[Span], prefix_len: int) -> Lease:
        """Pin the pages that `spans` read. Every lease must be given to `release`."""
        record, size = match.record, self._page_size
        borrowed_end = prefix_len
        if record.base <= prefix_len == spans[0].target == spans[0].source:
            # Whole pages only: the request writes into the page in which the span ends.
            borrowed_end = spans[0].end // size * size
        borrowed = NO_PAGES
        if borrowed_end > prefix_len:
            first, last = (prefix_len - record.base) // size, (borrowed_end - record.base) // size
            borrowed = record.pages[first:last]
        read = np.zeros(len(record.pages), dtype=np.bool_)
        for span in spans_within(spans, borrowed_end, spans[-1].end):
            first = max(span.source - record.base, 0) // size
            read[first : math.ceil(max(span.source_end - record.base, 0) / size)] = True
        sources = record.pages[read]
        self.ledger.pin(borrowed)
        self.ledger.pin(sources)
        return Lease(record, record.pages, spans, prefix_len, borrowed_end, borrowed, sources)

    def release_sources(self, lease: Lease, *, superseded: bool) -> None:
        """The spans are relocated. A `superseded` record is now the first to be evicted."""
        self.ledger.unpin(lease.sources)
        lease.sources = NO_PAGES
        if lease.record in self._resident:
            self._resident[lease.record] = -math.inf if superseded else self._tree_growth
            self._resident.move_to_end(lease.record, last=not superseded)

    def release(self, lease: Lease) -> None:
        self.ledger.unpin(lease.sources)
        self.ledger.unpin(lease.borrowed)
        lease.sources = lease.borrowed = NO_PAGES

    def keep(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        *,
        lease: Lease | None = None,
        own: Pages = NO_PAGES,
        replaces: Record | None = None,
    ) -> Record | None:
        """Remember a request that has ended, and release its `lease` and its `own` pages.

        `own` pages, fresh from `PageLedger.adopt`, hold the end of `tokens`; the lease's
        borrowed pages come before them, and the rest is in the tree.
        """
        record = None
        if not session.closed:
            record = self._record(tokens, prompt_len, lease, own)
            self.ledger.retain(record.pages)
            if len(record.pages):
                self._resident[record] = self._tree_growth
            if replaces in session.records:
                self._forget(session, replaces)
            if len(session.records) >= MAX_RECORDS:
                # Spare the longest: side requests must not push out the conversation.
                longest = max(reversed(session.records), key=lambda r: len(r.tokens))
                self._forget(session, next(r for r in session.records if r is not longest))
            session.records.append(record)
            self._touch(session)
        self.ledger.unpin(own)
        if lease is not None:
            self.release(lease)
        self.evict(self.ledger.idle - int(self._settings.pool_fraction * self.ledger.capacity))
        return record

    def note_tree_growth(self, tokens: int) -> None:
        self._tree_growth += tokens

    def evict(self, pages: int, *, min_age: int = 0) -> int:
        """Free at least `pages` idle pages if possible, least recent first. Returns how many.

        Only records go that have been unused while the tree grew by `min_age` tokens.
        """
        if pages <= 0:
            return 0
        before = self.ledger.idle
        for record, used_at in list(self._resident.items()):
            if before - self.ledger.idle >= pages or self._tree_growth - used_at < min_age:
                break
            if not self.ledger.all_pinned(record.pages):
                self._drop_pages(record)
        return before - self.ledger.idle

    def _record(self, tokens: Tokens, prompt_len: int, lease: Lease | None, own: Pages) -> Record:
        moves = np.zeros(len(tokens), dtype=np.uint16)
        pages = own
        if lease is not None:
            pages = np.concatenate([lease.borrowed, own])
            for span in spans_within(lease.spans, 0, len(tokens)):
                earlier = lease.record.moves[span.source : span.source_end]
                moves[span.target : span.end] = earlier + (span.shift != 0)
        base = (math.ceil(len(tokens) / self._page_size) - len(pages)) * self._page_size
        return Record(tokens, min(prompt_len, len(tokens)), base, pages, moves)

    def _oldest(self) -> Session:
        return next(iter(self._sessions.values()))

    def _touch(self, session: Session) -> None:
        session.last_used = self._now
        self._sessions.move_to_end(session.key)

    def _close(self, session: Session) -> None:
        del self._sessions[session.key]
        session.closed = True
        while session.records:
            self._drop_pages(session.records.pop())

    def _forget(self, session: Session, record: Record) -> None:
        session.records.remove(record)
        self._drop_pages(record)

    def _drop_pages(self, record: Record) -> None:
        pages, record.pages = record.pages, NO_PAGES
        self._resident.pop(record, None)
        self.ledger.release(pages)
