"""The plugin's state for one request.

waiting ── admit ──> admitted ── release ──> released
   ^                                             │
   └─── if it found no room, or was retracted ───┘
"""

from dataclasses import dataclass, field

import numpy as np

from scr.choice import Choice
from scr.config import Settings
from scr.images import Images
from scr.leases import Lease
from scr.plan import Plan
from scr.records import Match, Record
from scr.report import Reason, Report
from scr.sessions import Session
from scr.spans import Tokens
from scr_sglang.seams import Node, Req


@dataclass(eq=False, slots=True)
class Waiting:
    """Admission is tried in every round. Each record is diffed once, and a plan is made again
    only when the session or the tree's prefix has changed."""

    prompt: Tokens
    matches: dict[Record, Match] = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)  # By the prefix's length.
    version: object = None  # Of the session and its parent, when they were made.


@dataclass(eq=False, slots=True)
class Admitted:
    plan: Plan
    match: Match | None
    prefix_len: int  # The tree's,
    last_node: Node  # and where that ends.
    window: int  # Of a pool for sliding-window layers, or 0.
    lease: Lease | None = None  # If the plan had spans.
    prefill_end: int = 0  # Once its last chunk is in a batch.

    @property
    def prefilled(self) -> bool:
        return self.prefill_end > 0

    def replan(self, plan: Plan) -> None:
        """Go on with a part of the plan."""
        if self.lease is not None:
            plan = self.lease.plan = plan if plan.spans else Plan(reason=Reason.NO_SURVIVING_SPAN)
        self.plan = plan


@dataclass(eq=False, slots=True)
class Turn:
    settings: Settings  # The server's, with the request's options applied.
    session: Session | None
    refusal: Reason | None = None  # Why it may reuse no span, whatever the session holds.
    sample: bool = False  # One of `n`, after SGLang has prefilled their prompt once.
    keeps: bool = True  # Whether it leaves a record.
    withheld: int = 0  # Tokens at the prompt's end that it leaves to other requests.
    scope: bytes | None = None  # If the session is inferred: among which requests.
    has_tools: bool = False  # Then a tool call's id may prove it, as well as its reply.

    appends_to: Record | None = None  # Known on arrival, until it is admitted.
    _queued: bool = False
    _waiting: Waiting | None = None
    admitted: Admitted | None = None

    # These outlive a retraction.
    diff_seconds: float = 0
    report: Report | None = None
    kept: Record | None = None
    images: Images | None = None  # SGLang may drop the request's own before its row.

    def waiting(self, req: Req) -> Waiting:
        if self._waiting is None:
            self._waiting = Waiting(tokens_of(req))
        return self._waiting

    def next_round(self) -> Record | None:
        """The record that it appends to, once it has had to wait."""
        waited, self._queued = self._queued, True
        return self.appends_to if waited else None

    def admit(self, choice: Choice, req: Req) -> Admitted:
        """Until `release`, which follows at once if SGLang finds no room for it."""
        window = choice.bounds.window if choice.bounds else 0
        self.admitted = Admitted(choice.plan, choice.match, req.prefix_len, req.last_node, window)
        return self.admitted

    def chunk_admitted(self, req: Req) -> Report | None:
        """With its last chunk a request's spans are final. Returns the report, if it is new."""
        admitted, self._waiting, self.appends_to = self.admitted, None, None
        assert admitted is not None
        if req.extend_end == len(req.full_untruncated_fill_ids):
            admitted.prefill_end = req.extend_end
        if not admitted.plan.spans and self.refusal is None:
            # Having gone on without spans, it does not return to them.
            self.refusal = Reason.EVICTED
        if not admitted.prefilled or self.report is not None:
            return None
        self.report = admitted.plan.report(req.extend_end + self.withheld, admitted.prefix_len)
        return self.report

    def release(self) -> None:
        self.admitted = None

    @property
    def lease(self) -> Lease | None:
        return self.admitted.lease if self.admitted else None

    @property
    def resuming(self) -> bool:
        """Whether a report describes an earlier prefill of its prompt."""
        return self.report is not None or self.sample


def turn_of(req: Req) -> Turn | None:
    """`None` for requests that no client's generation call made."""
    return getattr(req, "scr_turn", None)


def tokens_of(req: Req) -> Tokens:
    """The prompt and all that was generated so far."""
    parts = [np.asarray(req.origin_input_ids), np.asarray(req.output_ids)]
    return np.concatenate(parts, dtype=np.int64, casting="unsafe")
