"""The cache backend: SGLang's radix cache, with session records beside the tree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.registry import create_unified_radix_cache

from scr.config import Settings
from scr.edits.template import Template
from scr.guessing import ReplyIndex
from scr.report import Reason
from scr.sessions import Session
from scr.slots import NO_PAGES
from scr.spans import Tokens
from scr.store import SessionStore
from scr_sglang.memory.component import Component, Remains
from scr_sglang.memory.entries import Entries
from scr_sglang.memory.eviction import SharedEviction
from scr_sglang.memory.host import HostTier
from scr_sglang.memory.metrics import Observer
from scr_sglang.memory.pages import PageTable, entry_tables
from scr_sglang.memory.states import States
from scr_sglang.memory.tree import lookahead, use_entries
from scr_sglang.memory.turn import Admitted, Turn, tokens_of, turn_of
from scr_sglang.memory.windows import Windows
from scr_sglang.profile import LoadedProfile, loaded
from scr_sglang.seams import Req, Row


def create_cache(context: Any) -> Any:
    cache = create_unified_radix_cache(context, cache_class=ScrCache)
    cache.adopt_profile(loaded(context.tp_worker.model_runner))
    return cache


def cache_of(holder: object) -> "ScrCache":
    """The one way to the cache from a scheduler, a batch or an adder, so that mypy knows it."""
    cache: ScrCache = holder.tree_cache  # type: ignore[attr-defined]
    return cache


class ScrCache(SharedEviction):
    """SGLang releases a row in four calls: `claim_kv_row`, perhaps `checkpoint`, `free_kv_row`
    and `on_release`. The record is made in the third, of what the tree has left."""

    profile: LoadedProfile
    template = Template()  # Until the scheduler has learnt its own.
    replays = False  # Whether the self-check has proved the prefill graph with gaps,
    reuses_images = False  # and gaps among images.

    def __init__(self, params: Any) -> None:
        allocator, requests = params.token_to_kv_pool_allocator, params.req_to_token_pool
        pages, sliding = entry_tables(allocator)
        slots = None
        if getattr(requests, "mamba_pool", None):
            slots = PageTable(requests.mamba_allocator, 1, requests.mamba_allocator.free)
        self.settings = Settings.from_env()
        others = (table.ledger if table else None for table in (slots, sliding))
        self.store = SessionStore(self.settings, pages.ledger, allocator.page_size, *others)
        self.entries = Entries(self, self.store, pages)
        self.states = States(self, self.store, slots, requests) if slots else None
        self.windows = Windows(self, self.store, sliding) if sliding else None
        # Entries come last: the others tell which of them are needed.
        self.pools: list[Component] = [*filter(None, [self.states, self.windows]), self.entries]
        self.replies = ReplyIndex()
        self.observer = Observer(self.store, self.entries, self.states, self.windows)
        self._short = {}
        self._releasing: tuple[Req, Turn, Admitted, Session] | None = None
        self._entered_tree = False
        super().__init__(params)

    def adopt_profile(self, model: LoadedProfile) -> None:
        """SGLang's constructor passes nothing of the model."""
        self.profile, self.observer.flops = model, model.flops
        if self.states:
            self.states.stock.grid = model.checkpoint_grid

    def reset(self) -> None:
        self.end_sessions()
        for pool in self.pools:
            pool.uses.clear()
        super().reset()

    def end_sessions(self) -> None:
        """Drop all sessions. Their running requests finish, and keep nothing."""
        self.store.sessions.end_all()
        self.observer.usage_changed()

    def init_hicache(self, server_args: Any, params: Any) -> None:
        super().init_hicache(server_args, params)
        self.load_back_threshold = 1  # A few tokens may be all that a long span lacks.
        for pool in self.pools:
            pool.host = HostTier(pool)

    def _evict_around(self, evict_tree: Callable[[Any], Any], request: Any) -> Any:
        result = super()._evict_around(evict_tree, request)
        self.observer.usage_changed()
        return result

    def let_go(self, admitted: Admitted) -> None:
        """Give up all that the request holds in every pool."""
        for pool in self.pools:
            pool.unpin(admitted)
            pool.released(admitted)

    def prefix_device_indices(self, req: Req) -> torch.Tensor:
        if (inherited := getattr(req, "scr_inherited", None)) is not None:
            return torch.cat([self.path_device_indices(req.last_node), inherited])
        lease = turn.lease if (turn := turn_of(req)) else None
        if lease is None or not len(lease.borrowed):
            return super().prefix_device_indices(req)
        tree = self.path_device_indices(req.last_node)[: lease.prefix_len]
        return torch.cat([tree, self.entries.table.slots(lease.borrowed)])

    def checkpoint(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        """Enter the row into the tree, as far as it is exact."""
        turn = turn_of(req)
        admitted = turn.admitted if turn else None
        if all(pool.may_checkpoint(req, admitted) for pool in self.pools):
            spliced = admitted and admitted.lease
            for end in self._exact_ends(req, admitted, up_to) if admitted and spliced else [up_to]:
                super().checkpoint(req, up_to=end, **kwargs)
                self._entered_tree = True
        if self.windows and admitted and admitted.lease:
            self.windows.slide(req, up_to - 1 - lookahead(self))
        if turn and admitted and admitted.prefilled and self._releasing is None:
            self._share_prompt(req, turn, admitted, up_to)

    def claim_kv_row(self, req: Req) -> bool:
        turn = turn_of(req)
        if turn is None or turn.session is None or turn.admitted is None:
            return super().claim_kv_row(req)
        self._releasing, self._entered_tree = (req, turn, turn.admitted, turn.session), False
        for pool in self.pools:
            pool.unpin(turn.admitted)
            pool.ending(req, turn, turn.admitted)
        return False

    def free_kv_row(self, kv: Row, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
        releasing, self._releasing = self._releasing, None
        if releasing is not None:
            self._keep_row(*releasing)
            end = releasing[0].owned_kv_len()
            kv.cache_protected_len = min(kv.cache_protected_len, end)
            ranges = [(kv.cache_protected_len, end)]
        super().free_kv_row(kv, ranges, **kwargs)

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        turn = turn_of(req)
        if turn is None or turn.session is None or turn.admitted is None:
            return super().on_release(req, checkpointed=checkpointed)
        # A checkpoint frees a hybrid's states, and a row with spans may have skipped it.
        super().on_release(req, checkpointed=checkpointed and self._entered_tree)
        self.let_go(turn.admitted)
        turn.release()
        self.store.trim()
        self.observer.usage_changed()

    def _exact_ends(self, req: Req, admitted: Admitted, up_to: int) -> list[int]:
        """Where a row with spans enters the tree: also at a branch, for its window."""
        ahead, size = lookahead(self), self.page_size
        exact = self.windows.exact_end(req, admitted) if self.windows else admitted.plan.start
        ends = {min(up_to - ahead, exact) // size * size}
        if (req.swa_branching_seqlen or 0) <= max(ends):
            ends.add(req.swa_branching_seqlen or 0)
            req.swa_branching_seqlen = None
        return [end + ahead for end in sorted(ends) if end > req.kv.cache_protected_len]

    def _share_prompt(self, req: Req, turn: Turn, admitted: Admitted, end: int) -> None:
        """While it decodes, the session's other requests can use its prompt, as under stock."""
        end = end // self.page_size * self.page_size
        if self.states or not admitted.lease or end <= req.kv.cache_protected_len:
            return
        remains = Remains(end, private=True)
        for pool in self.pools:
            pool.keep(req, turn, admitted, remains)
        admitted.lease.extend(remains.pages)
        remains.pages = NO_PAGES
        self._keep(req, turn, admitted, tokens_of(req), remains)

    def _keep_row(self, req: Req, turn: Turn, admitted: Admitted, session: Session) -> None:
        # A hybrid's entries are of no use without the state at the prompt's end.
        if not turn.keeps or (self.states and not admitted.prefilled):
            return
        tokens = tokens_of(req)
        remains = Remains(min(req.owned_kv_len(), len(tokens)), private=bool(admitted.lease))
        for pool in self.pools:
            pool.keep(req, turn, admitted, remains)
        if remains.length:
            self._keep(req, turn, admitted, tokens, remains)
        self.entries.table.ledger.unpin(remains.pages)
        if turn.scope is not None and req.finished():
            provable = self.replies.add(session, turn.scope, tokens, len(req.origin_input_ids))
            first = turn.report and turn.report.reason in (Reason.FIRST_TURN, Reason.EXACT)
            if first and not (provable or turn.has_tools or session.closed):
                self.store.sessions.close(session)  # No later request could find it.

    def _keep(
        self, req: Req, turn: Turn, admitted: Admitted, tokens: Tokens, remains: Remains
    ) -> None:
        assert turn.session is not None
        borrowed = admitted.lease.borrowed if admitted.lease else NO_PAGES
        turn.kept = self.store.keep(
            turn.session,
            tokens[: remains.length],
            len(req.origin_input_ids),
            np.concatenate([borrowed, remains.pages]),
            lease=admitted.lease,
            # A prefill that was cut off knows less than the record that it came from.
            match=admitted.match if admitted.prefilled else None,
            snapshots=remains.snapshots,
            windows=remains.windows,
            images=turn.images or (),
            spare=remains.spare,
            following=int(tokens[remains.length]) if remains.length < len(tokens) else None,
        )
        if turn.kept is not None and admitted.lease and turn.kept.base:
            # As a node's parent does, its part in the tree outlasts it.
            use_entries(self, turn.kept, turn.session.key)
