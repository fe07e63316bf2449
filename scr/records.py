"""What a session remembers of a turn, and how a new prompt compares with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from scr.diff import common_prefix, find_runs
from scr.report import State
from scr.slots import Pages
from scr.spans import Span, Tokens, total_length

# A chat template may rewrite this many of a prompt's last tokens once the reply is appended.
_TEMPLATE_TAIL_TOKENS = 64


@dataclass(eq=False, slots=True)
class Snapshot:
    """A hybrid model's recurrent state after `position` tokens."""

    position: int
    pages: Pages  # One slot of the state pool, or none once evicted.


@dataclass(eq=False, slots=True)
class Record:
    """A prompt followed by its reply.

    Entries `[0, base)` are exact and sit in the radix tree, unlocked, so they may be gone.
    The rest are in `pages`, which eviction empties. `base` is a multiple of the page size.
    """

    tokens: Tokens
    prompt_len: int
    base: int
    pages: Pages
    moves: NDArray[np.uint16]  # Per token: how often its keys were rotated and rounded again.
    ages: NDArray[np.uint16]  # Per token: how many edits before it its entry has outlived.
    exact_len: int  # Entries from here on are approximate.
    state_age: int = 0  # How many edits the snapshots have outlived.
    snapshots: dict[State, Snapshot] = field(default_factory=dict)

    @classmethod
    def fresh(cls, tokens: Tokens, prompt_len: int, base: int, pages: Pages) -> "Record":
        """The record of a turn that reused nothing."""
        moves, ages = np.zeros((2, len(tokens)), dtype=np.uint16)
        return cls(tokens, prompt_len, base, pages, moves, ages, len(tokens))

    @property
    def evicted(self) -> bool:
        return self.base < len(self.tokens) and not len(self.pages)


@dataclass(frozen=True, slots=True)
class Match:
    """A prompt against a record: their common prefix, then the runs that survive after it."""

    record: Record
    common: int
    runs: Sequence[Span]

    @property
    def covered(self) -> int:
        return self.common + total_length(self.runs)

    @property
    def continues(self) -> bool:
        """Whether the prompt is the record's next turn, and not a side request or a branch.

        It is if it keeps the old prompt whole, or at least half of what follows the first
        change. A shared system prompt alone does not count.
        """
        rest = self.record.prompt_len - self.common
        return rest <= _TEMPLATE_TAIL_TOKENS or 2 * total_length(self.runs) >= rest


def compare(record: Record, prompt: Tokens, min_run: int) -> Match:
    """Diff `prompt` against `record`.

    Only text after the common prefix is a source. A second copy of text that is still in place
    is new text, which keeps append-only conversations exact and makes their diff trivial.
    """
    common = common_prefix(record.tokens, prompt)
    runs = find_runs(record.tokens[common:], prompt[common:], min_run)
    return Match(
        record, common, [Span(r.source + common, r.target + common, r.length) for r in runs]
    )


def best_match(
    records: Sequence[Record], prompt: Tokens, min_run: int, known: dict[Record, Match]
) -> Match | None:
    """The match that covers most of `prompt`, the newest on a tie. `records` are oldest first.

    `known` caches the diffs of one prompt, since a waiting request is planned every round.
    """
    best = None
    for record in reversed(records):
        if best is not None and len(record.tokens) <= best.covered:
            continue
        if record not in known:
            known[record] = compare(record, prompt, min_run)
        if best is None or known[record].covered > best.covered:
            best = known[record]
    return best
