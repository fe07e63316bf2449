"""This component keeps snapshots of a hybrid's recurrent state, in SGLang's own pool of states.

Every copy runs on the forward stream or with no forward pass in flight, so a slot may be given
away as soon as the batch that reads it has been prepared.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import mamba_track_grid

from scr.planning.plan import Bounds
from scr.profile import CHECKPOINT_GRID
from scr.records.match import Match
from scr.records.record import Record, Snapshot
from scr.report import State
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.stock import StateRule
from scr.sessions.store import Remains, SessionStore
from scr_sglang.memory.component import Chunk, Component, Taken
from scr_sglang.memory.pages import PageTable
from scr_sglang.memory.stock_states import StockStates
from scr_sglang.memory.transfers import Transfers, using
from scr_sglang.memory.tree import find_anywhere, load
from scr_sglang.profile import loaded
from scr_sglang.releases import release
from scr_sglang.request.reservation import Hold, Reservation
from scr_sglang.sglang_types import Node, PoolKind, Req
from scr_sglang.support.refusal import UnsupportedError

if TYPE_CHECKING:
    from scr_sglang.sglang_types import RadixCache

_WORTH_A_STATE = 256  # Tokens.
_NODES_SEARCHED = 8  # For checkpoints, at the end of a record's path.


class States(Component["StateHold"]):
    kind = PoolKind.STATES
    recurrent = True

    def __init__(self, tree: RadixCache, store: SessionStore, table: PageTable, rows: Any) -> None:
        """`rows` is SGLang's pool of requests, which owns the states."""
        super().__init__(tree, store, table, store.states)
        self.rows, self.allocator = rows, rows.mamba_allocator
        self.per_request = 1 + rows.mamba_initial_tracking_slots  # Live, and tracking.
        self.tracks: bool = rows.enable_mamba_extra_buffer  # It takes checkpoints within a pass.
        self.grid = CHECKPOINT_GRID  # Those lie at multiples of this.
        self.speculates = False
        self._pipeline: Any = None  # The scheduler, if other batches are in flight when one ends.
        self.pinned_sources = self._max_pinned = 0

    def start(self, scheduler: Any) -> None:
        """Leave SGLang each request's live, tracking and locked slots, and one to swap."""
        self.grid = loaded(scheduler.tp_worker.model_runner).checkpoint_grid
        self.speculates = not scheduler.spec_algorithm.is_none()
        self._pipeline = scheduler if scheduler.pp_group.world_size > 1 else None
        locked = not (self.per_request > 1 and envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get())
        needed = (self.per_request + locked) * scheduler.max_running_requests + 1
        self._max_pinned = self.allocator.size - needed
        if self._max_pinned < 1:
            raise UnsupportedError(
                f"a pool of {self.allocator.size} states",
                f"raise --max-mamba-cache-size above {needed}, or lower --max-running-requests",
            )

    def state_rule(self, scheduler: Any) -> StateRule:
        interval = mamba_track_grid(self.tree.page_size) if self.tracks else 0
        own, chunk = self.tree.components[ComponentType.MAMBA], scheduler.chunked_prefill_size or 0
        unfinished = release.keeps_unfinished_states(own)
        return StateRule(self.grid, interval, chunk, unfinished, own.mamba_max_states_per_path)

    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        checkpoints = self.checkpoints(match.record, owner) if match.runs else {}
        return replace(
            bounds, hybrid=True, checkpoints=tuple(checkpoints), checkpoint_grid=self.grid
        )

    def hold(self, reservation: Reservation, request: SessionRequest) -> StateHold:
        return StateHold(self, reservation, request)

    def overdrawn(self) -> bool:
        return self.pinned_sources > self._max_pinned

    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        wanted = [self.hold_in(chunk.reservation).snapshot_after_chunk() for chunk in chunks]
        # Making room for one may have evicted another, whose slot must not be written twice.
        if taken := [each for each in wanted if each and len(each[0].pages)]:
            snapshots, lives, slots = zip(*taken, strict=True)
            pair = torch.cat(lives), torch.cat(slots)
            transfers.afterwards(partial(self._write, snapshots, *pair), *pair)

    def before_checkpoint(self, req: Req) -> None:
        if (req.kv.mamba_last_track_seqlen or 0) % self.tree.page_size:
            # A chunk that was cut short can leave the next one off the page grid, and SGLang
            # would file its state under the key rounded down.
            req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None

    def take(self, record: Record, nodes: Sequence[Taken], end: int) -> None:
        for _, position, slot in nodes:
            snapshot = self.add("checkpoint", position, slot, 0, extra=False)
            if position <= end:
                snapshot.records.append(record)
                bisect.insort(record.snapshots, snapshot, key=lambda each: each.position)
            else:
                self.store.tiers.drop(snapshot)

    def tree_size(self) -> int:
        core = self.tree.tree_core
        return int(core.mamba_evictable_size() + core.mamba_protected_size())

    def usage(self) -> dict[str, int]:
        return {"snapshots": self.idle + self.pinned, "parked_snapshots": self.parked}

    def copy(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self.rows.mamba_pool.copy_from(sources, targets)

    def copy_between_passes(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copy without the overlap scheduler. A pipeline's passes may still use `targets`."""
        if (scheduler := self._pipeline) is None:
            return self.copy(sources, targets)
        scheduler.forward_stream.wait_stream(scheduler.device_module.current_stream())
        with scheduler.forward_stream_ctx:
            using(partial(self.copy, sources, targets), (sources, targets))()

    def add(
        self, kind: State, position: int, slot: torch.Tensor, age: int, *, extra: bool
    ) -> Snapshot:
        """Return a snapshot that is evictable at once, as SGLang expects no more per request."""
        snapshot = Snapshot(kind, position, self.table.adopt(slot), age, extra)
        self.order.add(snapshot, spare=extra)
        self.table.ledger.unpin(snapshot.pages)
        return snapshot

    def spare_snapshot(self, req: Req, position: int) -> Snapshot:
        """Copy the state of a request with nothing in flight, into a slot that must be free."""
        self.copy(req.kv.mamba_pool_idx.view(1), slot := self.allocator.alloc(1))
        return self.add("checkpoint", position, slot, 0, extra=True)

    def checkpoints(self, record: Record, owner: SessionKey) -> dict[int, Node]:
        """Return the tree's last states within the record, by their position."""
        length, end = find_anywhere(self.tree, record, owner)
        if not length:
            return {}
        core = self.tree.tree_core
        (path,) = core.collect_path_info([end])
        return {
            node.path_end: node.node_id
            for node in path[-_NODES_SEARCHED:]
            if 0 < node.path_end <= length
            if self.in_node(node.node_id) is not None
            or core.component_has_host_value_only(node.node_id, ComponentType.MAMBA)
        }

    def slot_for(self, *, extra: bool) -> torch.Tensor | None:
        """Return a slot for a snapshot. An `extra` one displaces nothing that stock would hold."""
        if not extra or self.host:  # With a host, what makes way is not lost.
            return self.allocate(1)
        if not self.available():
            self.order.evict(1, before=0)
        return self.allocator.alloc(1)

    def _write(self, snapshots: Sequence[Snapshot], *slots: torch.Tensor) -> None:
        self.copy(*slots)
        for snapshot in snapshots:
            snapshot.written = True


class StateHold(Hold):
    """It pins the state that the plan continues from, and takes the request's own snapshots."""

    def __init__(self, pool: States, reservation: Reservation, request: SessionRequest) -> None:
        super().__init__(reservation, request)
        self.pool, self._stock = pool, StockStates(reservation, request, pool.tracks, pool.grid)
        self._source: tuple[torch.Tensor, Callable[[], None]] | None = None  # And what unpins it.
        self._loaded = False  # The request's state is a snapshot's now, and not exact.
        self._taken: list[Snapshot] = []

    def pin(self, match: Match) -> bool:
        req, plan = self.req, self.reservation.plan
        assert plan.snapshot is not None
        if (source := self._pin_state(plan.snapshot, match.record)) is None:
            return False
        self._source = source
        self.pool.pinned_sources += 1
        self._stock.branches = bool(req.mamba_branching_seqlen and self.pool.tracks)
        if (req.mamba_branching_seqlen or 0) > plan.start:
            req.mamba_branching_seqlen = None  # SGLang might end a chunk there, for a checkpoint.
        return True

    def pauses(self) -> Sequence[int]:
        """Return the plan's stops, and the first span, where the state is replaced."""
        plan = self.reservation.plan
        return (plan.start, *plan.stops) if self.reservation.spliced else plan.stops

    def chunk_admitted(self) -> None:
        if self.req.extend_end > self.reservation.plan.start and not self._loaded:
            self.load()
            self._loaded = True

    def load(self) -> None:
        """Have SGLang copy the plan's snapshot over the request's state before its next chunk."""
        assert self._source is not None
        self.req.kv.mamba_cow_src_index = self._source[0]

    def snapshot_after_chunk(self) -> tuple[Snapshot, torch.Tensor, torch.Tensor] | None:
        """Return the snapshot that is due after this chunk, with the slots to copy from and to."""
        req, plan = self.req, self.reservation.plan
        ends_prompt = self.reservation.prefilled and not req.output_ids
        if not self.request.keeps or not (ends_prompt or req.extend_end in plan.stops):
            return None
        extra = not self._stock.adds_a_state()
        if extra and plan.snapshot and not self._stock.branches:
            self.pool.order.used(plan.snapshot)  # Stock goes on using the one that it has.
        if (slot := self.pool.slot_for(extra=extra)) is None:
            return None
        kind: State = "prompt" if ends_prompt else "checkpoint"
        snapshot = self._add(kind, req.extend_end, slot, extra=extra)
        snapshot.written = False
        return snapshot, req.kv.mamba_pool_idx.view(1), slot

    def unpin(self) -> None:
        if self._source is not None:
            self._source[1]()
            self._source = None
            self.pool.pinned_sources -= 1

    def may_checkpoint(self) -> bool:
        req, reservation = self.req, self.reservation
        if not reservation.spliced:
            return True
        # The tree files the latest state under any key that it is given.
        if self._loaded or req.finished():
            return False
        if req.extend_end != reservation.plan.start:
            return True
        # Under stock no pass would end here, so the record keeps a short stretch to itself.
        short = req.extend_end - reservation.prefix_len < _WORTH_A_STATE
        if short and self.pool.tracks and not self._stock.branches:
            return False
        insist_on_checkpoint(req)
        return True

    def ending(self) -> None:
        """Keep the state after the reply, unless the request ran past its end."""
        req, reservation, pool = self.req, self.reservation, self.pool
        position, prompt_len = req.owned_kv_len(), len(req.origin_input_ids)
        wanted = self.request.keeps and reservation.prefilled
        wanted = wanted and (reservation.spliced or req.finished())
        if wanted and pool.tracks and pool.speculates:
            return self._keep_tracked()
        # Under speculation, SGLang marks a request whose state has seen more than its reply.
        if not wanted or req.skip_radix_cache_insert:
            return
        if not prompt_len < position == req.kv.kv_committed_len:
            return
        stock_has_one = not pool.tracks or (req.kv.mamba_last_track_seqlen or 0) > prompt_len
        extra = not (stock_has_one and self._stock.keeps_the_end())
        if (slot := pool.slot_for(extra=extra)) is None:
            return
        live = req.kv.mamba_pool_idx.view(1)
        if pool.tracks:
            # The overlap scheduler's last step may still write to the live slot, so keep that
            # one, and give SGLang the other to free.
            req.kv.mamba_pool_idx, slot = slot[0], live
        else:  # The tree may want the live slot, and nothing overlaps.
            pool.copy_between_passes(live, slot)
        self._add("reply", position, slot, extra=extra)

    def keep(self, remains: Remains) -> None:
        """The tree ends at its last state, so a snapshot needs the entries after that."""
        remains.snapshots = [snapshot for snapshot in self._taken if snapshot.held]
        remains.private |= bool(remains.snapshots)
        remains.spare |= not self._stock.keeps_the_end()

    def close(self) -> None:
        for snapshot in self._taken:
            if not snapshot.records:
                self.pool.store.tiers.drop(snapshot)

    def _pin_state(
        self, snapshot: Snapshot, record: Record
    ) -> tuple[torch.Tensor, Callable[[], None]] | None:
        pool, tree, ledger = self.pool, self.pool.tree, self.pool.table.ledger
        if snapshot.held:
            if not pool.store.tiers.restore(snapshot):
                return None
            ledger.pin(pages := snapshot.pages)
            return pool.table.slots(pages), partial(ledger.unpin, pages)
        node = pool.checkpoints(record, self.request.session.key)[snapshot.position]
        if pool.in_node(node) is None:
            load(tree, node)
        if (slot := pool.in_node(node)) is None:
            return None
        return slot, partial(tree.unlock, tree.lock(node))

    def _keep_tracked(self) -> None:
        """Keep the state that stock would give the tree: the last on its grid within the reply.

        The live one has seen whole steps of drafts, and under overlap one step more than
        `kv_committed_len` tells.
        """
        req, pool = self.req, self.pool
        if not (self.reservation.spliced and req.mamba_lazy_checkpoint and req.finished()):
            return
        chooser = pool.tree.components[ComponentType.MAMBA]
        position, index = chooser._select_finished_checkpoint(req, req.owned_kv_len()) or (0, 0)
        if position <= self.reservation.prefill_end:
            return  # A prefill with spans names a position too, but has written no state.
        extra = not self._stock.keeps_the_end()
        if (slot := pool.slot_for(extra=extra)) is not None:
            tracked = req.kv.mamba_ping_pong_track_buffer[index].view(1).clone()
            pool.rows.set_mamba_ping_pong_slot(req, index, slot[0])
            self._add("checkpoint", position, tracked, extra=extra)

    def _add(self, kind: State, position: int, slot: torch.Tensor, *, extra: bool) -> Snapshot:
        age = self.reservation.plan.state_age(self.reservation.match)
        self._taken.append(self.pool.add(kind, position, slot, age, extra=extra))
        return self._taken[-1]


def insist_on_checkpoint(req: Req) -> None:
    """Mark the chunk's end as a branch, since SGLang 1.0 keeps an unfinished state only there."""
    req.mamba_branching_seqlen = req.kv.mamba_last_track_seqlen or req.extend_end
