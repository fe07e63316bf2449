"""Give a pool a tier in HiCache's host memory, where sessions park in slots of their own.

Like the tree's nodes, records are written through as soon as they are kept, beside the forward
passes. A pass waits for a copy only if it needs the slots before the copy has finished.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.managers.cache_controller import CacheOperation
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.components import CacheTransferPhase

from scr.pages.host import Parking
from scr.pages.ledger import Pages
from scr_sglang.memory.flights import Flights, run_after
from scr_sglang.memory.pages import PageTable
from scr_sglang.sglang_types import PoolKind

if TYPE_CHECKING:
    from scr_sglang.memory.component import Component

_NAMES = {
    PoolKind.ENTRIES: PoolName.KV,
    PoolKind.WINDOWS: PoolName.SWA,
    PoolKind.STATES: PoolName.MAMBA,
}


class HostTier:
    def __init__(self, pool: Component[Any]) -> None:
        self._pool, self._tree, self._name = pool, pool.tree, _NAMES[pool.kind]
        self._memory = pool.tree.host_pool_group.get_pool(self._name)
        self.table = PageTable(self._memory, pool.unit, self._memory.free)
        self.parking: Parking[Any] = pool.store.tiers.add_host(
            pool.order, self.table.ledger, self, writes_through=not pool.tree.is_write_back
        )
        self._reading = Flights(pool.table.ledger.capacity)
        self._on_host = Flights(self.table.ledger.capacity)
        pool.table.freeing, self.table.freeing = self._leaving_device, self._leaving_host
        self._arrivals: deque[tuple[int, int]] = deque()  # Of the tree's nodes: when, how much.
        self._arrived = 0

    def to_host(self, pages: Pages, *, spare: bool) -> Pages | None:
        if len(pages) > self.table.ledger.capacity:
            return None
        wanted = len(pages) * self._pool.unit
        if (short := wanted - self._memory.available_size()) > 0:
            if spare:
                self.evict(short, before=0)
            else:
                self._tree.evict_host(short, ComponentType(self._pool.kind))
        if (slots := self._memory.alloc(wanted)) is None:
            return None
        controller = self._tree.cache_controller
        engine, operation = controller.l2_transfer_engine, self._operation(slots, pages)
        engine.device_to_host_stream.wait_stream(controller.write_fence_stream)
        transfers = controller._l2_transfers(*controller._move_write_operation(operation))
        event, new = engine.submit_device_to_host(transfers).finish_event, self.table.adopt(slots)
        self._reading.add(pages, event)
        self._on_host.add(new, event)
        return new

    def to_device(self, pages: Pages) -> Pages | None:
        if (slots := self._pool.allocate(len(pages))) is None:
            return None
        controller, new = self._tree.cache_controller, self._pool.table.adopt(slots)
        engine = controller.l2_transfer_engine
        operation = self._operation(self.table.slots(pages), new)
        engine.host_to_device_stream.wait_stream(controller.load_fence_stream)
        event = engine.submit_host_to_device(
            controller._l2_load_transfers(*controller._move_op_indices(operation)),
            transfer_layer_id_max=controller.transfer_layer_id_max,
        ).finish_event
        run_after(controller, event)
        self._on_host.add(pages, event)
        return new

    def evict(self, amount: int, before: float = float("inf")) -> int:
        unit = self._pool.unit
        return unit * self.parking.copies.evict(-(-amount // unit), before=before)

    def tree_left_device(self, amount: int) -> None:
        if amount > 0:
            self._arrivals.append((self._pool.store.clock.tick(), amount))
            self._arrived += amount
            self.tree_age()  # Which bounds the list.

    def tree_age(self) -> int:
        """Return when the oldest that the tree has here arrived.

        The tree keeps the latest that fit its share.
        The device evicts in the order of use, so this is the order of use too.
        """
        ledger = self.table.ledger
        share = self._memory.size - self._memory.available_size()
        share -= (ledger.idle + ledger.pinned) * self._pool.unit
        if not self._tree.is_write_back:  # It also has a copy of what is on the device.
            share -= self._pool.tree_size()
        while len(self._arrivals) > 1 and self._arrived - self._arrivals[0][1] >= share:
            self._arrived -= self._arrivals.popleft()[1]
        return self._arrivals[0][0] if self._arrivals else 0

    def _leaving_device(self, pages: Pages) -> None:
        for event in self._reading.pending(pages):
            run_after(self._tree.cache_controller, event)

    def _leaving_host(self, pages: Pages) -> None:
        """Other copies follow in order. But a storage backend writes from a thread of its own."""
        if self._tree.enable_storage:
            for event in self._on_host.pending(pages):
                event.synchronize()

    def _operation(self, host: torch.Tensor, pages: Pages) -> Any:
        """Return the copy, with all that shares the pool's slot numbers, such as a draft's."""
        where = {"host_indices": host, "device_indices": self._pool.table.slots(pages)}
        entries, others = PoolTransfer(name=self._name, **where), []
        if self._name != PoolName.KV:
            nowhere = {name: slots[:0] for name, slots in where.items()}
            entries, others = PoolTransfer(name=PoolName.KV, **nowhere), [entries]
        sidecars = self._tree._build_sidecar_transfers(
            CacheTransferPhase.BACKUP_HOST, entries, {ComponentType(self._pool.kind): others}
        )
        others = [*others, *(dataclasses.replace(each, **where) for each in sidecars)]
        return CacheOperation(
            entries.host_indices, entries.device_indices, -1, pool_transfers=others or None
        )
