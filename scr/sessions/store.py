"""The store keeps sessions' records. It holds what stock SGLang would hold, for as long.

So only pressure drops text, and reading a span from a record does not count as using it. What
stock would not have stored is *spare*, and is evicted first.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from scr.config import Settings
from scr.images import Images
from scr.pages.eviction import Clock, EvictionOrder
from scr.pages.ledger import NO_PAGES, PageLedger, Pages
from scr.receipt import Receipt
from scr.records.record import Record, Snapshot, WindowPages
from scr.sessions.anchors import AnchorRing
from scr.sessions.lineage import Lineage
from scr.sessions.registry import Session, SessionRegistry
from scr.sessions.tiers import Tiers
from scr.sessions.window_pages import WindowStore
from scr.spans import Tokens

_EVICTED_AT_ONCE = 128  # Tokens.


@dataclass(slots=True)
class Remains:
    """A request leaves this to its record. The tree has whatever comes before `pages`."""

    length: int  # Tokens.
    private: bool = False  # Whether the entries that the tree has not taken are wanted.
    spare: bool = False  # Stock would not have kept them.
    pages: Pages = field(default_factory=lambda: NO_PAGES)  # Pinned by the request.
    snapshots: Sequence[Snapshot] = ()  # They are in the store's `states` already.
    windows: Sequence[WindowPages] = ()


class SessionStore:
    def __init__(
        self,
        settings: Settings,
        pages: PageLedger,
        page_size: int,
        states: PageLedger | None = None,
        windows: PageLedger | None = None,
        sessions: SessionRegistry | None = None,
    ) -> None:
        """With `states`, a record's pages are of use only up to its last snapshot.

        Two stores may share their `sessions`, if each session has its records in only one.
        """
        self.clock = Clock()
        self.sessions = SessionRegistry(settings, self.clock) if sessions is None else sessions
        self.sessions.closing.append(self._forget_all)
        least = math.ceil(_EVICTED_AT_ONCE / page_size)
        self.pages = EvictionOrder(pages, self.clock, self.shortened, least)
        nothing = PageLedger(0, lambda _: None)
        self.states = EvictionOrder(states or nothing, self.clock, self._state_evicted)
        sliding: EvictionOrder[WindowPages] = EvictionOrder(
            windows or nothing, self.clock, _ignore, least
        )
        orders: dict[type, EvictionOrder[Any]] = {
            Record: self.pages,
            Snapshot: self.states,
            WindowPages: sliding,
        }
        self.tiers = Tiers(self.clock, orders)
        self.windows = WindowStore(sliding, page_size, self.tiers.drop)
        self.anchors = AnchorRing()
        self.approximate: dict[Record, Session] = {}  # What a refresh could heal, oldest first.
        self.tokens = 0  # Of all records.
        self.hybrid = states is not None
        self._settings, self._page_size = settings, page_size
        self._owners: OrderedDict[Record, Session] = OrderedDict()  # Oldest first.
        self._remembered: Record | None = None

    def keep(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        remains: Remains,
        *,
        lineage: Lineage | None = None,
        appends_to: Record | None = None,
        images: Images = (),
        receipt: Receipt | None = None,
    ) -> Record | None:
        """Remember the first `remains.length` of `tokens`, unless the session has been closed."""
        if session.closed:
            return None
        length, size, snapshots = remains.length, self._page_size, remains.snapshots
        base = (math.ceil(length / size) - len(remains.pages)) * size
        record = Record.fresh(tokens[:length], min(prompt_len, length), base, remains.pages, size)
        record.following = int(tokens[length]) if length < len(tokens) else None
        record.images, record.receipt = images, receipt
        if lineage is not None:
            lineage.describe(record)
            snapshots = [*lineage.snapshots(), *snapshots]
            if self.hybrid and record.exact_len < record.length:
                record.origin = lineage.origin(record.prompt_len)
        record.snapshots = [s for s in snapshots if s.held and s.position <= length]
        for snapshot in record.snapshots:
            snapshot.records.append(record)
        record.windows = self.windows.share(remains.windows, length)
        self.pages.add(record, spare=remains.spare)

        with self.tiers.writing_through(record):
            self._forget_covered(session, record, appends_to)
            session.records.add(record)
            session.version += 1
            self._owners[record] = session
            self.tokens += record.length
            if record.exact_len < record.length:
                self.approximate[record] = session
            self.sessions.touch(session)
            self._cut_to_last_state(record)
        return record

    @property
    def spare_is_dead(self) -> bool:
        """Return whether all spare records are superseded. A hybrid's latest may be spare too."""
        return all(record.superseded for record in self.pages.spare)

    def trim(self) -> None:
        """Evict until sessions are within the operator's bounds."""
        self.tiers.trim(self._settings.pool_fraction)
        while self.tokens > self._settings.max_record_tokens:
            record = next(chain(self.pages.spare, self._owners))
            self._owners[record].records.note_loss(record)
            self.forget(record)

    @contextmanager
    def remembering(self, record: Record) -> Iterator[None]:
        """Put off forgetting the record, which eviction may leave empty just before `begin_at`."""
        self._remembered = record
        try:
            yield
        finally:
            self._remembered = None
        self._forget_if_empty(record)

    def begin_at(self, record: Record, base: int, pages: Pages) -> None:
        """Give the record pinned pages from `base` on, which the tree has let go of."""
        own = record.pages
        self.pages.ledger.pin(own)
        self.tiers.drop(record)
        record.base, record.pages = base, np.concatenate([pages, own])
        self.pages.add(record, spare=record.superseded)
        self.pages.ledger.unpin(own)
        self.changed(record)

    def changed(self, record: Record) -> None:
        """Have all plans that were made from the record's session made again."""
        self._owners[record].version += 1

    def shortened(self, record: Record) -> None:
        """Drop what is of no use without the pages that the record has lost."""
        if record not in self._owners:
            return
        self.changed(record)
        for snapshot in [s for s in record.snapshots if s.position > record.held]:
            self._unlist(record, snapshot)
        self.windows.shorten(record, record.held)
        self._cut_to_last_state(record)

    def heal(self, record: Record, end: int) -> None:
        """Let the tree take over the record's first `end` tokens, a whole number of pages."""
        taken = max(end - record.base, 0) // self._page_size
        self.tiers.drop_copy(record)
        self.pages.keep_only(record, taken, len(record.pages))
        record.moves[:end] = record.ages[:end] = 0
        record.anchors = tuple(
            each._replace(serials=each.serials.clip(end, record.length)) for each in record.anchors
        )
        record.base, record.exact_len = max(record.base, end), max(record.exact_len, end)
        self.changed(record)

    def healed(self, record: Record, end: int) -> None:
        """Replace the record by its first `end` tokens, which the tree now has exactly."""
        session = self._owners[record]
        self.forget(record)
        tokens = record.start(end + 1)
        self.keep(session, tokens, record.prompt_len, Remains(end), receipt=record.receipt)

    def _forget_covered(self, session: Session, new: Record, old: Record | None) -> None:
        """Forget the records that add nothing beside `new`, whose prompt appends to `old`."""
        if old and old in session.records and old.exact_len == old.length and old.base <= new.base:
            self.forget(old)  # The tree has all of it.
        if (previous := session.records.newest) and not self.tiers.has(previous):
            self.forget(previous)
        while prefix := session.records.prefix_of(new.text):
            self.forget(prefix)

    def _state_evicted(self, snapshot: Snapshot) -> None:
        if snapshot.held:
            return
        for record in list(snapshot.records):
            self.changed(record)
            self._unlist(record, snapshot)
            self._cut_to_last_state(record)
        self.tiers.drop(snapshot)

    def _cut_to_last_state(self, record: Record) -> None:
        """Drop pages that no state covers, and forget an empty record unless it is the newest."""
        if self.hybrid:
            last = max((snapshot.position for snapshot in record.snapshots), default=0)
            needed = math.ceil(max(last - record.base, 0) / self._page_size)
            self.tiers.shorten(record, needed)
        if record.exact_len < record.length and record.held <= record.base:
            self.tiers.drop(record)
        self._forget_if_empty(record)

    def _forget_if_empty(self, record: Record) -> None:
        stays = self._remembered, self._owners[record].records.newest
        if not self.tiers.has(record) and record not in stays:
            self.forget(record)

    def _forget_all(self, session: Session) -> None:
        for record in list(session.records):
            self.forget(record)

    def forget(self, record: Record) -> None:
        if (session := self._owners.pop(record, None)) is None:
            return
        session.records.remove(record)
        session.version += 1
        self.tokens -= record.length
        self.approximate.pop(record, None)
        self.tiers.drop(record)
        self.windows.shorten(record, 0)
        for snapshot in list(record.snapshots):
            self._unlist(record, snapshot)

    def _unlist(self, record: Record, snapshot: Snapshot) -> None:
        record.snapshots.remove(snapshot)
        snapshot.records.remove(record)
        if not snapshot.records:
            self.tiers.drop(snapshot)


def _ignore(window: WindowPages) -> None:
    """Do nothing, since a plan is checked against what is held when its request is admitted."""
