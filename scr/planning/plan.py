"""A plan lists the spans that a prompt reuses, within the bounds that the pools set."""

import dataclasses
from dataclasses import dataclass

from scr.config import Settings
from scr.flops import FlopModel
from scr.profile import CHECKPOINT_GRID
from scr.records.match import Match
from scr.records.record import Snapshot
from scr.report import Edit, Reason, Report
from scr.spans import NOWHERE, Gap, Span

# Every move rounds the keys again. By KV dtype: the moves after which a token is recomputed,
# unless it has an anchor.
MAX_MOVES = {"float32": 10_000, "float16": 128, "bfloat16": 16, "float8_e4m3fn": 2}
UNLIMITED_MOVES = 1 << 16  # For a model without RoPE. It is more than a record can count.


@dataclass(frozen=True, slots=True)
class Bounds:
    """The bounds say what the server's pools allow a plan, at the moment of admission."""

    prompt_len: int
    prefix_len: int  # The radix tree serves the prompt up to here.
    limit: int  # Everything from here on must be computed: its logits are wanted.
    tree_len: int  # The record's exact part is still in the tree up to here.
    max_moves: int
    hybrid: bool = False
    checkpoints: tuple[int, ...] = ()  # Where the tree has a state of the record's exact part.
    window: int = 0  # Of sliding-window layers that have their own pool.
    windows: tuple[Gap, ...] = ()  # The stretches of the record that this pool has.
    checkpoint_grid: int = CHECKPOINT_GRID  # The tree takes a state only at a multiple of this.
    oldest_anchor: int = 0  # Those with lower serial numbers are gone.
    flops: FlopModel | None = None  # Without it, every span is taken to pay.


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan has its spans in target order, or the reason why there are none."""

    spans: tuple[Span, ...] = ()
    reason: Reason | None = None
    exact_len: int = NOWHERE  # The request's entries from here on will be approximate.
    snapshot: Snapshot | None = None  # The state that a hybrid continues from, at `start`.
    stops: tuple[int, ...] = ()  # Where a hybrid's prefill pauses for a snapshot.
    mention_tokens: int = 0
    edits: tuple[Edit, ...] = ()

    @property
    def start(self) -> int:
        return self.spans[0].target if self.spans else NOWHERE

    def reuses_after_edit(self, match: Match) -> bool:
        return bool(self.spans) and match.follows_edit(self.spans[-1])

    def state_age(self, match: Match | None) -> int:
        """Return how many edits the request's state will have outlived."""
        if self.snapshot is None or match is None:
            return 0
        return self.snapshot.age + self.reuses_after_edit(match)

    def report(self, prompt_len: int, prefix_len: int) -> Report:
        approximate = max(prompt_len - self.exact_len, 0)
        report = Report(prompt_len, prefix_len, self.spans, self.reason, approximate)
        report = dataclasses.replace(report, mention_tokens=self.mention_tokens, edits=self.edits)
        if (state := self.snapshot) is None:
            return report
        seen = state.position if state.kind == "checkpoint" else None
        return dataclasses.replace(report, state=state.kind, state_tokens=seen)


def shortest_run(settings: Settings) -> int:
    """Return the length from which a surviving run gives a span, even after a full repair."""
    return settings.min_span_tokens + settings.repair_tokens + settings.span_end_tokens
