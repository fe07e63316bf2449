"""Every response carries this report."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal

from scr.spans import Span, total_length

# A hybrid's states, by where they were taken: after a prompt, after a reply, or inside the text.
State = Literal["prompt", "reply", "checkpoint"]


class Edit(StrEnum):
    """All of these kinds of change but the last make room. docs/fidelity.md defines each."""

    TOOL_OUTPUT = "tool_output"
    IMAGE = "image"
    REASONING = "reasoning"
    OLD_TURNS = "old_turns"
    MOVE = "move"
    STAMP = "stamp"
    SHRINKING = "shrinking"
    CORRECTION = "correction"


SEVERAL = "several"


def name_of(edits: Iterable[Edit]) -> str | None:
    """Return one name for a request's edits. A correction counts before all others."""
    kinds = {edit.value for edit in edits}
    if Edit.CORRECTION in kinds:
        return Edit.CORRECTION.value
    return SEVERAL if len(kinds) > 1 else next(iter(kinds), None)


class Reason(StrEnum):
    """A reason says why a request reused no span. docs/operations.md says what to do about each."""

    NO_SESSION = "no_session"
    FIRST_TURN = "first_turn"
    PREFIX_COVERS = "prefix_covers"
    NO_SURVIVING_SPAN = "no_surviving_span"
    NO_GAIN = "no_gain"
    CORRECTION = "correction"
    EXACT = "exact"
    EVICTED = "evicted"
    ALLOCATION_FAILED = "allocation_failed"
    UNSUPPORTED_REQUEST = "unsupported_request"
    MOVE_LIMIT = "move_limit"
    MAX_STALENESS = "max_staleness"
    MAX_SPANS = "max_spans"
    ABORTED = "aborted"
    SHADOW = "shadow"


@dataclass(frozen=True, slots=True)
class Report:
    prompt_tokens: int
    prefix_tokens: int
    spans: tuple[Span, ...]
    reason: Reason | None
    approximate_tokens: int = 0
    state: State | None = None
    state_tokens: int | None = None  # Of the source, that a checkpoint has seen.
    mention_tokens: int = 0  # Of those computed: where surviving text mentions a change.
    edits: tuple[Edit, ...] = ()
    # By how many tokens it computes less than stock SGLang would. It is negative if that is more.
    saving: int = 0
    shadow_saving: int = 0  # The same for the plan that a session in the shadow did not follow.

    @property
    def reused_tokens(self) -> int:
        return total_length(self.spans)

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.prefix_tokens - self.reused_tokens

    @property
    def saved_tokens(self) -> int:
        return max(self.saving, 0)

    @property
    def extra_tokens(self) -> int:
        return max(-self.saving, 0)

    def against(self, stock_prefix: int) -> "Report":
        """Return the report with its saving over a prefix cache that has so long a hit."""
        return replace(self, saving=self.prefix_tokens + self.reused_tokens - stock_prefix)

    def to_json(self) -> dict[str, Any]:
        return {
            "prefix_tokens": self.prefix_tokens,
            "reused_tokens": self.reused_tokens,
            "computed_tokens": self.computed_tokens,
            "saved_tokens": self.saved_tokens,
            "extra_tokens": self.extra_tokens,
            "shadow_saved_tokens": max(self.shadow_saving, 0),
            "shadow_extra_tokens": max(-self.shadow_saving, 0),
            "spans": [
                {"source": span.source, "target": span.target, "length": span.length}
                for span in self.spans
            ],
            "reason": None if self.reason is None else self.reason.value,
            "approximate_tokens": self.approximate_tokens,
            "mention_tokens": self.mention_tokens,
            "edits": [edit.value for edit in self.edits],
            "state": self.state,
            **({} if self.state_tokens is None else {"state_tokens": self.state_tokens}),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Report":
        return cls(
            value["prefix_tokens"] + value["reused_tokens"] + value["computed_tokens"],
            value["prefix_tokens"],
            tuple(Span(**span) for span in value["spans"]),
            None if value["reason"] is None else Reason(value["reason"]),
            value["approximate_tokens"],
            value["state"],
            value.get("state_tokens"),
            value["mention_tokens"],
            tuple(map(Edit, value["edits"])),
            value["saved_tokens"] - value["extra_tokens"],
            value["shadow_saved_tokens"] - value["shadow_extra_tokens"],
        )
