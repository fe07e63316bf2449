"""The radix tree as sessions see it: what it holds of a record, and how old its nodes are."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from scr.records import Record
from scr.residents import Clock
from scr.sessions import SessionKey
from scr_sglang.seams import Node

if TYPE_CHECKING:
    from scr_sglang.seams import RadixCache

_MAX_NODES = 1 << 17


def find_entries(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> tuple[int, Node]:
    """How many of the record's tokens before `end` have entries on the device, and the node with
    the last. It counts as no use."""
    length, node, _ = tree.tree_core.match_full_device_prefix(_key(tree, record, end, owner))
    return length, node


def use_entries(tree: RadixCache, record: Record, owner: SessionKey) -> tuple[int, Node]:
    """The same for all of its part in the tree, in either tier. A hybrid's ends at a state."""
    found = tree.match_prefix(MatchPrefixParams(_key(tree, record, record.base, owner)))
    return found.device_prefix_len + found.host_hit_length, found.best_match_node


def find_anywhere(tree: RadixCache, record: Record, owner: SessionKey) -> tuple[int, Node]:
    """How much of the record's part the tree has in either tier, and the last node."""
    found = find_entries(tree, record, record.base, owner)
    if found[0] < record.base and tree.cache_controller is not None:
        return max(found, use_entries(tree, record, owner), key=itemgetter(0))
    return found


def last_state(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> int | None:
    """Where a hybrid's prefill of the record's first tokens would start. `None` if on the host."""
    found = tree.match_prefix(MatchPrefixParams(_key(tree, record, end, owner)))
    if found.host_hit_length or found.mamba_host_hit_length:
        return None
    return int(found.device_prefix_len)


def load(tree: RadixCache, node: Node) -> bool:
    """Bring the path to `node` back from the host, and wait. It is left unlocked."""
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
    """When nodes were last the end of a match or an insertion, by the records' clock.

    The tree does not tell its own times. A node that is not listed is older than every record:
    whatever used it on the way to a descendant was evicted with that descendant.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._used_at: OrderedDict[Node, int] = OrderedDict()  # Least recent first.

    def used(self, node: Node) -> None:
        self._used_at[node] = self._clock.tick()
        self._used_at.move_to_end(node)
        self.oldest(_MAX_NODES)  # The tree also deletes nodes without naming them.

    def of(self, node: Node) -> int:
        return self._used_at.get(node, 0)

    def evicted(self, node: Node) -> None:
        self._used_at.pop(node, None)

    def oldest(self, count: int) -> int:
        """Among the `count` most recent, which are all that the tree still has."""
        while len(self._used_at) > count:
            self._used_at.popitem(last=False)
        return next(iter(self._used_at.values()), 0)

    def clear(self) -> None:
        self._used_at.clear()


def _key(tree: RadixCache, record: Record, end: int, owner: SessionKey) -> Any:
    ids = array("q", record.start(end + lookahead(tree)).astype(np.int64).tobytes())
    return RadixKey(ids, owner.extra_key, cache_salt=owner.cache_salt)
