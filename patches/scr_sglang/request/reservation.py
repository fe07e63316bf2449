"""A reservation owns an admitted request's plan, and all that the request holds in each pool."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from scr.planning.plan import Plan
from scr.planning.select import Choice
from scr.records.match import Match
from scr.report import Reason
from scr.sessions.anchors import Anchoring
from scr.sessions.lease import Lease
from scr.sessions.lineage import Lineage
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains
from scr.spans import NOWHERE, without_position
from scr_sglang.sglang_types import PoolKind, Req


class Hold:
    """A hold is one request's share in one pool. Its methods follow the request's life."""

    def __init__(self, reservation: "Reservation", request: SessionRequest) -> None:
        self.reservation, self.request, self.req = reservation, request, reservation.req

    def pin(self, match: Match) -> bool:
        """Keep on the device what the plan reads. Return False if it does not fit there."""
        raise NotImplementedError

    @property
    def frees_soon(self) -> bool:
        """Return whether it pins sources for which another request may wait one batch."""
        return False

    def cancel(self) -> None:
        """Undo what `pin` did to SGLang's request, which has not entered the batch."""

    def pauses(self) -> Sequence[int]:
        """Return the positions at which a chunk of the request must end."""
        return ()

    def chunk_admitted(self) -> None:
        """Take note that `[req.prefix_len, req.extend_end)` is in the next batch."""

    def unpin(self) -> None:
        """Let go of the sources, which have been staged or are not needed. It may be repeated."""
        raise NotImplementedError

    def may_checkpoint(self) -> bool:
        """Return whether the exact start of the row can enter the tree now."""
        return True

    def exact_end(self, end: int) -> int:
        """Return how far the tree can take a row with spans, which is `end` by its plan alone."""
        return end

    def checkpointed(self, up_to: int) -> None:
        """Take note that SGLang has offered the tree the row's tokens `up_to` there."""

    def ending(self) -> None:
        """Take note that the row is being released, and the tree is about to take its part."""

    def keep(self, remains: Remains) -> None:
        """Take over from the row what the record needs, and add it to `remains`."""
        raise NotImplementedError

    def close(self) -> None:
        """Free whatever no record has taken."""


class Pool(Protocol):
    kind: PoolKind

    def hold(self, reservation: "Reservation", request: SessionRequest) -> Hold: ...


class Reservation:
    """It lasts from admission until the row is released, or until admission is given up.

    A request without a session holds nothing, and has one only for its report.
    """

    def __init__(
        self, req: Req, request: SessionRequest | None, choice: Choice, pools: Iterable[Pool]
    ) -> None:
        self.req, self.request, self.match, self._plan = req, request, choice.match, choice.plan
        self.prefix_len = req.prefix_len  # The tree's.
        self.window = choice.bounds.window if choice.bounds else 0  # Of sliding-window layers.
        self.lease: Lease | None = None  # Once the spans' sources are pinned.
        self.max_moves = choice.bounds.max_moves if choice.bounds else 0
        self.anchoring: Anchoring | None = None  # Once its first chunk is in a batch.
        self.prefill_end = 0  # Once the last chunk is in a batch.
        self.holds = {pool.kind: pool.hold(self, request) for pool in pools} if request else {}

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def spliced(self) -> bool:
        """Return whether it was admitted with spans."""
        return self.lease is not None

    @property
    def moves_spans(self) -> bool:
        """Return whether it has spans after an edit, so that its passes have gaps."""
        return self.match is not None and self._plan.reuses_after_edit(self.match)

    @property
    def prefilled(self) -> bool:
        return self.prefill_end > 0

    @property
    def lineage(self) -> Lineage | None:
        if self.match is None or not self.spliced:
            return None
        return Lineage(self.match, self._plan, self.prefix_len, self.anchoring)

    def pin(self) -> bool:
        """Pin the spans' sources in every pool. After False, the caller must `cancel`."""
        assert self.match is not None
        return all(hold.pin(self.match) for hold in self.holds.values())

    def forgo_stops(self) -> None:
        self._plan = replace(self._plan, stops=())

    def compute(self, position: int) -> None:
        """Take one token out of its span. A snapshot has seen it, so it is then approximate."""
        plan = self._plan
        exact_len = min(plan.exact_len, position) if plan.snapshot else plan.exact_len
        plan = replace(
            plan, spans=tuple(without_position(plan.spans, position)), exact_len=exact_len
        )
        self._plan = plan if plan.spans else Plan(reason=Reason.NO_SURVIVING_SPAN)

    def next_pause(self) -> int:
        pauses = (pause for hold in self.holds.values() for pause in hold.pauses())
        return min((pause for pause in pauses if pause > self.req.prefix_len), default=NOWHERE)

    def chunk_admitted(self) -> None:
        for hold in self.holds.values():
            hold.chunk_admitted()
        if self.req.extend_end == len(self.req.full_untruncated_fill_ids):
            self.prefill_end = self.req.extend_end

    def unpin(self) -> None:
        for hold in self.holds.values():
            hold.unpin()

    def cancel(self) -> None:
        """Close it, and leave SGLang's request as it was found."""
        for hold in self.holds.values():
            hold.cancel()
        self.close()

    def close(self) -> None:
        """Give up all that the request holds in every pool."""
        for hold in self.holds.values():
            hold.unpin()
            hold.close()
        self.holds = {}  # They refer back to this, and must not wait for the garbage collector.
