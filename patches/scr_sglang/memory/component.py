"""A component is one of SGLang's pools, as sessions use it. Each request has a `Hold` in it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.pages.eviction import EvictionOrder
from scr.planning.plan import Bounds
from scr.records.match import Match
from scr.records.record import Record
from scr.sessions.anchors import Move
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.stock import StateRule
from scr.sessions.store import SessionStore
from scr.spans import NOWHERE, Span
from scr_sglang.memory.pages import PageTable
from scr_sglang.memory.transfers import Transfers
from scr_sglang.memory.tree import NodeUses
from scr_sglang.releases import release
from scr_sglang.request.reservation import Hold, Reservation
from scr_sglang.sglang_types import Adder, Node, PoolKind, Req

if TYPE_CHECKING:
    import torch

    from scr_sglang.sglang_types import RadixCache

H = TypeVar("H", bound=Hold)
Taken = tuple[int, int, "torch.Tensor"]  # Where a node began and ended, and its slots.


@dataclass(frozen=True, slots=True)
class Chunk:
    """A chunk is the row of a prefill batch that belongs to a request with a session."""

    reservation: Reservation
    spans: Sequence[Span]  # Those of its plan that lie in this chunk.
    targets: Sequence[torch.Tensor]  # Their slots.

    def moves(self, spans: Iterable[Span]) -> list[Move]:
        """Return how these parts of its spans rotate."""
        anchoring = self.reservation.anchoring
        return [move for span in spans for move in anchoring.moves(span)] if anchoring else []


class Tier(Protocol):
    """This is a pool's part of host memory, which `host.py` implements."""

    table: PageTable

    def evict(self, amount: int, before: float = ...) -> int: ...
    def tree_left_device(self, amount: int) -> None: ...
    def tree_age(self) -> int: ...


class Component(ABC, Generic[H]):
    """Amounts are in SGLang's unit for the pool: tokens, or states."""

    kind: PoolKind
    recurrent = False  # If so, a row is of use only up to a place where its state was taken.
    host: Tier | None = None

    def __init__(
        self, tree: RadixCache, store: SessionStore, table: PageTable, order: EvictionOrder[Any]
    ) -> None:
        self.tree, self.store, self.table, self.order = tree, store, table, order
        self.unit = table.page_size  # The amount in each of the ledger's pages.
        self.uses = NodeUses(store.clock, least=int(self.recurrent))

    def start(self, scheduler: Any) -> None:
        """Adapt to the scheduler's final settings, or refuse them."""
        return

    def state_rule(self, scheduler: Any) -> StateRule | None:
        """Return where stock SGLang would keep states, if this is the pool of them."""
        return None

    # Planning and admission.

    @abstractmethod
    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        """Return `bounds` with what this pool has of the match's record, in either tier."""

    @abstractmethod
    def hold(self, reservation: Reservation, request: SessionRequest) -> H:
        """Return a new, empty hold."""

    def overdrawn(self) -> bool:
        """Return whether so much is pinned that the last plan must wait for the next batch."""
        return False

    def room(self, adder: Adder, req: Req) -> int:
        """Return how many positions the request's next chunk may have, spans included."""
        return NOWHERE

    def fits_in_chunks(self, adder: Adder, req: Req) -> bool:
        """Return whether the request's pins leave room for all that stays between its chunks."""
        return True

    # The forward pass, and the tree.

    @abstractmethod
    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        """Add what must happen around the batch's forward pass."""

    def before_checkpoint(self, req: Req) -> None:
        """Prepare any request, with a session or not, for its row to enter the tree."""
        return

    def in_node(self, node: Node) -> torch.Tensor | None:
        """Return the slots that one of the tree's nodes has in this pool."""
        core = self.tree.tree_core
        slots: torch.Tensor | None = core.get_component_device_value(node, ComponentType(self.kind))
        return slots

    @abstractmethod
    def take(self, record: Record, nodes: Sequence[Taken], end: int) -> None:
        """Give the record the slots of nodes that have left the tree. Free those from `end` on."""

    # Eviction and accounting.

    @abstractmethod
    def tree_size(self) -> int:
        """Return the amount that the tree has on the device."""

    def tree_age(self, leaf: Node | None) -> int:
        """Return the last use of what the tree would evict next: `leaf`, if that is known yet."""
        return self.uses.oldest(self.tree_size())

    @abstractmethod
    def usage(self) -> dict[str, int]:
        """Return what sessions hold, by the names in `/server_info`."""

    @property
    def idle(self) -> int:
        return self.table.ledger.idle * self.unit

    @property
    def evictable(self) -> int:
        """Return what SGLang may count on for the batch that it is filling."""
        return self.idle

    @property
    def pinned(self) -> int:
        return self.table.ledger.pinned * self.unit

    @property
    def parked(self) -> int:
        return self.host.table.ledger.idle * self.unit if self.host else 0

    def available(self) -> int:
        return int(self.table.allocator.available_size())

    def evict(self, amount: int, before: float = float("inf")) -> int:
        """Free up to `amount` of the spare and of what was last used `before`. Return how much."""
        return self.unit * self.order.evict(-(-amount // self.unit), before=before)

    def allocate(self, pages: int) -> torch.Tensor | None:
        """Return slots for so many pages, evicting if need be."""
        wanted = pages * self.unit
        if (free := self.available()) < wanted:
            self.tree.evict_for_alloc(release.room_for(self.kind, wanted, free))
        slots: torch.Tensor | None = self.table.allocator.alloc(wanted)
        return slots

    def hold_in(self, reservation: Reservation) -> H:
        return cast(H, reservation.holds[self.kind])
