"""What sessions remember. The rule: hold what stock SGLang would hold, for as long.

So only pressure drops text, and reading a span from a record does not count as using it. What
stock would not have stored is *spare*, and goes first. So does what an edit has superseded,
unless the session has shown that it returns to such text.
"""

import math
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from scr.config import Settings
from scr.images import Images
from scr.leases import Lease
from scr.parking import Mover, Parking
from scr.records import Match, Origin, Record, Snapshot, Window
from scr.residents import Clock, Residents
from scr.sessions import Session, Sessions
from scr.slots import NO_PAGES, PageLedger, Pages
from scr.spans import Tokens
from scr.windows import WindowKeeper

Holder = Record | Snapshot | Window

_EVICTED_AT_ONCE = 128  # Tokens.
_REPLACED_TOKENS = 16
_INHERITED = 256  # Snapshots of earlier turns that a record lists.


class SessionStore:
    def __init__(
        self,
        settings: Settings,
        pages: PageLedger,
        page_size: int,
        states: PageLedger | None = None,
        windows: PageLedger | None = None,
    ) -> None:
        """With `states`, a record's pages are of use only up to its last snapshot."""
        self.clock = Clock()
        self.sessions = Sessions(settings, self._forget_all)
        least = math.ceil(_EVICTED_AT_ONCE / page_size)
        self.pages = Residents(pages, self.clock, self._pages_evicted, least)
        nothing = PageLedger(0, lambda _: None)
        self.states = Residents(states or nothing, self.clock, self._state_evicted)
        sliding: Residents[Window] = Residents(windows or nothing, self.clock, _ignore, least)
        self.windows = WindowKeeper(sliding, page_size, self.drop)
        self._pools: dict[type, Residents[Any]] = {
            Record: self.pages,
            Snapshot: self.states,
            Window: sliding,
        }
        self.approximate: dict[Record, Session] = {}  # What a refresh could heal, oldest first.
        self.tokens = 0  # Of all records.
        self._settings, self._page_size, self._hybrid = settings, page_size, states is not None
        self._owners: OrderedDict[Record, Session] = OrderedDict()  # Oldest first.
        self._hosts: dict[type, Parking[Any]] = {}  # By the kind of holder.

    def add_host(self, pool: Residents[Any], ledger: PageLedger, mover: Mover) -> Parking[Any]:
        """Give one of the pools a tier in host memory."""
        (kind,) = (kind for kind, own in self._pools.items() if own is pool)
        self._hosts[kind] = parking = Parking(pool, ledger, mover, self.clock, pool.shrunk)
        pool.evicting = parking.park
        return parking

    def restore(self, holder: Holder) -> bool:
        """Have on the device all that it holds. False if there is no room."""
        return holder.parked is None or self._hosts[type(holder)].restore(holder)

    def drop(self, holder: Holder) -> None:
        """Free its pages in both tiers."""
        self._device(holder).drop(holder)
        if holder.parked:
            self._hosts[type(holder)].drop(holder)

    def expect(self, session: Session, prompt: Tokens) -> Record | None:
        """A prompt has arrived. Returns the record that it appends to, for `touch`."""
        if not session.returns and any(
            prompt[at : at + _REPLACED_TOKENS].tobytes() == text for at, text in session.replaced
        ):
            session.returns = True
            for record in session.records:
                if record.exact_len < record.length:
                    self._set_spare(record, False, after=0)
        for common, record in session.records.nearest(prompt)[:1]:
            if Match(record, common, (), prompt).appends:
                return record
        return None

    def touch(self, record: Record) -> None:
        """A request that waits for these entries keeps them young, as it does its tree prefix."""
        holders: list[Holder] = [record, *record.snapshots[-2:], *record.windows[-2:]]
        for holder in holders:
            self._device(holder).used(holder)
            if holder.parked:
                self._hosts[type(holder)].copies.used(holder.parked)

    def supersede(self, session: Session, match: Match) -> None:
        """A prompt that continues this match is computed, and needs its record no more."""
        old = match.record
        if old not in session.records or match.common == old.length:
            return
        if old.exact_len == old.length and not len(old.pages):
            return
        self.approximate.pop(old, None)
        if not session.returns:
            text = old.tokens[match.common : match.common + _REPLACED_TOKENS]
            session.replaced.append((match.common, text.tobytes()))
            self._set_spare(old, True, after=match.common)

    def keep(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        pages: Pages = NO_PAGES,
        *,
        lease: Lease | None = None,
        match: Match | None = None,
        snapshots: Sequence[Snapshot] = (),
        windows: Sequence[Window] = (),
        images: Images = (),
        spare: bool = False,
        following: int | None = None,
    ) -> Record | None:
        """Remember `tokens`. Their end is in `pages`, which are pinned, and the rest in the tree.

        The record takes over the `snapshots`, which are among `states` already. `match` is the
        one that the request was planned from.
        """
        if session.closed:
            return None
        base = (math.ceil(len(tokens) / self._page_size) - len(pages)) * self._page_size
        record = Record.fresh(tokens, min(prompt_len, len(tokens)), base, pages, self._page_size)
        record.following, record.images = following, images
        if lease is not None:
            lease.describe(record)
            snapshots = [*_inherited(lease), *snapshots]
            if self._hybrid and record.exact_len < record.length:
                record.origin = _origin(lease, record.prompt_len)
        record.snapshots = [s for s in snapshots if s.held and s.position <= len(tokens)]
        for snapshot in record.snapshots:
            snapshot.records.append(record)
        record.windows = self.windows.share(windows, len(tokens))
        self.pages.add(record, spare=spare)

        # The tree has all of an exact record that a prompt appends to.
        old = match.record if match and match.appends else None
        if (
            old
            and old in session.records
            and old.exact_len == old.length
            and old.base <= record.base
        ):
            self.forget(old)
        if (previous := session.records.newest) and not self._has_a_place(previous):
            self.forget(previous)
        while prefix := session.records.prefix_of(record.text):
            self.forget(prefix)
        session.records.add(record)
        session.version += 1
        self._owners[record] = session
        self.tokens += record.length
        if record.exact_len < record.length:
            self.approximate[record] = session
        self.sessions.touch(session)
        self._cut_to_last_state(record)
        return record

    def trim(self) -> None:
        """Hold the operator's bounds."""
        for pool in (*self._pools.values(), *(host.copies for host in self._hosts.values())):
            pool.trim(self._settings.pool_fraction)
        while self.tokens > self._settings.max_record_tokens:
            record = self.pages.oldest_spare() or next(iter(self._owners))
            self._owners[record].records.note_loss(record)
            self.forget(record)

    def heal(self, record: Record, end: int) -> None:
        """The tree takes over the record's first `end` tokens, a whole number of pages."""
        taken = max(end - record.base, 0) // self._page_size
        self.pages.keep_only(record, taken, len(record.pages))
        record.moves[:end] = record.ages[:end] = 0
        record.base, record.exact_len = max(record.base, end), max(record.exact_len, end)
        self._owners[record].version += 1

    def healed(self, record: Record, end: int) -> None:
        """The tree has all that it will take of the record. The little after `end` is given up."""
        session, following = self._owners[record], record.start(end + 1)[end:].tolist()
        self.forget(record)
        tokens, prompt_len = record.tokens[:end], record.prompt_len
        self.keep(session, tokens, prompt_len, following=next(iter(following), None))

    def _set_spare(self, record: Record, spare: bool, after: int) -> None:
        record.superseded = spare
        flags: dict[Holder, bool] = {record: spare}
        flags |= {s: spare or s.extra for s in record.snapshots if s.position > after}
        for window in (window for window in record.windows if window.end > after):
            flags[window], window.worth_parking = spare or window.extra, not spare
        for holder, flag in flags.items():
            self._device(holder).set_spare(holder, flag)
            if holder.parked:
                self._hosts[type(holder)].copies.set_spare(holder.parked, flag)

    def _device(self, holder: Holder) -> Residents[Any]:
        return self._pools[type(holder)]

    def _has_a_place(self, record: Record) -> bool:
        return record in self.pages or record.parked is not None

    def _pages_evicted(self, record: Record) -> None:
        self._owners[record].version += 1
        for snapshot in [s for s in record.snapshots if s.position > record.held]:
            self._unlist(record, snapshot)
        self.windows.shorten(record, record.held)
        self._cut_to_last_state(record)

    def _state_evicted(self, snapshot: Snapshot) -> None:
        if snapshot.held:
            return
        for record in list(snapshot.records):
            self._owners[record].version += 1
            self._unlist(record, snapshot)
            self._cut_to_last_state(record)
        self.drop(snapshot)

    def _cut_to_last_state(self, record: Record) -> None:
        """Then forget a record that has nothing left. A session's newest still tells of it."""
        if self._hybrid:
            last = max((snapshot.position for snapshot in record.snapshots), default=0)
            needed = math.ceil(max(last - record.base, 0) / self._page_size)
            self.pages.keep_only(record, 0, needed)
            if record.parked:
                self._hosts[Record].copies.keep_only(record.parked, 0, needed)
        if record.exact_len < record.length and record.held <= record.base:
            self.drop(record)
        if not self._has_a_place(record) and record is not self._owners[record].records.newest:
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
        self.drop(record)
        self.windows.shorten(record, 0)
        for snapshot in list(record.snapshots):
            self._unlist(record, snapshot)

    def _unlist(self, record: Record, snapshot: Snapshot) -> None:
        record.snapshots.remove(snapshot)
        snapshot.records.remove(record)
        if not snapshot.records:
            self.drop(snapshot)


def _ignore(window: Window) -> None:
    """A plan is checked against what is held when its request is admitted."""


def _inherited(lease: Lease) -> list[Snapshot]:
    """The source's snapshots within the text that the request continues unchanged."""
    first, old = next(iter(lease.plan.spans), None), lease.match.record
    if first is None or first.end > lease.match.common or first.target > old.exact_len:
        return []
    return [s for s in old.snapshots if first.target < s.position <= first.end][-_INHERITED:]


def _origin(lease: Lease, prompt_len: int) -> Origin | None:
    """An append that continues a state as it is can be made again from the inherited snapshots."""
    source, plan = lease.match.record, lease.plan
    end = plan.spans[-1].end if plan.spans else 0
    if plan.snapshot and plan.snapshot.position == end <= lease.match.common:
        return source.origin
    return Origin(weakref.ref(source), prompt_len, lease.prefix_len)
