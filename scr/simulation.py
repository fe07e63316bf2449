"""The server's sessions and planner with no model, a pool that never fills, and pages of one."""

import numpy as np

from scr.config import Settings
from scr.plan import Bounds, Plan, make_plan, shortest_run
from scr.records import Match, Snapshot, best_match
from scr.report import Reason, Report, State
from scr.sessions import Session, SessionStore
from scr.slots import NO_PAGES, PageLedger, Pages
from scr.spans import Tokens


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
        self.store = SessionStore(settings, _Boundless(), 1, _Boundless())
        self._max_moves, self._hybrid = max_moves, hybrid

    def turn(
        self,
        session: Session,
        tokens: Tokens,
        prompt_len: int,
        prefix_len: int,
        settings: Settings,
        exact: bool = False,
    ) -> tuple[Report, Match | None]:
        """Serve a prompt of which the tree has `prefix_len`, and keep it with its reply."""
        match = best_match(session.records, tokens[:prompt_len], shortest_run(settings), {})
        plan, lease, own = Plan(reason=Reason.EXACT if exact else Reason.FIRST_TURN), None, NO_PAGES
        if match is not None:
            limits = prompt_len - 1, match.record.base, self._max_moves, self._hybrid
            plan = make_plan(match, Bounds(prompt_len, prefix_len, *limits), settings)
        if match is not None and plan.spans:
            lease = self.store.lease(match, plan, prefix_len)
            own = self.store.pages.ledger.adopt(len(tokens) - max(plan.start, lease.borrowed_end))
        snapshots: dict[State, Snapshot] = {}
        if self._hybrid:
            slot = self.store.states.ledger.adopt(1)
            snapshots["prompt"] = Snapshot(prompt_len, slot)
            if len(tokens) > prompt_len:
                snapshots["reply"] = Snapshot(len(tokens), slot)
        replaces = match.record if match and match.continues else None
        self.store.keep(
            session,
            tokens,
            prompt_len,
            lease=lease,
            own=own,
            replaces=replaces,
            snapshots=snapshots,
        )
        return plan.report(prompt_len, prefix_len), match
