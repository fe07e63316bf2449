"""The plugin keeps one object on each of SGLang's requests.

waiting ── admission ──> reserved ── release ──> ended
   ^                        │
   └── if it is retracted ──┘
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from scr.identity.inference import Inferred
from scr.records.record import Record
from scr.report import Reason, Report
from scr.sessions.request import SessionRequest
from scr.spans import Tokens
from scr_sglang.request.reservation import Reservation
from scr_sglang.sglang_types import Req


@dataclass(eq=False, slots=True)
class RequestState:
    request: SessionRequest | None  # If it has a session.
    refusal: Reason | None = None  # Why it may reuse no span, whatever the session holds.
    inferred: Inferred | None = None
    received: float | None = None  # By the wall clock, if it has a session, in the shadow or not.
    shadowed: SessionRequest | None = None  # In place of `request`: it is only planned on paper.
    on_finish: list[Callable[[Req], None]] = field(default_factory=list)
    reservation: Reservation | None = None  # While it has a row.
    report: Report | None = None  # Of its first prefill.

    # These serve only while it waits.
    appends_to: Record | None = None
    has_waited: bool = False
    prompt: Tokens | None = field(default=None, repr=False)

    def chunk_admitted(self, reservation: Reservation) -> Report | None:
        """Take note of a chunk in the next batch, and return the report if that completes it."""
        self.prompt = self.appends_to = None
        reservation.chunk_admitted()
        if not reservation.plan.spans and self.refusal is None:
            self.refusal = Reason.EVICTED  # Having gone on without spans, it does not return.
        if self.request:
            self.request.forget_plans(diffs_too=True)
            self.request.expected_hit = None
        if not reservation.prefilled or self.report is not None:
            return None
        length = reservation.prefill_end
        if self.request:
            length, self.request.reported = length + self.request.withheld, True
        self.report = reservation.plan.report(length, reservation.prefix_len)
        if self.request:
            self.report = self.report.against(self.request.stock_hit.prefix_len)
        return self.report

    def release(self, req: Req) -> None:
        while self.on_finish and req.finished():
            self.on_finish.pop()(req)
        if self.reservation is not None:
            self.reservation.close()
            self.reservation = None


def state_of(req: Req) -> RequestState | None:
    """Return `None` for a request that no client's generation call made."""
    return getattr(req, "scr_state", None)


def reservation_of(req: Req) -> Reservation | None:
    """Return the reservation of a request that has a session and a row."""
    state = state_of(req)
    return state.reservation if state and state.request else None


def tokens_of(req: Req) -> Tokens:
    """Return the prompt and all that was generated so far."""
    parts = [np.asarray(req.origin_input_ids), np.asarray(req.output_ids)]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")
