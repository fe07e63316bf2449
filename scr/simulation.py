"""The server's sessions and planner with no model, a pool that never fills, and pages of one."""

from collections.abc import Sequence

import numpy as np

from scr.choice import choose
from scr.config import Settings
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
    def __init__(self, settings: Settings, max_moves: int, hybrid: bool = False) -> None:
        self.store = SessionStore(settings, _Boundless(), 1, _Boundless() if hybrid else None)
        self._max_moves, self._hybrid = max_moves, hybrid

    def turn(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        prefix_len: int,
        settings: Settings,
        exact: bool = False,
        records: Sequence[Record] | None = None,
    ) -> tuple[Report, Match | None]:
        """Serve a prompt of which the tree has `prefix_len`, and keep it with its reply.

        It may reuse any of the session's records, or only those among `records`.
        """

        def bounds(match: Match) -> Bounds:
            limits = prompt_len - 1, match.record.base, self._max_moves, self._hybrid
            return Bounds(prompt_len, prefix_len, *limits)

        prompt, ledger = tokens[:prompt_len], self.store.pages.ledger
        records = records or session.records.candidates(prompt, shortest_run(settings))
        choice = choose(records, prompt, bounds, settings, {})
        plan, match = Plan(reason=Reason.EXACT) if exact else choice.plan, choice.match
        lease, pages, snapshots = None, NO_PAGES, []
        if match is not None and plan.spans:
            lease = Lease.take(ledger, match, plan, prefix_len)
            pages = ledger.adopt(len(tokens) - plan.start)
        if self._hybrid:
            places: list[tuple[State, int]] = [("checkpoint", stop) for stop in plan.stops]
            places += [("prompt", prompt_len)]
            if len(tokens) > prompt_len:
                places.append(("reply", len(tokens)))
            snapshots = [
                Snapshot(*place, ledger.adopt(1), plan.state_age(match)) for place in places
            ]
        self.store.keep(
            session, tokens, prompt_len, pages, lease=lease, match=match, snapshots=snapshots
        )
        self.store.trim()
        return plan.report(prompt_len, prefix_len), match
