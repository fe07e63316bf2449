"""A record is what a session remembers of one request: its tokens and their entries."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr.diff import common_prefix
from scr.images import Images
from scr.pages.host import Parked
from scr.pages.ledger import Pages
from scr.receipt import Receipt
from scr.report import State
from scr.spans import Span, Tokens


@dataclass(eq=False, slots=True)
class Snapshot:
    """A snapshot is a hybrid model's recurrent state after `position` tokens."""

    kind: State
    position: int
    pages: Pages  # One slot of the state pool. Empty if the state is the tree's, or evicted.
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
class WindowPages:
    """These are the sliding-window layers' entries for a stretch of whole pages."""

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


class Anchored(NamedTuple):
    """A stretch of a record has anchors: its keys as they were `rotation` positions earlier."""

    serials: Span  # Its sources are the anchors' serial numbers, and its targets the positions.
    rotation: int


class Origin(NamedTuple):
    """A retry of a record's last edit needs this to make the same plan again."""

    record: "weakref.ref[Record]"
    prompt_len: int
    prefix_len: int


# Without a `repr`, since a traceback would put the prompt into the log.
@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Record:
    """A record holds a prompt followed by its reply.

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
    windows: list[WindowPages] = field(default_factory=list)
    anchors: tuple[Anchored, ...] = ()
    images: Images = ()
    following: int | None = None  # The token after its last, if one is known.
    edited: bool = False  # Its request reused spans after an edit.
    superseded: bool = False
    parked: Parked | None = None
    origin: Origin | None = None  # Only on a hybrid.
    receipt: Receipt | None = None
    stock_states: tuple[int, ...] = ()  # Where stock SGLang would have a hybrid's states in it.
    stock_len: int = 0  # In the shadow: how many of its tokens the real tree took.

    @classmethod
    def fresh(
        cls, tokens: Tokens, prompt_len: int, base: int, pages: Pages, page_size: int = 1
    ) -> "Record":
        """Return the record of a request that reused nothing."""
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
        """Return the first `count` tokens, which may include the one that follows the record."""
        if count <= self.length or self.following is None:
            return self.tokens[:count]
        return np.append(self.tokens, np.int64(self.following))

    def live_anchors(self, oldest: int) -> list[Anchored]:
        """Return those that are still in the ring, given its `oldest` serial number."""
        return [
            Anchored(serials.clip(oldest + serials.shift, serials.end), rotation)
            for serials, rotation in self.anchors
            if serials.source_end > oldest
        ]

    def origin_of(self, prompt: Tokens) -> "Record | None":
        """Return the record from which this very prompt was spliced before, if that is known."""
        if self.origin and self.origin.prompt_len == len(prompt) == common_prefix(
            self.tokens, prompt
        ):
            return self.origin.record()
        return None

    @property
    def evicted(self) -> bool:
        return self.held < self.length
