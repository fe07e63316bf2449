"""SGLang's radix cache, with session records beside the tree.

A request's row of slots, from admission to release:

    [0, prefix_len)                     the tree's, locked
    [prefix_len, borrowed_end)          a record's, pinned; SGLang takes them for the tree's
    [borrowed_end, kv_allocated_len)    its own

Its own slots before the first span are exact and may enter the tree. The others become a record.
"""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from scr.config import Settings
from scr.guessing import ReplyIndex
from scr.sessions import SessionKey, SessionStore
from scr.slots import NO_PAGES, Pages
from scr.spans import Tokens
from scr_kernels import Moves
from scr_sglang import compat
from scr_sglang.memory.metrics import Observer
from scr_sglang.memory.pages import PageTable
from scr_sglang.memory.states import States
from scr_sglang.memory.turn import Turn, tokens_of, turn_of


def create_cache(context: Any) -> Any:
    return create_unified_radix_cache(context, cache_class=ScrCache)


class ScrCache(UnifiedRadixCache):
    # Set by `lifecycle.start`, once the model has proved them.
    relocate: Callable[[Moves], None]
    max_moves: int
    replays: bool

    def __init__(self, params: Any) -> None:
        allocator, requests = params.token_to_kv_pool_allocator, params.req_to_token_pool
        size = allocator.page_size
        self.settings = Settings.from_env()
        self.pages = PageTable(
            allocator, size, lambda slots: allocator.free_segment(slots, start_pos=0)
        )
        self.states = States(self, requests) if getattr(requests, "mamba_pool", None) else None
        state_ledger = self.states.table.ledger if self.states else None
        self.store = SessionStore(self.settings, self.pages.ledger, size, state_ledger)
        self.replies = ReplyIndex()
        self.observer = Observer(self.store, size)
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

    # A record's part in the tree

    def find_entries(self, tokens: Tokens, owner: SessionKey) -> tuple[int, Any]:
        """How many of `tokens` have entries in the tree, and the node that holds the last."""
        ids = array("q", tokens.astype(np.int64).tobytes())
        key = RadixKey(ids, owner.extra_key, cache_salt=owner.cache_salt)
        if self.states:  # An ordinary match would stop at the last node that has a state.
            return self.tree_core.match_full_device_prefix(key)[:2]
        found = self.match_prefix(MatchPrefixParams(key))
        return found.device_prefix_len, found.last_device_node

    def lock_sources(self, turn: Turn, node: Any) -> None:
        turn.tree_lock = self.lock(node, skip_lock_components=(ComponentType.MAMBA,))
        turn.tree_slots = self.path_device_indices(node)

    def unlock_sources(self, turn: Turn) -> None:
        self.unlock(turn.tree_lock)
        turn.tree_lock = turn.tree_slots = None

    # Accounting and eviction

    def evictable_size(self) -> int:
        return int(super().evictable_size() + self.pages.ledger.idle * self.page_size)

    def full_evictable_size(self) -> int:
        return int(super().full_evictable_size() + self.pages.ledger.idle * self.page_size)

    def mamba_evictable_size(self, *args: Any, **kwargs: Any) -> int:
        return int(super().mamba_evictable_size(*args, **kwargs) + self.store.states.ledger.idle)

    def evict(self, params: Any) -> Any:
        return self._evict_around(super().evict, params)

    def evict_for_alloc(self, request: Any, **kwargs: Any) -> Any:
        evict_tree = super().evict_for_alloc
        return self._evict_around(lambda rest: evict_tree(rest, **kwargs), request)

    def _evict_around(self, evict_tree: Callable[[Any], Any], request: Any) -> Any:
        """Least recently used first: what is older than all of the tree, the tree, the rest."""
        pages, states, size = self.store.pages, self.store.states, self.page_size
        if not pages.ledger.idle and not states.ledger.idle:
            return evict_tree(request)
        tokens_short, states_short = compat.shortfall(
            request,
            self.token_to_kv_pool_allocator.available_size(),
            self.states.allocator.available_size() if self.states else 0,
        )
        tree = self.tree_core
        tokens = size * pages.evict(-(-tokens_short // size), min_age=tree.full_evictable_size())
        slots = states.evict(states_short, min_age=tree.mamba_evictable_size())
        result = evict_tree(compat.after_freeing(request, tokens, slots))
        result.num_tokens_evicted += tokens
        result.mamba_num_evicted += slots
        result.num_tokens_evicted += size * pages.evict(
            -((result.num_tokens_evicted - tokens_short) // size)
        )
        result.mamba_num_evicted += states.evict(states_short - result.mamba_num_evicted)
        self.observer.usage_changed()
        return result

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
        if self.states and (req.kv.mamba_last_track_seqlen or 0) % self.page_size:
            # A chunk that memory cut short can leave the next one off the page grid, and SGLang
            # would file its state under the key rounded down.
            req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None
        if turn is not None and turn.lease is not None:
            # The tree files a hybrid's latest state under any key that it is given.
            if self.states and (turn.state_loaded or req.finished()):
                return
            up_to = min(up_to, turn.lease.plan.start) // self.page_size * self.page_size
            if up_to <= before:
                return
            if self.states and req.extend_end == turn.lease.plan.start:
                compat.insist_on_checkpoint(req)
        # A hybrid's tree ends at its last state, so the record keeps the entries after that.
        ending = turn if turn and turn.session and turn.keeps and req.finished() else None
        if self.states and ending:
            self.states.snapshot_reply(req, ending)
        super().checkpoint(req, up_to=up_to, **kwargs)
        self.store.pages.tree_growth += req.kv.cache_protected_len - before
        self.store.states.tree_growth += req.kv.cache_protected_len > before
        if self.states and ending:
            self._keep_row(req, ending)

    def claim_kv_row(self, req: Any) -> bool:
        """Keep the approximate part of a row that is being released."""
        turn = turn_of(req)
        if turn is None or turn.lease is None:
            return bool(super().claim_kv_row(req))
        self.unlock_sources(turn)
        # Without a snapshot, a hybrid's entries are of no use.
        if self.states and not (turn.prefilled and turn.keeps):
            self.store.release(turn.lease)
            return False
        if self.states:
            self.states.snapshot_reply(req, turn)
        elif req.finished():
            req.refresh_fill_ids()
            self.checkpoint(req, up_to=req.owned_kv_len())
        self._keep_row(req, turn)
        return False

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        turn = turn_of(req)
        if turn is None or turn.session is None:
            return super().on_release(req, checkpointed=checkpointed)
        # A checkpoint frees a hybrid's states, and a row with spans has skipped it.
        super().on_release(req, checkpointed=checkpointed and not (self.states and turn.lease))
        if not self.states and turn.lease is None and req.kv.cache_protected_len:
            self._keep(req, turn, req.kv.cache_protected_len, NO_PAGES)
        while turn.snapshots:
            self.store.states.drop(turn.snapshots.popitem()[1])
        turn.lease = turn.match = None
        turn.prefilled = turn.state_loaded = False

    def _keep_row(self, req: Any, turn: Turn) -> None:
        """Make a record that owns all of the row that the tree does not."""
        owned, kv = req.owned_kv_len(), req.kv
        length = min(owned, len(req.origin_input_ids) + len(req.output_ids))
        row = self.req_to_token_pool.req_to_token[kv.req_pool_idx]
        own = self.pages.adopt(row[kv.cache_protected_len : length])
        # SGLang frees from here on.
        kv.cache_protected_len = min(kv.cache_protected_len + len(own) * self.page_size, owned)
        self._keep(req, turn, length, own)

    def _keep(self, req: Any, turn: Turn, length: int, own: Pages) -> None:
        session, tokens, prompt_len = turn.session, tokens_of(req), len(req.origin_input_ids)
        assert session is not None
        # A prefill that was cut off knows less than the record that it came from.
        continued = turn.match is not None and turn.match.continues and turn.prefilled
        turn.kept = self.store.keep(
            session,
            tokens[:length],
            prompt_len,
            lease=turn.lease,
            own=own,
            replaces=turn.match.record if turn.match and continued else None,
            snapshots=turn.snapshots,
        )
        turn.snapshots = {}
        if turn.scope is not None and req.finished():
            provable = self.replies.add(session, turn.scope, tokens, prompt_len)
            if not provable and turn.match is None and not session.closed:
                self.store.close(session)  # No later request could find it.
        self.observer.usage_changed()
