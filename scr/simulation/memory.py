"""Model a server's memory: one that never fills, and one that evicts as the real one does."""

import math
from contextlib import closing

import numpy as np

from scr.config import InvalidInputError, Settings
from scr.pages.ledger import PageLedger, Pages
from scr.planning.select import Choice
from scr.records.record import Record
from scr.sessions.handover import Handover
from scr.sessions.lease import Lease
from scr.sessions.registry import Session, SessionRegistry
from scr.sessions.request import SessionRequest
from scr.sessions.store import SessionStore
from scr.simulation.prefixes import Prefixes
from scr.simulation.serving import Request
from scr.simulation.tree import Node, Tree
from scr.spans import NOWHERE


class _Uncounted(PageLedger):
    """Nothing is ever evicted, so no page needs counting."""

    def __init__(self) -> None:
        super().__init__(0, lambda _: None)

    def _ignore(self, pages: Pages) -> None:
        pass

    retain = release = pin = unpin = _ignore


def paper_store(
    settings: Settings, hybrid: bool, sessions: SessionRegistry | None = None
) -> SessionStore:
    """Return a store whose records have pages of one token, in no pool."""
    states = _Uncounted() if hybrid else None
    return SessionStore(settings, _Uncounted(), 1, states, sessions=sessions)


class PaperMemory:
    """With no pool to bound them, each session of a `paper_store` has so many `records`."""

    def __init__(self, store: SessionStore, records: int = 32) -> None:
        self.store, self._max_records = store, records

    def make_room(self, *_: object) -> None:
        """Do nothing, since there is no pool."""

    make_room_for_move = make_room

    def adopt(self, lease: Lease, count: int) -> Pages:
        return np.broadcast_to(np.int64(0), len(lease.borrowed) + count)  # It takes no memory.

    def finish(self, request: Request, end: int, session: Session) -> None:
        if len(session.records) > self._max_records:
            self.store.forget(next(iter(session.records)))


class Boundless(PaperMemory):
    """The tree has so many `prompts` of each session."""

    def __init__(
        self, settings: Settings, hybrid: bool = False, records: int = 32, prompts: int = 8
    ) -> None:
        super().__init__(paper_store(settings, hybrid), records)
        self._tree = Prefixes(settings.max_sessions, prompts, hybrid)

    def match(self, request: Request) -> int:
        return self._tree.match(request.key, request.prompt)

    def in_tree(self, request: Request, record: Record) -> int:
        return record.base

    def insert(self, request: Request, end: int) -> None:
        self._tree.insert(request.key, request.tokens[:end])


class Pooled:
    """The tree and the sessions share `size` slots, and give them up in one order of use."""

    def __init__(self, settings: Settings, hybrid: bool, size: int) -> None:
        self._ledger, self._size = PageLedger(size, lambda _: None), size
        self.store = SessionStore(settings, self._ledger, 1, _Uncounted() if hybrid else None)
        self._tree = Tree(self.store.clock, hybrid, np.empty(0, dtype=np.int64))
        self._prefix: list[Node] = []  # Of the request that is being served.

    def match(self, request: Request) -> int:
        if (length := len(request.tokens)) >= self._size:
            raise InvalidInputError(f"its {length:,} tokens do not fit into --pool-tokens")
        self._prefix, prefix_len = self._tree.match(request.key.salt, request.prompt[:-1])
        return prefix_len

    def in_tree(self, request: Request, record: Record) -> int:
        return self._tree.path(request.key.salt, record.tokens[: record.base])[1]

    def make_room(self, request: Request, start: int) -> None:
        self._evict(len(request.tokens) - start, set(self._prefix))

    def make_room_for_move(
        self, request: Request, own: SessionRequest, choice: Choice, lease: Lease
    ) -> None:
        assert choice.match is not None
        record, spans = choice.match.record, choice.plan.spans
        needed = len(request.tokens) - lease.borrowed_end
        end = min(max(s.source_end * (s.source < record.base) for s in spans), record.base)
        sources = self._tree.path(request.key.salt, record.tokens[:end])[0]
        locked = {*self._prefix, *sources}
        short = needed + self._ledger.pinned + sum(len(node.tokens) for node in locked) - self._size
        if dispensable := own.can_dispense_with(choice.match):
            before = self.store.sessions.first_active_use() if short <= 0 else 0
            short = self._evict(needed, locked, before)
        if short > 0:
            handover = Handover(own, record, lease, spans, NOWHERE if dispensable else short)
            handover.commit()
            handover.free_before(spans, NOWHERE)
            handover.finish()
            lease.release_sources()
            locked = set(self._prefix)
            for node in reversed(sources):
                if self._lack(needed) > 0 and not node.children and node not in locked:
                    self._tree.evict(node)
        self._evict(needed, locked)

    def insert(self, request: Request, end: int) -> None:
        self._tree.insert(request.key.salt, request.prompt[:end])  # A reply is a leaf of its own.
        self._tree.insert(request.key.salt, request.tokens[:end])

    def adopt(self, lease: Lease, count: int) -> Pages:
        return np.concatenate([lease.borrowed, self._ledger.adopt(count)])

    def finish(self, request: Request, end: int, session: Session) -> None:
        self._tree.match(request.key.salt, request.tokens[:end])  # That part outlasts the record.

    def _lack(self, needed: int) -> int:
        return needed + self._tree.size + self._ledger.idle + self._ledger.pinned - self._size

    def _evict(self, needed: int, locked: set[Node], before: float = math.inf) -> int:
        """Evict the spare and what was last used `before`, and return what is still lacking."""
        with closing(self._tree.oldest_leaves(locked)) as leaves:
            for leaf in leaves:
                self.store.pages.evict(self._lack(needed), before=min(leaf.used_at, before))
                if self._lack(needed) <= 0 or leaf.used_at >= before:
                    break
                self._tree.evict(leaf)
        self.store.pages.evict(self._lack(needed), before=before)
        return self._lack(needed)
