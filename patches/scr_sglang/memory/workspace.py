"""Keep an exact prefill's entries between its chunks, outside the radix tree and all sessions."""

from scr.pages.loan import Loan
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.states import States
from scr_sglang.memory.windows import Windows
from scr_sglang.sglang_types import Req


class Workspace:
    """The loan has the pages of all that is computed, the last window, and a hybrid's state."""

    def __init__(self, cache: ScrCache, loan: Loan) -> None:
        self._cache, self._loan, self._entries = cache, loan, cache.entries
        self._states, self._windows = cache.pool(States), cache.pool(Windows)

    def make_room(self, tokens: int) -> bool:
        """Evict only what is older than the loan. Return whether a chunk of this size fits."""
        wanted = {
            # With pages, SGLang evicts unless one more is free.
            pool: self._states.per_request + 1 if pool is self._states else tokens + 2 * pool.unit
            for pool in self._cache.pools
        }
        for pool, amount in wanted.items():
            self._cache.evict_older(pool, amount, self._loan.rank)
        return all(pool.available() >= amount for pool, amount in wanted.items())

    def resume(self, req: Req, start: int) -> None:
        """Let a request that has matched nothing go on after the first `start` tokens."""
        if not start:
            return
        req.scr_inherited = self._entries.table.slots(self._loan.pages[self._entries.order])
        req.prefix_len = req.kv.cache_protected_len = start
        if states := self._states:
            req.kv.mamba_cow_src_index = states.table.slots(self._loan.pages[states.order])

    def keep(self, req: Req, end: int) -> None:
        """Take over the request's chunk, which ends on a page boundary."""
        loan, start = self._loan, req.kv.cache_protected_len
        row = self._cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        loan.add(self._entries.order, self._entries.adopt(req, end))
        if windows := self._windows:
            loan.add(windows.order, windows.table.adopt(windows.translate(row[start:end])))
            loan.keep_last(windows.order, -(-windows.size // windows.unit))
            outside = end - len(loan.pages[windows.order]) * windows.unit
            self._cache.token_to_kv_pool_allocator.clear_full_to_swa_mapping(row[:outside])
        if states := self._states:
            states.copy(req.kv.mamba_pool_idx.view(1), slot := states.allocator.alloc(1))
            loan.add(states.order, states.table.adopt(slot))
            loan.keep_last(states.order, 1)
