"""The plugin's state for one request."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from scr.config import Settings
from scr.records import Match, Record, Snapshot
from scr.report import Reason, Report, State
from scr.sessions import Lease, Session
from scr.spans import Tokens

REPORT_KEY = "scr"


@dataclass(eq=False, slots=True)
class Turn:
    settings: Settings  # The server's, with the request's options applied.
    session: Session | None
    exact: bool
    sample: bool = False  # One of `n`, after SGLang has prefilled their prompt once.
    keeps: bool = True  # Whether it leaves a record.
    withheld: int = 0  # Tokens at the prompt's end that it leaves to other requests.
    scope: bytes | None = None  # If the session is inferred: among which requests.

    # While it waits. It is planned again in every round, but each record is diffed once.
    prompt: Tokens | None = None
    matches: dict[Record, Match] = field(default_factory=dict)
    diff_seconds: float = 0

    # From admission to release. There is a lease exactly if there are spans.
    match: Match | None = None
    reason: Reason | None = None
    prefix_len: int = 0
    lease: Lease | None = None
    tree_slots: torch.Tensor | None = None  # Of the record's exact part, until it is relocated.
    tree_lock: Any = None
    prefilled: bool = False
    state_loaded: bool = False  # A hybrid's state is now the snapshot's, and not exact.
    snapshots: dict[State, Snapshot] = field(default_factory=dict)

    # These outlive a retraction.
    report: Report | None = None
    kept: Record | None = None
    ran_plainly: bool = False  # Having gone on without spans, it does not return to them.


def turn_of(req: Any) -> Turn | None:
    """`None` for requests that no client's generation call made."""
    return getattr(req, "scr_turn", None)


def tokens_of(req: Any) -> Tokens:
    """The prompt and all that was generated so far."""
    parts = [np.asarray(req.origin_input_ids), np.asarray(req.output_ids)]
    return np.concatenate(parts, dtype=np.int32, casting="unsafe")
