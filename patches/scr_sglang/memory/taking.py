"""Take a record's part out of the radix tree, and give the record its slots.

SGLang's own eviction removes the nodes, so its locks, host tier and events see nothing unusual.
Only the slots go elsewhere. A copy in host memory stays in the tree, and is still exact.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from scr.records.record import Record
from scr.sessions.registry import SessionKey
from scr_sglang.memory.eviction import SharedEviction
from scr_sglang.memory.tree import find_entries
from scr_sglang.sglang_types import Node


class TreeTaking(SharedEviction):
    _choose: Callable[[Node], bool | None] | None = None  # Says if a leaf goes. `None` stops.
    _keeps_slots = False

    def take(self, record: Record, owner: SessionKey, start: int, *, branches: bool) -> None:
        """Take the record's nodes that end after `start`, from the last, as far as none is locked.

        Other text that continues a node keeps it in the tree, unless those `branches` may go.
        """
        length, last = find_entries(self, record, record.base, owner)
        if length <= start or length < record.base < record.held:
            return
        (path,) = self.tree_core.collect_path_info([last])
        nodes = [node for node in path if node.path_end > start]
        ids = [node.node_id for node in nodes]
        if branches and sum(node.num_children for node in nodes) >= len(nodes):
            self._evict_only(lambda leaf: leaf not in ids and ids[0] in self._ancestors(leaf))
        slots = [[pool.in_node(node) for node in ids] for pool in self.pools]

        def next_in_line(leaf: Node) -> bool | None:
            return (leaf == ids[-1] and ids.pop() == leaf) if ids else None

        self._keeps_slots = True
        try:
            self._evict_only(next_in_line)
        finally:
            self._keeps_slots = False
        left, _ = find_entries(self, record, record.base, owner)
        for pool, own in zip(self.pools, slots, strict=True):
            gone = [
                (node.path_start, node.path_end, each)
                for node, each in zip(nodes, own, strict=True)
                if node.path_start >= left and each is not None
            ]
            if gone:
                pool.take(record, gone, length)
        self.usage_changed()

    def _ancestors(self, leaf: Node) -> list[Node]:
        return [node.node_id for node in self.tree_core.collect_path_info([leaf])[0]]

    def _evict_only(self, choose: Callable[[Node], bool | None]) -> None:
        self._choose, sizes = choose, [pool.tree_size() for pool in self.pools]
        try:
            super(SharedEviction, self).evict(EvictParams(self.tree_core.full_evictable_size()))
        finally:
            self._choose = None
        for pool, size in zip(self.pools, sizes, strict=True):
            if pool.host:
                pool.host.tree_left_device(size - pool.tree_size())

    def _evict_device_next_node(
        self, kind: Any, tracker: dict[Any, int]
    ) -> tuple[Node | None, bool]:
        if self._choose is None:
            return super()._evict_device_next_node(kind, tracker)
        leaf, progressed = super(SharedEviction, self)._evict_device_next_node(kind, tracker)
        if leaf is None:
            return None, progressed
        if not (goes := self._choose(leaf)):
            return None, goes is not None
        for pool in self.pools:
            pool.uses.evicted(leaf)
        return leaf, True

    def _drain_device_frees(self, device_frees: dict[Any, Any]) -> None:
        if self._keeps_slots:
            device_frees.clear()
        super()._drain_device_frees(device_frees)
