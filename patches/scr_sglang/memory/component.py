"""What sessions do with one of SGLang's pools. The cache calls each component in turn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from scr.plan import Bounds
from scr.records import Match, Snapshot, Window
from scr.residents import Residents
from scr.sessions import SessionKey
from scr.slots import NO_PAGES, Pages
from scr.spans import NOWHERE, Span
from scr.store import SessionStore
from scr_sglang import compat
from scr_sglang.memory.pages import PageTable
from scr_sglang.memory.tree import NodeUses
from scr_sglang.memory.turn import Admitted, Turn
from scr_sglang.seams import Adder, Node, Req

if TYPE_CHECKING:
    import torch

    from scr_sglang.seams import RadixCache

Transfer = Callable[[], None]  # Moves entries or states on the current stream, without waiting.


@dataclass(frozen=True, slots=True)
class Chunk:
    """A row of a prefill batch."""

    req: Req
    turn: Turn
    admitted: Admitted
    spans: Sequence[Span]  # Those of its plan that lie in this chunk.
    targets: Sequence[torch.Tensor]  # Their slots.

    @property
    def turns(self) -> list[int]:
        """By how many positions each span's keys turn."""
        match = self.admitted.match
        return [match.turn(span) for span in self.spans] if match else []


@dataclass(slots=True)
class Transfers:
    before: list[Transfer] = field(default_factory=list)  # The forward pass.
    after: list[Transfer] = field(default_factory=list)


@dataclass(slots=True)
class Remains:
    """What a released row leaves to its record."""

    length: int  # Tokens.
    private: bool  # Whether the entries that the tree has not taken are wanted.
    spare: bool = False  # Stock would not have kept them.
    pages: Pages = field(default_factory=lambda: NO_PAGES)
    snapshots: list[Snapshot] = field(default_factory=list)
    windows: Sequence[Window] = ()


class Tier(Protocol):
    """A pool's part of host memory; see `host`."""

    table: PageTable

    def evict(self, amount: int, before: float = ...) -> int: ...
    def tree_left_device(self, amount: int) -> None: ...
    def tree_age(self) -> int: ...


class Component(ABC):
    """In the order of a request's life. Only requests with a session come here."""

    kind: int  # The number of SGLang's `ComponentType` for the pool.
    unit: int  # SGLang counts this many for each of the ledger's pages.
    residents: Residents[Any]
    table: PageTable
    host: Tier | None = None

    def __init__(self, tree: RadixCache, store: SessionStore) -> None:
        self.tree, self.store = tree, store
        self.uses = NodeUses(store.clock, least=int(self.kind == compat.STATES))

    def available(self) -> int:
        return int(self.table.allocator.available_size())

    def evict(self, amount: int, before: float = float("inf")) -> int:
        """`Residents.evict`, as SGLang counts."""
        return self.unit * self.residents.evict(-(-amount // self.unit), before=before)

    def allocate(self, pages: int) -> torch.Tensor | None:
        """Slots for so many pages, evicting if need be."""
        wanted = pages * self.unit
        if (free := self.available()) < wanted:
            self.tree.evict_for_alloc(compat.room_for(self.kind, wanted, free))
        slots: torch.Tensor | None = self.table.allocator.alloc(wanted)
        return slots

    @abstractmethod
    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        """`bounds`, with what this pool has of the match's record, in either tier."""

    @abstractmethod
    def pin(self, req: Req, admitted: Admitted, owner: SessionKey) -> bool:
        """Hold what a plan with spans reads on the device, until `unpin`.

        False if there is no room for what must come back from the host.
        """

    @abstractmethod
    def unpin(self, admitted: Admitted) -> None:
        """Its transfers are staged, or it will not run. This may be called again."""

    def overdrawn(self) -> bool:
        """Whether so much is pinned that the last plan must wait for the next batch."""
        return False

    def pauses(self, admitted: Admitted) -> Sequence[int]:
        """The positions at which a chunk of the request must end."""
        return ()

    def room(self, adder: Adder, req: Req) -> int:
        """How many positions the request's next chunk may have, spans included."""
        return NOWHERE

    def fits_in_chunks(self, adder: Adder, req: Req) -> bool:
        """Whether what it has pinned leaves room for all that stays between its chunks."""
        return True

    def chunk_admitted(self, req: Req, admitted: Admitted) -> None:
        """`[req.prefix_len, req.extend_end)` is in the next batch."""
        return

    @abstractmethod
    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        """Add what must happen around the batch's forward pass."""

    def may_checkpoint(self, req: Req, admitted: Admitted | None) -> bool:
        """Whether the exact start of any request's row can enter the tree now."""
        return True

    def ending(self, req: Req, turn: Turn, admitted: Admitted) -> None:
        """The row is being released, and the tree is about to take its part."""
        return

    @abstractmethod
    def keep(self, req: Req, turn: Turn, admitted: Admitted, remains: Remains) -> None:
        """Take over from the row what the record needs."""

    def released(self, admitted: Admitted) -> None:
        """Free what no record has taken."""
        return

    @abstractmethod
    def tree_size(self) -> int:
        """What the tree has on the device, as SGLang counts."""

    @abstractmethod
    def tree_age(self, leaf: Node | None) -> int:
        """The last use of what the tree would evict next: `leaf`, if that is known yet."""
