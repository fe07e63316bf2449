"""Choose the requests to audit, and keep those that wait. Every rank chooses the same."""

import random
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any
from weakref import WeakValueDictionary

from scr.audit.pacing import Pace
from scr.audit.scoring import Rows, Score
from scr.config import Reuse
from scr.pages.loan import Loan
from scr.report import SEVERAL, Edit, Report, name_of
from scr.spans import Tokens

MAX_WAITING = 64
_MAX_EXACT = MAX_WAITING // 4  # They only show the noise, and must not crowd out the others.

EXACT, EARLIER = "exact", "earlier_edit"
KINDS = (EXACT, *(edit.value for edit in Edit), SEVERAL, EARLIER)


class Skip(StrEnum):
    """This says why a request that was chosen has not been audited."""

    QUEUE_FULL = "queue_full"
    NO_ROOM = "no_room"
    UNSUPPORTED = "unsupported"


def kind_of(report: Report, reuse: Reuse) -> str:
    """Return the kind of edit that makes the request approximate."""
    if not report.approximate_tokens:
        return EXACT
    reused = (edit for edit in report.edits if reuse == "all" or edit is not Edit.CORRECTION)
    return name_of(reused) or EARLIER


@dataclass(eq=False, slots=True, weakref_slot=True)
class Watch:
    """A watch gathers what the forward passes compute for one request, while it is served."""

    kind: str
    passes: list[Any] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Audit:
    kind: str
    tokens: Tokens = field(repr=False)  # The prompt, and as much of the reply as is scored.
    prompt_len: int
    passes: list[Any]
    served: Rows = field(init=False)  # Once it has begun.
    done: int = 0  # Tokens.
    loan: Loan | None = None  # It holds their entries.
    score: Score = field(default_factory=Score)


class AuditQueue:
    def __init__(self, share: float) -> None:
        self.watches: WeakValueDictionary[str, Watch] = WeakValueDictionary()  # By request id.
        self.waiting: deque[Audit] = deque()  # The first may have begun.
        self.pace = Pace()
        self._share, self._random = share, random.Random(0)

    def chooses(self) -> bool:
        return self._random.random() < self._share

    def has_room(self, kind: str) -> bool:
        exact = sum(audit.kind == EXACT for audit in self.waiting)
        return len(self.waiting) < MAX_WAITING and (kind != EXACT or exact < _MAX_EXACT)

    def pop(self) -> None:
        if loan := self.waiting.popleft().loan:
            loan.recall()

    def clear(self) -> None:
        self.watches.clear()
        while self.waiting:
            self.pop()
