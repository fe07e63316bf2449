"""Ask the radix tree what it holds of a record, and track how old its nodes are."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.pages.eviction import Clock
from scr.records.record import Record
from scr.sessions.registry import SessionKey
from scr_sglang.sglang_types import Node

if TYPE_CHECKING:
    from scr_sglang.sglang_types import RadixCache

_MAX_NODES = 1 << 17


def find_entries(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> tuple[int, Node]:
    """Return how many of the record's tokens before `end` are on the device, and the last node.

    This counts as no use.
    """
    length, node, _ = tree.tree_core.match_full_device_prefix(_key(tree, record, end, owner))
    return length, node


def use_entries(tree: RadixCache, record: Record, owner: SessionKey) -> tuple[int, Node]:
    """Use the record's part in either tier of the tree, and return its length and last node."""
    found = tree.match_prefix(MatchPrefixParams(_key(tree, record, record.base, owner)))
    return found.device_prefix_len + found.host_hit_length, found.best_match_node


def find_anywhere(tree: RadixCache, record: Record, owner: SessionKey) -> tuple[int, Node]:
    """Return how much of the record's part the tree has in either tier, and the last node."""
    found = find_entries(tree, record, record.base, owner)
    if found[0] < record.base and tree.cache_controller is not None:
        return max(found, use_entries(tree, record, owner), key=itemgetter(0))
    return found


def last_state(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> int | None:
    """Return where a hybrid's prefill up to `end` would start, unless that is on the host."""
    found = tree.match_prefix(MatchPrefixParams(_key(tree, record, end, owner)))
    if found.host_hit_length or found.mamba_host_hit_length:
        return None
    return int(found.device_prefix_len)


def window_nodes(
    tree: RadixCache, record: Record, owner: SessionKey
) -> list[tuple[int, int, Node, torch.Tensor]]:
    """Return the start, end, node and slots of the record's window entries in the tree."""
    length, last = find_entries(tree, record, record.base, owner)
    if not length:
        return []
    core, found = tree.tree_core, []
    for node in core.collect_path_info([last])[0]:
        if (slots := core.get_component_device_value(node.node_id, ComponentType.SWA)) is not None:
            start, end = node.path_start, min(node.path_end, length)
            found.append((start, end, node.node_id, slots[: end - start]))
    return found


def load(tree: RadixCache, node: Node) -> bool:
    """Bring the path to `node` back from the host, and wait.

    A load in flight would lock it, with slots that the batch's other requests are counting on.
    """
    controller = tree.cache_controller
    if controller is None or not tree.load_back(node):
        return False
    # SGLang has events for three loads, and takes for granted that the oldest has ended.
    controller.l2_transfer_engine.host_to_device_stream.synchronize()
    tree.ready_to_load_host_cache()
    tree.loading_check(finish_count=len(controller.ack_load_queue))
    return True


def lookahead(tree: RadixCache) -> int:
    """A draft's entry depends on the next token, so under EAGLE a key has one token more."""
    return int(tree.tree_core.is_eagle)


class NodeUses:
    """This notes when nodes last ended a match or an insertion, by the records' clock.

    The tree does not tell its own times. A node that is not listed is older than every record:
    whatever used it on the way to a descendant was evicted with that descendant.
    """

    def __init__(self, clock: Clock, least: int) -> None:
        """A node has what its insertion added to the pool, and at least `least`."""
        self._clock, self._least, self._total = clock, least, 0
        self._uses: OrderedDict[Node, tuple[int, int]] = OrderedDict()  # When, and how much.

    def used(self, node: Node, added: int = 0) -> None:
        amount = max(self.evicted(node), added, self._least)
        self._uses[node], self._total = (self._clock.tick(), amount), self._total + amount
        if len(self._uses) > _MAX_NODES:  # The tree also deletes nodes without naming them.
            self.evicted(next(iter(self._uses)))

    def of(self, node: Node) -> int:
        return self._uses.get(node, (0, 0))[0]

    def evicted(self, node: Node) -> int:
        _, amount = self._uses.pop(node, (0, 0))
        self._total -= amount
        return amount

    def oldest(self, total: int) -> int:
        """Return the oldest use among the latest nodes that add up to the tree's `total`."""
        while self._uses:
            node, (when, amount) = next(iter(self._uses.items()))
            if amount and self._total - amount < total:
                return when
            self.evicted(node)
        return 0

    def clear(self) -> None:
        self._uses.clear()
        self._total = 0


def _key(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> Any:
    ids = array("q", record.start(end + lookahead(tree)).tobytes())
    return RadixKey(ids, owner.extra_key, cache_salt=owner.cache_salt)
