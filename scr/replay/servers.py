"""Servers on paper: one whose pool never fills, and one that evicts as the real one does."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from scr.choice import Choice
from scr.config import InvalidInputError, Settings
from scr.edits.template import Template
from scr.images import Images
from scr.leases import Lease
from scr.plan import Plan
from scr.records import Match, Record
from scr.replay.prefixes import Prefixes
from scr.replay.tree import Node, Tree
from scr.report import Reason, Report
from scr.sessions import SessionKey
from scr.simulation import Simulation
from scr.slots import NO_PAGES, PageLedger
from scr.spans import Tokens

_RECORDS_PER_SESSION = 32  # Where no pool bounds them.


@dataclass(frozen=True, slots=True)
class Request:
    key: SessionKey
    tokens: Tokens  # The prompt, and the reply as far as it is fed to the model.
    prompt_len: int
    settings: Settings
    plain: Reason | None = None  # Why it has no session.
    exact: bool = False
    images: Images = ()


class Boundless:
    def __init__(
        self, settings: Settings, max_moves: int, hybrid: bool, template: Template
    ) -> None:
        self._tree = Prefixes(settings.max_sessions, hybrid)
        self._simulation = Simulation(settings, max_moves, hybrid, template=template)

    def serve(self, request: Request) -> tuple[Report, Match | None]:
        key, tokens, length, store = (
            request.key,
            request.tokens,
            request.prompt_len,
            self._simulation.store,
        )
        hit = self._tree.match(key, tokens[:length])
        report, match = Report(length, hit, (), request.plain), None
        if request.plain is None:
            session = store.sessions.join(key, 0, fresh=request.exact)
            report, match = self._simulation.turn(
                session, tokens, length, hit, request.settings, request.exact, images=request.images
            )
            if len(session.records) > _RECORDS_PER_SESSION:
                store.forget(next(iter(session.records)))
        self._tree.insert(key, tokens[: report.spans[0].target] if report.spans else tokens)
        return report, match


class Pooled:
    """One request at a time, with pages of one token. A hybrid's pool of states never fills."""

    def __init__(
        self, settings: Settings, max_moves: int, hybrid: bool, template: Template, pool_tokens: int
    ) -> None:
        self._ledger, self._size = PageLedger(pool_tokens, lambda _: None), pool_tokens
        self._simulation = Simulation(settings, max_moves, hybrid, self._ledger, template)
        self._store = self._simulation.store
        self._tree = Tree(self._store.clock, hybrid, np.empty(0, dtype=np.int64))

    def serve(self, request: Request) -> tuple[Report, Match | None]:
        tokens, length, salt = request.tokens, request.prompt_len, request.key.salt
        if len(tokens) >= self._size:
            raise InvalidInputError(f"its {len(tokens):,} tokens do not fit into --pool-tokens")
        prefix, hit = self._tree.match(salt, tokens[: length - 1])
        if request.plain is not None:
            self._make_room(len(tokens) - hit, set(prefix))
            self._insert(salt, tokens, length)
            return Report(length, hit, (), request.plain), None

        def in_tree(record: Record) -> int:
            return self._tree.path(salt, record.tokens[: record.base])[1]

        session = self._store.sessions.join(request.key, 0, fresh=request.exact)
        self._store.expect(session, tokens[:length])
        choice = self._simulation.choose(
            session, tokens[:length], hit, request.settings, in_tree, images=request.images
        )
        if request.exact:
            choice = Choice(Plan(reason=Reason.EXACT))
        lease = self._hold(choice, salt, hit, len(tokens), set(prefix))
        if lease is None and choice.plan.spans:
            choice = Choice(Plan(reason=Reason.ALLOCATION_FAILED), choice.match)
        if lease is None:
            self._make_room(len(tokens) - hit, set(prefix))
        if choice.match is not None and choice.match.continues:
            self._store.supersede(session, choice.match)

        start, pages = min(choice.plan.start, len(tokens)), NO_PAGES
        self._insert(salt, tokens[:start], length)
        if lease is not None:
            lease.release_sources()
            lease.extend(self._ledger.adopt(len(tokens) - max(start, lease.borrowed_end)))
            pages = lease.borrowed
        self._simulation.keep(session, tokens, length, pages, choice, lease, request.images)
        self._tree.match(salt, tokens[:start])
        return choice.plan.report(length, hit), choice.match

    def _hold(
        self, choice: Choice, salt: str, hit: int, length: int, locked: set[Node]
    ) -> Lease | None:
        """Pin the sources and make room beside them, if the pool can hold both copies."""
        if choice.match is None or not choice.plan.spans:
            return None
        record, lease = (
            choice.match.record,
            Lease.take(self._ledger, choice.match, choice.plan, hit),
        )
        end = max(span.source_end * (span.source < record.base) for span in choice.plan.spans)
        locked.update(self._tree.path(salt, record.tokens[: min(end, record.base)])[0])
        needed = length - lease.borrowed_end
        if needed + self._ledger.pinned + sum(len(node.tokens) for node in locked) >= self._size:
            lease.release()
            return None
        self._make_room(needed, locked)
        return lease

    def _make_room(self, needed: int, locked: set[Node]) -> None:
        def short(before: float) -> int:
            """After the records that were last used `before` have gone."""
            lack = needed + self._tree.size + self._ledger.idle + self._ledger.pinned - self._size
            return lack - self._store.pages.evict(lack, before=before)

        with closing(self._tree.oldest_leaves(locked)) as leaves:
            for leaf in leaves:
                if short(leaf.used_at) <= 0:
                    return
                self._tree.evict(leaf)
        short(math.inf)

    def _insert(self, salt: str, tokens: Tokens, prompt_len: int) -> None:
        """A reply is a leaf of its own."""
        self._tree.insert(salt, tokens[:prompt_len])
        self._tree.insert(salt, tokens)
