"""Serve requests with the server's sessions and planner, but no model."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np

from scr.config import Settings
from scr.flops import FlopModel
from scr.images import Images
from scr.naming.template import Template
from scr.pages.ledger import Pages
from scr.planning.plan import Bounds, Plan
from scr.planning.select import Choice
from scr.receipt import Receipt
from scr.records.match import Match
from scr.records.record import Record, Snapshot
from scr.report import Reason, Report, State
from scr.sessions.anchors import Anchoring
from scr.sessions.lease import Lease
from scr.sessions.lineage import Lineage
from scr.sessions.registry import Session, SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains, SessionStore
from scr.spans import Tokens


@dataclass(frozen=True, slots=True)
class Request:
    key: SessionKey
    tokens: Tokens  # The prompt, and the reply as far as it is fed to the model.
    prompt_len: int
    settings: Settings
    plain: Reason | None = None  # Why it has no session.
    exact: bool = False
    images: Images = ()
    receipt: Receipt | None = None
    limit: int | None = None  # From here on its logits are wanted. The default is its last token.

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_len]


class Memory(Protocol):
    """A memory models the KV pool and the radix tree, with pages of one token."""

    store: SessionStore

    def match(self, request: Request) -> int:
        """Return how many of the prompt's tokens the tree has, and lock them."""

    def in_tree(self, request: Request, record: Record) -> int:
        """Return how much of the record's exact part the tree still has."""

    def make_room(self, request: Request, start: int) -> None:
        """Evict for the tokens from `start` on."""

    def make_room_for_move(
        self, request: Request, own: SessionRequest, choice: Choice, lease: Lease
    ) -> None:
        """Evict for a second copy of the spans, or else have their sources make way."""

    def insert(self, request: Request, end: int) -> None:
        """Give the tree the request's first `end` tokens."""

    def adopt(self, lease: Lease, count: int) -> Pages:
        """Return the pages that the lease borrows, followed by `count` new ones."""

    def finish(self, request: Request, end: int, session: Session) -> None:
        """Do what follows once the request's record is kept."""


@dataclass(frozen=True, slots=True)
class Admitted:
    """This is a request with a session, between its plan and its record."""

    own: SessionRequest
    choice: Choice
    lease: Lease | None
    report: Report
    anchoring: Anchoring | None


@dataclass(frozen=True, slots=True)
class Simulation:
    """Requests come one at a time. A hybrid's pool of states never fills."""

    memory: Memory
    max_moves: int
    template: Template = field(default_factory=Template)
    flops: FlopModel | None = None

    def serve(self, request: Request) -> tuple[Report, Match | None]:
        if request.plain is not None:
            prefix_len = self.memory.match(request)
            self.memory.make_room(request, prefix_len)
            self.memory.insert(request, len(request.tokens))
            return Report(request.prompt_len, prefix_len, (), request.plain), None
        session = self.memory.store.sessions.join(request.key, 0, fresh=request.exact)
        admitted = self.admit(request, session)
        self.keep(request, admitted)
        return admitted.report, admitted.choice.match

    def plan(self, request: Request, own: SessionRequest, prefix_len: int | None = None) -> Choice:
        prefix_len = self.memory.match(request) if prefix_len is None else prefix_len
        return own.plan(request.prompt, prefix_len, partial(self._bounds, request, prefix_len))

    def admit(self, request: Request, session: Session) -> Admitted:
        prefix_len = self.memory.match(request)
        own = SessionRequest(self.memory.store, session, request.settings, self.template)
        own.images, own.receipt = request.images, request.receipt
        own.arrive(request.prompt)
        exact = Choice(Plan(reason=Reason.EXACT))
        choice = exact if request.exact else self.plan(request, own, prefix_len)
        lease = anchoring = None
        if choice.match and choice.plan.spans:
            store, match = self.memory.store, choice.match
            lease = Lease.take(store.pages.ledger, match, choice.plan, prefix_len)
            anchoring = Anchoring(store.anchors, match, choice.plan.spans, self.max_moves)
            anchoring.release()
            self.memory.make_room_for_move(request, own, choice, lease)
        else:
            self.memory.make_room(request, prefix_len)
        own.prefilled(choice.match)
        report = choice.plan.report(request.prompt_len, prefix_len)
        return Admitted(own, choice, lease, report, anchoring)

    def keep(self, request: Request, admitted: Admitted) -> None:
        memory, store, length = self.memory, self.memory.store, len(request.tokens)
        choice, lease = admitted.choice, admitted.lease
        plan, match, exact_end = choice.plan, choice.match, min(choice.plan.start, length)
        memory.insert(request, exact_end)
        remains, lineage = Remains(length, snapshots=self._snapshots(request, choice)), None
        if lease and match:
            lease.release_sources()
            remains.pages = memory.adopt(lease, length - max(exact_end, lease.borrowed_end))
            lineage = Lineage(match, plan, admitted.report.prefix_tokens, admitted.anchoring)
        admitted.own.keep(request.tokens, request.prompt_len, remains, match, lineage)
        store.pages.ledger.unpin(remains.pages)
        store.trim()
        memory.finish(request, exact_end, admitted.own.session)

    def _bounds(self, request: Request, prefix_len: int, match: Match) -> Bounds:
        length, in_tree = request.prompt_len, self.memory.in_tree(request, match.record)
        limit = length - 1 if request.limit is None else request.limit
        store = self.memory.store
        bounds = Bounds(length, prefix_len, limit, in_tree, self.max_moves, store.hybrid)
        return replace(bounds, oldest_anchor=store.anchors.oldest, flops=self.flops)

    def _snapshots(self, request: Request, choice: Choice) -> list[Snapshot]:
        if not self.memory.store.hybrid:
            return []
        places: list[tuple[State, int]] = [("checkpoint", stop) for stop in choice.plan.stops]
        places.append(("prompt", request.prompt_len))
        if len(request.tokens) > request.prompt_len:
            places.append(("reply", len(request.tokens)))
        slot, age = np.zeros(1, dtype=np.int64), choice.plan.state_age(choice.match)
        return [Snapshot(*place, slot, age) for place in places]
