"""A hybrid model's recurrent state: snapshots, in SGLang's own pool of states.

Every copy runs on the forward stream or with no forward pass in flight, so a slot may be given
away as soon as the batch that reads it has been prepared.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scr.records import Snapshot
from scr_sglang import compat
from scr_sglang.memory.pages import PageTable, using
from scr_sglang.memory.turn import Turn, turn_of
from scr_sglang.support import UnsupportedError

if TYPE_CHECKING:
    from scr_sglang.memory.cache import ScrCache


class States:
    def __init__(self, cache: "ScrCache", request_pool: Any) -> None:
        self._cache, self._pool = cache, request_pool
        self.allocator = request_pool.mamba_allocator
        self.table = PageTable(self.allocator, page_size=1, free=self.allocator.free)
        self.max_pinned = 0

    def reserve_for(self, running_requests: int) -> None:
        """SGLang counts on each request's live, tracking and locked slots, and one to swap."""
        needed = (2 + self._pool.mamba_initial_tracking_slots) * running_requests + 1
        self.max_pinned = self.allocator.size - needed
        if self.max_pinned < 1:
            raise UnsupportedError(
                f"a pool of {self.allocator.size} states",
                f"raise --max-mamba-cache-size above {needed}, or lower --max-running-requests",
            )

    def load(self, req: Any, turn: Turn) -> None:
        """Have SGLang copy the plan's snapshot over the request's state before its next chunk."""
        assert turn.lease is not None
        req.kv.mamba_cow_src_index = self.table.slots(turn.lease.snapshot)
        turn.state_loaded = True

    def snapshot_prompts(self, batch: Any) -> list[Callable[[], None]]:
        """The copy to follow the forward pass that ends the sessions' prompts."""
        taken = []
        for req in batch.reqs:
            turn = turn_of(req)
            wanted = turn and turn.session and turn.keeps and turn.prefilled and not req.output_ids
            if turn and wanted and (slot := self._allocate()) is not None:
                turn.snapshots["prompt"] = self._add(slot, req.extend_end)
                taken.append((req.kv.mamba_pool_idx.view(1), slot, turn.snapshots["prompt"]))
        # Making room for one may have evicted another, whose slot must not be written twice.
        if pairs := [(live, slot) for live, slot, snapshot in taken if len(snapshot.pages)]:
            slots = [torch.cat(slots) for slots in zip(*pairs, strict=True)]
            return [using(partial(self.copy, *slots), *slots)]
        return []

    def snapshot_reply(self, req: Any, turn: Turn) -> None:
        """Keep the state of a request that ends, unless it ran past the end of its reply."""
        position = req.owned_kv_len()
        if not len(req.origin_input_ids) < position == req.kv.kv_committed_len:
            return
        if (slot := self._allocate()) is None:
            return
        live = req.kv.mamba_pool_idx.view(1)
        if self._pool.enable_mamba_extra_buffer:
            # The overlap scheduler's last step may still write to the live slot, so keep that
            # one, and give SGLang the other to free.
            req.kv.mamba_pool_idx, slot = slot[0], live
        else:  # The tree may want the live slot, and nothing overlaps.
            self.copy(live, slot)
        turn.snapshots["reply"] = self._add(slot, position)

    def copy(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self._pool.mamba_pool.copy_from(sources, targets)

    def _allocate(self) -> torch.Tensor | None:
        if not self.allocator.available_size():
            self._cache.evict_for_alloc(compat.one_state())
        return self.allocator.alloc(1)

    def _add(self, slot: torch.Tensor, position: int) -> Snapshot:
        """It is evictable at once: SGLang does not expect a request to hold more states."""
        snapshot = Snapshot(position, self.table.adopt(slot))
        self._cache.store.states.add(snapshot)
        self.table.ledger.unpin(snapshot.pages)
        return snapshot
