"""The radix tree as sessions see it: what it holds of a record, and how old its nodes are."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey

from scr.residents import Clock
from scr.sessions import SessionKey
from scr.spans import Tokens
from scr_sglang.seams import Node

if TYPE_CHECKING:
    from scr_sglang.seams import RadixCache

_MAX_NODES = 1 << 17


def find_entries(tree: RadixCache, tokens: Tokens, owner: SessionKey) -> tuple[int, Node]:
    """How many of `tokens` have entries, and the node with the last. It counts as no use."""
    length, node, _ = tree.tree_core.match_full_device_prefix(_key(tokens, owner))
    return length, node


def use_entries(tree: RadixCache, tokens: Tokens, owner: SessionKey) -> None:
    tree.match_prefix(MatchPrefixParams(_key(tokens, owner)))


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


def _key(tokens: Tokens, owner: SessionKey) -> Any:
    ids = array("q", tokens.astype(np.int64).tobytes())
    return RadixKey(ids, owner.extra_key, cache_salt=owner.cache_salt)
