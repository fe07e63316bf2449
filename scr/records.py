"""What a session remembers of a turn, and how a new prompt compares with it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr.diff import common_prefix, find_runs
from scr.images import Images, position
from scr.report import Edit, State
from scr.slots import Pages
from scr.spans import Gap, Span, Tokens, gaps_within, total_length

# A chat template may rewrite this many of a prompt's last tokens once the reply is appended.
_TEMPLATE_TAIL_TOKENS = 64
# It may take back this much of them, such as the opening of a reasoning block.
TAKEN_BACK_TOKENS = 8


@dataclass(eq=False, slots=True)
class Parked:
    """A copy of its owner's pages in host memory, which eviction shortens there."""

    owner: Any
    pages: Pages


@dataclass(eq=False, slots=True)
class Snapshot:
    """A hybrid model's recurrent state after `position` tokens."""

    kind: State
    position: int
    pages: Pages  # One slot of the state pool. None if the state is the tree's, or evicted.
    age: int = 0  # How many edits it has outlived.
    extra: bool = False  # Stock SGLang would have no state in its place.
    records: list["Record"] = field(default_factory=list)  # That list it.
    written: bool = True  # Not while the forward pass that leads to it has yet to be launched.
    parked: Parked | None = None

    @property
    def held(self) -> bool:
        return bool(len(self.pages) or self.parked)

    @property
    def worth_parking(self) -> bool:
        return self.written and not (self.records and all(r.superseded for r in self.records))


@dataclass(eq=False, slots=True)
class Window:
    """The sliding-window layers' entries for a stretch of whole pages."""

    start: int
    pages: Pages
    page_size: int
    extra: bool  # Stock SGLang would have freed them.
    users: int = 1  # The records and requests that list it.
    worth_parking: bool = True
    parked: Parked | None = None

    @property
    def end(self) -> int:
        parked = len(self.parked.pages) if self.parked else 0
        return self.start + max(len(self.pages), parked) * self.page_size


class Origin(NamedTuple):
    """What a retry of a record's last edit needs, to make the same plan again."""

    record: "weakref.ref[Record]"
    prompt_len: int
    prefix_len: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class Record:
    """A prompt followed by its reply.

    Entries `[0, base)` are exact and sit in the radix tree, unlocked, so they may be gone.
    Those up to `held` are in `pages`, which eviction shortens, or else `parked`. `base` is a whole
    number of pages.
    """

    text: bytes  # The tokens, in a form that sorts.
    prompt_len: int
    base: int
    pages: Pages
    page_size: int
    moves: NDArray[np.uint16]  # Per token: how often its keys were rotated and rounded again.
    ages: NDArray[np.uint16]  # Per token: how many edits before it its entry has outlived.
    exact_len: int  # Entries from here on are approximate.
    snapshots: list[Snapshot] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    images: Images = ()
    following: int | None = None  # The token after its last, if one is known.
    superseded: bool = False
    parked: Parked | None = None
    origin: Origin | None = None  # Only on a hybrid.

    @classmethod
    def fresh(
        cls, tokens: Tokens, prompt_len: int, base: int, pages: Pages, page_size: int = 1
    ) -> "Record":
        """The record of a turn that reused nothing."""
        moves, ages = np.zeros((2, len(tokens)), dtype=np.uint16)
        return cls(tokens.tobytes(), prompt_len, base, pages, page_size, moves, ages, len(tokens))

    @property
    def length(self) -> int:
        return len(self.moves)

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(self.text, dtype=np.int64)

    @property
    def on_device(self) -> int:
        return min(self.base + len(self.pages) * self.page_size, self.length)

    @property
    def held(self) -> int:
        parked = len(self.parked.pages) if self.parked else 0
        return max(self.on_device, min(self.base + parked * self.page_size, self.length))

    @property
    def worth_parking(self) -> bool:
        return not self.superseded

    def start(self, count: int) -> Tokens:
        """Its first tokens, which may include the one that follows it."""
        if count <= self.length or self.following is None:
            return self.tokens[:count]
        return np.append(self.tokens, np.int64(self.following))

    def origin_of(self, prompt: Tokens) -> "Record | None":
        """The record from which this very prompt was spliced before, if that is known."""
        if self.origin and self.origin.prompt_len == len(prompt) == common_prefix(
            self.tokens, prompt
        ):
            return self.origin.record()
        return None

    @property
    def evicted(self) -> bool:
        return self.held < self.length


@dataclass(frozen=True, slots=True)
class Match:
    """A prompt against a record: their common prefix, then the runs that survive after it."""

    record: Record
    common: int
    runs: Sequence[Span]
    prompt: Tokens
    images: Images = ()  # The prompt's.
    taken_back: int = TAKEN_BACK_TOKENS  # Of the old prompt's last tokens, those that say nothing.
    edits: tuple[Edit, ...] = ()
    summaries: Sequence[Gap] = ()  # Where the prompt has a summary in the place of old turns.

    def turn(self, span: Span) -> int:
        """By how many positions the span's keys turn. It is the same on all of mRoPE's axes."""
        return position(self.images, span.target) - position(self.record.images, span.source)

    def moves(self, span: Span) -> bool:
        return bool(span.shift or self.turn(span))

    @property
    def covered(self) -> int:
        return self.common + total_length(self.runs)

    @property
    def removed(self) -> list[Gap]:
        """The stretches of the record that are in neither the common prefix nor a run."""
        kept, reach = [], 0
        for run in sorted(self.runs, key=lambda run: run.source):  # Runs may share a source.
            kept.append(Span(run.source, run.source, run.length).clip(reach, run.source_end))
            reach = max(reach, run.source_end)
        return gaps_within(kept, self.common, self.record.length)

    @property
    def added(self) -> list[Gap]:
        """The same stretches of the prompt."""
        return gaps_within(self.runs, self.common, len(self.prompt))

    @property
    def reach(self) -> Span:
        """Of the common prefix and the runs, the one that gets furthest in the record."""
        return max((Span(0, 0, self.common), *self.runs), key=lambda run: run.source_end)

    @property
    def appends(self) -> bool:
        """Whether the prompt keeps the record's prompt whole, but for a chat template's tail."""
        return self.record.prompt_len - self.common <= _TEMPLATE_TAIL_TOKENS

    @property
    def continues(self) -> bool:
        """Whether the prompt is the record's next turn, and not a side request or a branch.

        It is if it keeps the old prompt whole, or at least half of what follows the first
        change. A shared system prompt alone does not count.
        """
        return self.appends or 2 * total_length(self.runs) >= self.record.prompt_len - self.common


def compare(record: Record, prompt: Tokens, min_run: int, images: Images = ()) -> Match:
    """Diff `prompt` against `record`.

    Only text after the common prefix is a source. A second copy of text that is still in place
    is new text, which keeps append-only conversations exact and makes their diff trivial.
    """
    common = common_prefix(record.tokens, prompt)
    runs = find_runs(record.tokens[common:], prompt[common:], min_run)
    placed = [Span(run.source + common, run.target + common, run.length) for run in runs]
    return Match(record, common, placed, prompt, images)
