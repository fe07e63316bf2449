"""Model a server's memory: one that never fills, and one that evicts as the real one does."""

import math
from contextlib import closing

import numpy as np

from scr.config import InvalidInputError, Settings
from scr.pages.ledger import PageLedger, Pages
from scr.planning.select import Choice
from scr.records.record import Record
from scr.sessions.lease import Lease
from scr.sessions.registry import Session, SessionRegistry
from scr.sessions.store import SessionStore
from scr.simulation.prefixes import Prefixes
from scr.simulation.serving import Request
from scr.simulation.tree import Node, Tree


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

    def make_room(self, request: Request, start: int, choice: Choice | None = None) -> bool:
        return True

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

    def make_room(self, request: Request, start: int, choice: Choice | None = None) -> bool:
        needed, locked = len(request.tokens) - start, set(self._prefix)
        if choice and choice.match:
            record, spans = choice.match.record, choice.plan.spans
            end = min(max(s.source_end * (s.source < record.base) for s in spans), record.base)
            locked.update(self._tree.path(request.key.salt, record.tokens[:end])[0])
            held = self._ledger.pinned + sum(len(node.tokens) for node in locked)
            if needed + held >= self._size:
                return False
        self._evict(needed, locked)
        return True

    def insert(self, request: Request, end: int) -> None:
        self._tree.insert(request.key.salt, request.prompt[:end])  # A reply is a leaf of its own.
        self._tree.insert(request.key.salt, request.tokens[:end])

    def adopt(self, lease: Lease, count: int) -> Pages:
        return np.concatenate([lease.borrowed, self._ledger.adopt(count)])

    def finish(self, request: Request, end: int, session: Session) -> None:
        self._tree.match(request.key.salt, request.tokens[:end])  # That part outlasts the record.

    def _evict(self, needed: int, locked: set[Node]) -> None:
        def short(before: float) -> int:
            """Evict the records that were last used `before`, and return what is still lacking."""
            lack = needed + self._tree.size + self._ledger.idle + self._ledger.pinned - self._size
            return lack - self.store.pages.evict(lack, before=before)

        with closing(self._tree.oldest_leaves(locked)) as leaves:
            for leaf in leaves:
                if short(leaf.used_at) <= 0:
                    return
                self._tree.evict(leaf)
        short(math.inf)
