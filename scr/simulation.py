"""The server's sessions and planner with no model, and pages of one token."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np

from scr.choice import Choice, choose, with_cause
from scr.config import Settings
from scr.edits.template import Template
from scr.images import Images
from scr.leases import Lease
from scr.plan import Bounds, Plan, shortest_run
from scr.records import Match, Record, Snapshot
from scr.report import Reason, Report, State
from scr.sessions import Session
from scr.slots import NO_PAGES, PageLedger, Pages
from scr.spans import Tokens
from scr.store import SessionStore


class _Boundless(PageLedger):
    """Nothing is ever evicted, so no page needs counting."""

    def __init__(self) -> None:
        super().__init__(0, lambda _: None)

    def adopt(self, count: int) -> Pages:
        return np.broadcast_to(np.int64(0), count)

    def _ignore(self, pages: Pages) -> None:
        pass

    retain = release = pin = unpin = _ignore


class Simulation:
    def __init__(
        self,
        settings: Settings,
        max_moves: int,
        hybrid: bool = False,
        pages: PageLedger | None = None,
        template: Template | None = None,
    ) -> None:
        states = _Boundless() if hybrid else None
        self.store = SessionStore(settings, pages or _Boundless(), 1, states)
        self._max_moves, self._hybrid, self._template = max_moves, hybrid, template or Template()

    def turn(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        prefix_len: int,
        settings: Settings,
        exact: bool = False,
        records: Sequence[Record] | None = None,
        images: Images = (),
    ) -> tuple[Report, Match | None]:
        """Serve a prompt of which the tree has `prefix_len`, and keep it with its reply.

        The pool must never fill. With `records`, it may reuse only those.
        """
        choice = Choice(Plan(reason=Reason.EXACT))
        if not exact:
            prompt, in_tree = tokens[:prompt_len], attrgetter("base")
            choice = self.choose(session, prompt, prefix_len, settings, in_tree, records, images)
        lease, pages, ledger = None, NO_PAGES, self.store.pages.ledger
        if choice.match is not None and choice.plan.spans:
            lease = Lease.take(ledger, choice.match, choice.plan, prefix_len)
            pages = ledger.adopt(len(tokens) - choice.plan.start)
        self.keep(session, tokens, prompt_len, pages, choice, lease, images)
        return choice.plan.report(prompt_len, prefix_len), choice.match

    def choose(
        self,
        session: Session,
        prompt: Tokens,
        prefix_len: int,
        settings: Settings,
        in_tree: Callable[[Record], int],
        records: Sequence[Record] | None = None,
        images: Images = (),
    ) -> Choice:
        def bounds(match: Match) -> Bounds:
            limits = len(prompt) - 1, in_tree(match.record), self._max_moves, self._hybrid
            return Bounds(len(prompt), prefix_len, *limits)

        records = records or session.records.candidates(prompt, shortest_run(settings))
        inherited = self.store.sessions.inheritance(session, prompt)
        choice = choose(
            records,
            prompt,
            bounds,
            settings,
            {},
            self._template,
            inherited=inherited,
            images=images,
        )
        return with_cause(choice, session.records, prompt)

    def keep(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        pages: Pages,
        choice: Choice,
        lease: Lease | None,
        images: Images = (),
    ) -> None:
        places: list[tuple[State, int]] = [("checkpoint", stop) for stop in choice.plan.stops]
        places += [("prompt", prompt_len)] if self._hybrid else []
        places += [("reply", len(tokens))] if self._hybrid and len(tokens) > prompt_len else []
        slot, age = np.zeros(1, dtype=np.int64), choice.plan.state_age(choice.match)
        snapshots = [Snapshot(*place, slot, age) for place in places]
        self.store.keep(
            session,
            tokens,
            prompt_len,
            pages,
            lease=lease,
            match=choice.match,
            snapshots=snapshots,
            images=images,
        )
        if lease is not None:
            lease.release()
        self.store.trim()
