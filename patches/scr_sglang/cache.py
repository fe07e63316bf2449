"""SGLang's radix cache, with session records beside the tree.

A request's row of slots, from admission to release:

    [0, prefix_len)                     the tree's, locked
    [prefix_len, borrowed_end)          a record's, pinned; SGLang takes them for the tree's
    [borrowed_end, kv_allocated_len)    its own

Its own slots before the first span are exact and may enter the tree. The others become a record.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from scr.config import Settings
from scr.sessions import SessionStore
from scr.slots import NO_PAGES, Pages
from scr.spans import Tokens
from scr_kernels import Moves
from scr_sglang import compat
from scr_sglang.metrics import Observer
from scr_sglang.pages import PageTable
from scr_sglang.turn import Turn, tokens_of, turn_of


def create_cache(context: Any) -> Any:
    return create_unified_radix_cache(context, cache_class=ScrCache)


class ScrCache(UnifiedRadixCache):
    # Set by `lifecycle.start`, once the model has proved them.
    relocate: Callable[[Moves], None]
    max_moves: int

    def __init__(self, params: Any) -> None:
        allocator = params.token_to_kv_pool_allocator
        self.settings = Settings.from_env()
        self.pages = PageTable(allocator)
        self.store = SessionStore(self.settings, self.pages.ledger, allocator.page_size)
        self.observer = Observer(self.store, allocator.page_size)
        super().__init__(params)

    def reset(self) -> None:
        self.end_sessions()
        super().reset()

    def end_sessions(self, session_id: str | None = None) -> None:
        """Drop one session, or all. Their running requests finish, and keep nothing."""
        if session_id is None:
            self.store.end_all()
        else:
            self.store.end(session_id)
        self.observer.usage_changed()

    # Accounting and eviction

    def evictable_size(self) -> int:
        return int(super().evictable_size() + self.pages.ledger.idle * self.page_size)

    def full_evictable_size(self) -> int:
        return int(super().full_evictable_size() + self.pages.ledger.idle * self.page_size)

    def evict(self, params: Any) -> Any:
        return self._evict_around(super().evict, params)

    def evict_for_alloc(self, request: Any, **kwargs: Any) -> Any:
        evict_tree = super().evict_for_alloc
        return self._evict_around(lambda rest: evict_tree(rest, **kwargs), request)

    def _evict_around(self, evict_tree: Callable[[Any], Any], request: Any) -> Any:
        """Least recently used first: records older than all of the tree, the tree, the rest."""
        if not self.pages.ledger.idle:
            return evict_tree(request)
        short = compat.tokens_short(request, self.token_to_kv_pool_allocator.available_size())
        freed = self._evict_records(short, min_age=self.tree_core.full_evictable_size())
        result = evict_tree(compat.after_freeing(request, freed))
        freed += self._evict_records(short - freed - result.num_tokens_evicted, min_age=0)
        result.num_tokens_evicted += freed
        self.observer.usage_changed()
        return result

    def _evict_records(self, tokens: int, min_age: int) -> int:
        size: int = self.page_size
        return self.store.evict(-(-tokens // size), min_age=min_age) * size

    # A request's row

    def prefix_device_indices(self, req: Any) -> torch.Tensor:
        turn = turn_of(req)
        if turn is None or turn.lease is None or not len(turn.lease.borrowed):
            return super().prefix_device_indices(req)
        tree = self.path_device_indices(req.last_node)[: turn.prefix_len]
        return torch.cat([tree, self.pages.slots(turn.lease.borrowed)])

    def checkpoint(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        """Enter the row into the tree, as far as it is exact."""
        turn = turn_of(req)
        before = req.kv.cache_protected_len
        if turn is not None and turn.lease is not None:
            up_to = min(up_to, turn.lease.spans[0].target) // self.page_size * self.page_size
            if up_to <= before:
                return
        super().checkpoint(req, up_to=up_to, **kwargs)
        self.store.note_tree_growth(req.kv.cache_protected_len - before)

    def claim_kv_row(self, req: Any) -> bool:
        """Keep the approximate part of a row that is being released."""
        turn = turn_of(req)
        if turn is None or turn.lease is None:
            return bool(super().claim_kv_row(req))
        owned = req.owned_kv_len()
        tokens = tokens_of(req)[:owned]
        if req.finished():
            req.refresh_fill_ids()
            self.checkpoint(req, up_to=len(tokens))
        row = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        own = self.pages.adopt(row[req.kv.cache_protected_len : len(tokens)])
        # SGLang frees from here on.
        req.kv.cache_protected_len = min(
            req.kv.cache_protected_len + len(own) * self.page_size, owned
        )
        self.unlock_sources(turn)
        self._keep(req, turn, tokens, own)
        return False

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        turn = turn_of(req)
        if turn is None or turn.session is None:
            return
        if turn.lease is None and req.kv.cache_protected_len:
            self._keep(req, turn, tokens_of(req)[: req.kv.cache_protected_len], NO_PAGES)
        turn.lease = turn.match = None
        turn.prefilled = False

    def unlock_sources(self, turn: Turn) -> None:
        self.unlock(turn.tree_lock)
        turn.tree_lock = turn.tree_slots = None

    def _keep(self, req: Any, turn: Turn, tokens: Tokens, own: Pages) -> None:
        assert turn.session is not None
        # A prefill that was cut off knows less than the record that it came from.
        continued = turn.match is not None and turn.match.continues and turn.prefilled
        turn.kept = self.store.keep(
            turn.session,
            tokens,
            len(req.origin_input_ids),
            lease=turn.lease,
            own=own,
            replaces=turn.match.record if turn.match and continued else None,
        )
        self.observer.usage_changed()
