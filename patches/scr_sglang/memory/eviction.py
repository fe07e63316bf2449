"""Evict the radix tree's nodes and the sessions' records in one order of use."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr_sglang.memory.component import Component
from scr_sglang.releases import release
from scr_sglang.releases.base import Amounts
from scr_sglang.sglang_types import Node, PoolKind

if TYPE_CHECKING:
    from scr_sglang.sglang_types import RadixCache
else:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as RadixCache


class SharedEviction(RadixCache):
    """SGLang counts a session's idle pages as evictable, so no request ever waits for them."""

    pools: Sequence[Component[Any]]
    _short: Amounts = MappingProxyType({})  # During an eviction: what each pool lacks.
    _before = math.inf  # Nothing that has been used since then may go.

    def usage_changed(self) -> None:
        """Take note that sessions may hold more or less than before."""

    def match_prefix(self, params: Any) -> Any:
        return self._used(super().match_prefix(params), [0] * len(self.pools))

    def insert(self, params: Any) -> Any:
        sizes, result = [pool.tree_size() for pool in self.pools], super().insert(params)
        added = [pool.tree_size() - size for pool, size in zip(self.pools, sizes, strict=True)]
        return self._used(result, added)

    def evictable_size(self) -> int:
        return super().evictable_size() + self._idle(PoolKind.ENTRIES)

    def full_evictable_size(self) -> int:
        return super().full_evictable_size() + self._idle(PoolKind.ENTRIES)

    def mamba_evictable_size(self, *args: Any, **kwargs: Any) -> int:
        return super().mamba_evictable_size(*args, **kwargs) + self._idle(PoolKind.STATES)

    def swa_evictable_size(self) -> int:
        return super().swa_evictable_size() + self._idle(PoolKind.WINDOWS)

    def window_evictable_size(self, sub_pool: str) -> int:
        return super().window_evictable_size(sub_pool) + self._idle(PoolKind.WINDOWS)

    def evict(self, params: Any) -> Any:
        return self._evict_around(super().evict, params)

    def evict_for_alloc(self, request: Any, **kwargs: Any) -> Any:
        return self._evict_around(partial(super().evict_for_alloc, **kwargs), request)

    def evict_older(self, pool: Component[Any], wanted: int, before: int) -> None:
        """Try to have `wanted` of a pool free, out of the spare and what was last used `before`."""
        if (free := pool.available()) < wanted:
            self._before = before
            try:
                self.evict_for_alloc(release.room_for(pool.kind, wanted, free))
            finally:
                self._before = math.inf

    def evict_host(self, num_tokens: int, component_type: Any = ComponentType.FULL) -> int:
        """Parked sessions and the tree's nodes share the host in one order too."""
        (host,) = (pool.host for pool in self.pools if pool.kind == int(component_type))
        assert host is not None
        freed = host.evict(num_tokens, before=host.tree_age())
        if freed < num_tokens:
            freed += super().evict_host(num_tokens - freed, component_type)
        return freed + host.evict(num_tokens - freed)

    def _evict_around(self, evict_tree: Callable[[Any], Any], request: Any) -> Any:
        """Evict the spare, then the tree with the records that are older, then other records."""
        if self._short:  # One of SGLang's two methods has called the other.
            return evict_tree(request)
        pools = self.pools
        short = release.shortfall(request, {pool.kind: pool.available() for pool in pools})
        spare = {pool.kind: pool.evict(short[pool.kind], before=0) for pool in pools}
        self._short = {kind: short[kind] - spare[kind] for kind in spare}
        sizes = [pool.tree_size() for pool in pools]
        try:
            result = evict_tree(release.after_freeing(request, spare))
        finally:
            self._short = {}
        for pool, size in zip(pools, sizes, strict=True):
            if pool.host:
                pool.host.tree_left_device(size - pool.tree_size())
            freed = release.add_evicted(result, pool.kind, spare[pool.kind])
            release.add_evicted(
                result, pool.kind, pool.evict(short[pool.kind] - freed, self._before)
            )
        self.usage_changed()
        return result

    def _evict_device_next_node(
        self, kind: Any, tracker: dict[Any, int]
    ) -> tuple[Node | None, bool]:
        """Take a step of the tree's walk, which evicts a state at once but only names a leaf."""
        (pool,) = (pool for pool in self.pools if pool.kind == int(kind))

        def stays(leaf: Node | None) -> bool:
            """Evict the records that are older. Return whether the tree's node is to stay."""
            short, age = self._short.get(pool.kind, 0) - tracker[kind], pool.tree_age(leaf)
            freed = pool.evict(short, before=min(age, self._before))
            tracker[kind] += freed
            return 0 < short <= freed or age >= self._before

        if stays(None):
            return None, False
        leaf, progressed = super()._evict_device_next_node(kind, tracker)
        if leaf is not None:
            if pool.kind == PoolKind.ENTRIES and stays(leaf):
                return None, False
            for each in self.pools:
                each.uses.evicted(leaf)
        return leaf, progressed

    def _used(self, result: Any, added: Sequence[int]) -> Any:
        node = result.last_device_node
        if node is not None and node != self.root_node_handle():
            for pool, amount in zip(self.pools, added, strict=True):
                pool.uses.used(node, amount)
        return result

    def _idle(self, kind: PoolKind) -> int:
        return sum(pool.evictable for pool in self.pools if pool.kind == kind)
