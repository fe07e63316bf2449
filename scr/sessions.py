"""Sessions, their records, and the leases by which requests read them.

Nothing here reads a clock or depends on hash order, so tensor-parallel ranks that see the same
requests make the same decisions.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scr.config import Settings
from scr.plan import Plan
from scr.records import Match, Record, Snapshot
from scr.report import State
from scr.slots import NO_PAGES, PageLedger, Pages, Residents
from scr.spans import Tokens, spans_within

MAX_RECORDS = 4


class SessionKey(NamedTuple):
    """Entries pass only between requests that agree on all of this."""

    session_id: str | int  # A number if it was inferred, so that no client can name it.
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
    and pins them until it ends. `sources` and a hybrid's `snapshot` are pinned only until they
    have been copied.
    """

    match: Match
    plan: Plan
    record_pages: Pages  # As at admission: eviction may empty the record's own list.
    prefix_len: int
    borrowed_end: int
    borrowed: Pages
    sources: Pages
    snapshot: Pages


class SessionStore:
    def __init__(
        self,
        settings: Settings,
        pages: PageLedger,
        page_size: int,
        states: PageLedger | None = None,
    ) -> None:
        self.pages = Residents(pages)
        self.states = Residents(states or PageLedger(0, lambda _: None))
        self.approximate: dict[Record, Session] = {}  # What a refresh could heal, oldest first.
        self._settings = settings
        self._page_size = page_size
        self._sessions: OrderedDict[SessionKey, Session] = OrderedDict()  # Least recent first.
        self._now = -math.inf

    def __len__(self) -> int:
        return len(self._sessions)

    def join(self, key: SessionKey, now: float, *, fresh: bool = False) -> Session:
        """The session of a request that arrived at `now`; a new generation if `fresh`."""
        self._now = max(self._now, now)
        deadline = self._now - self._settings.session_ttl
        while self._sessions and self._oldest().last_used < deadline:
            self.close(self._oldest())
        if fresh and key in self._sessions:
            self.close(self._sessions[key])
        if key not in self._sessions:
            if len(self._sessions) >= self._settings.max_sessions:
                self.close(self._oldest())
            self._sessions[key] = Session(key, self._now)
        self._touch(self._sessions[key])
        return self._sessions[key]

    def close(self, session: Session) -> None:
        del self._sessions[session.key]
        session.closed = True
        while session.records:
            self._drop(session.records.pop())

    def end(self, session_id: str) -> None:
        """Close the session under every salt and adapter."""
        for session in [s for s in self._sessions.values() if s.key.session_id == session_id]:
            self.close(session)

    def end_all(self) -> None:
        while self._sessions:
            self.close(self._oldest())

    def lease(self, match: Match, plan: Plan, prefix_len: int) -> Lease:
        """Pin what the plan reads. Every lease must be given to `release`."""
        record, size, first = match.record, self._page_size, plan.spans[0]
        borrowed_end = prefix_len
        if record.base <= prefix_len == first.target == first.source:
            # Whole pages only: the request writes into the page in which the span ends.
            borrowed_end = first.end // size * size
        borrowed = NO_PAGES
        if borrowed_end > prefix_len:
            start, end = (prefix_len - record.base) // size, (borrowed_end - record.base) // size
            borrowed = record.pages[start:end]
        read = np.zeros(len(record.pages), dtype=np.bool_)
        for span in spans_within(plan.spans, borrowed_end, plan.spans[-1].end):
            start = max(span.source - record.base, 0) // size
            read[start : math.ceil(max(span.source_end - record.base, 0) / size)] = True
        sources = record.pages[read]
        snapshot = record.snapshots[plan.state].pages if plan.state else NO_PAGES
        self.pages.ledger.pin(borrowed)
        self.pages.ledger.pin(sources)
        self.states.ledger.pin(snapshot)
        held = borrowed, sources, snapshot
        return Lease(match, plan, record.pages, prefix_len, borrowed_end, *held)

    def release_sources(self, lease: Lease, *, superseded: bool = False) -> None:
        """The spans and the snapshot are copied. A `superseded` record is evicted first."""
        self._unpin_sources(lease)
        record = lease.match.record
        self.pages.used(record, superseded=superseded)
        for snapshot in record.snapshots.values():
            self.states.used(snapshot, superseded=superseded)

    def release(self, lease: Lease) -> None:
        self._unpin_sources(lease)
        self.pages.ledger.unpin(lease.borrowed)
        lease.borrowed = NO_PAGES

    def keep(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        *,
        lease: Lease | None = None,
        own: Pages = NO_PAGES,
        replaces: Record | None = None,
        snapshots: Mapping[State, Snapshot] | None = None,
    ) -> Record | None:
        """Remember a request that has ended, and release its `lease` and its `own` pages.

        `own` pages, fresh from `PageLedger.adopt`, hold the end of `tokens`; the lease's
        borrowed pages come before them, and the rest is in the tree. The record takes over
        the `snapshots`, which are among `states` already.
        """
        record = self._record(tokens, prompt_len, lease, own)
        record.snapshots.update(snapshots or {})
        self.pages.add(record)
        if session.closed:
            self._drop(record)
        else:
            if replaces in session.records:
                self._forget(session, replaces)
            if len(session.records) >= MAX_RECORDS:
                # Spare the longest: side requests must not push out the conversation.
                longest = max(reversed(session.records), key=lambda r: len(r.tokens))
                self._forget(session, next(r for r in session.records if r is not longest))
            session.records.append(record)
            self._touch(session)
            if record.exact_len < len(tokens):
                self.approximate[record] = session
        self.pages.ledger.unpin(own)
        if lease is not None:
            self.release(lease)
        self.pages.trim(self._settings.pool_fraction)
        self.states.trim(self._settings.pool_fraction)
        return None if session.closed else record

    def heal(self, record: Record, end: int) -> None:
        """The tree takes over the record's first `end` tokens, a whole number of pages."""
        if end + self._page_size > len(record.tokens):  # What is left would not fill a page.
            record.tokens, record.prompt_len = record.tokens[:end], min(record.prompt_len, end)
            record.moves, record.ages = record.moves[:end], record.ages[:end]
            self.pages.drop(record)
            del self.approximate[record]
        elif end > record.base:
            self.pages.drop(record, (end - record.base) // self._page_size)
        record.moves[:end] = record.ages[:end] = 0
        record.base, record.exact_len = max(record.base, end), max(record.exact_len, end)

    def _record(self, tokens: Tokens, prompt_len: int, lease: Lease | None, own: Pages) -> Record:
        pages = own if lease is None else np.concatenate([lease.borrowed, own])
        base = (math.ceil(len(tokens) / self._page_size) - len(pages)) * self._page_size
        record = Record.fresh(tokens, min(prompt_len, len(tokens)), base, pages)
        if lease is not None:
            old, common = lease.match.record, lease.match.common
            for span in spans_within(lease.plan.spans, 0, len(tokens)):
                source, target = slice(span.source, span.source_end), slice(span.target, span.end)
                record.moves[target] = old.moves[source] + (span.shift != 0)
                record.ages[target] = old.ages[source] + (span.end > common)
            record.exact_len = min(lease.plan.exact_len, len(tokens))
            record.state_age = old.state_age + any(s.end > common for s in lease.plan.spans)
        return record

    def _unpin_sources(self, lease: Lease) -> None:
        self.pages.ledger.unpin(lease.sources)
        self.states.ledger.unpin(lease.snapshot)
        lease.sources = lease.snapshot = NO_PAGES

    def _oldest(self) -> Session:
        return next(iter(self._sessions.values()))

    def _touch(self, session: Session) -> None:
        session.last_used = self._now
        self._sessions.move_to_end(session.key)

    def _forget(self, session: Session, record: Record) -> None:
        session.records.remove(record)
        self._drop(record)

    def _drop(self, record: Record) -> None:
        self.approximate.pop(record, None)
        self.pages.drop(record)
        for snapshot in record.snapshots.values():
            self.states.drop(snapshot)
