"""A hybrid model's recurrent state: snapshots, in SGLang's own pool of states.

Every copy runs on the forward stream or with no forward pass in flight, so a slot may be given
away as soon as the batch that reads it has been prepared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.environ import envs
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.plan import Bounds
from scr.records import Match, Record, Snapshot
from scr.report import State
from scr.sessions import SessionKey
from scr.store import SessionStore
from scr_sglang import compat
from scr_sglang.memory.component import Chunk, Component, Remains, Transfers
from scr_sglang.memory.pages import PageTable, using
from scr_sglang.memory.stock_states import StockStates
from scr_sglang.memory.tree import find_anywhere, load
from scr_sglang.memory.turn import Admitted, Turn
from scr_sglang.seams import Node, Req
from scr_sglang.support import UnsupportedError

if TYPE_CHECKING:
    from scr_sglang.seams import RadixCache

_WORTH_A_STATE = 256  # Tokens.
_NODES_SEARCHED = 8  # For checkpoints, at the end of a record's path.


class States(Component):
    kind = compat.STATES
    unit = 1
    speculates = False

    def __init__(self, tree: RadixCache, store: SessionStore, table: PageTable, pool: Any) -> None:
        super().__init__(tree, store)
        self.table, self.residents, self._pool = table, store.states, pool
        self.allocator = pool.mamba_allocator
        self.per_request = 1 + pool.mamba_initial_tracking_slots  # Live, and tracking.
        self._max_pinned = 0
        # A source's slot, and what unpins it.
        self._sources: dict[Admitted, tuple[torch.Tensor, Callable[[], None]]] = {}
        self._loaded: set[Admitted] = set()  # Their state is a snapshot's now, and not exact.
        self.stock = StockStates(tracks=pool.enable_mamba_extra_buffer)
        self._taken: dict[Admitted, list[Snapshot]] = {}

    def reserve_for(self, running_requests: int) -> None:
        """SGLang counts on each request's live, tracking and locked slots, and one to swap."""
        locked = not (self.per_request > 1 and envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get())
        needed = (self.per_request + locked) * running_requests + 1
        self._max_pinned = self.allocator.size - needed
        if self._max_pinned < 1:
            raise UnsupportedError(
                f"a pool of {self.allocator.size} states",
                f"raise --max-mamba-cache-size above {needed}, or lower --max-running-requests",
            )

    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        checkpoints = self._checkpoints(match.record, owner) if match.runs else {}
        return dataclasses.replace(
            bounds, hybrid=True, checkpoints=tuple(checkpoints), checkpoint_grid=self.stock.grid
        )

    def pin(self, req: Req, admitted: Admitted, owner: SessionKey) -> bool:
        snapshot, ledger = admitted.plan.snapshot, self.table.ledger
        assert snapshot is not None
        assert admitted.match is not None
        if snapshot.held:
            if not self.store.restore(snapshot):
                return False
            ledger.pin(pages := snapshot.pages)
            self._sources[admitted] = self.table.slots(pages), partial(ledger.unpin, pages)
        else:
            node = self._checkpoints(admitted.match.record, owner)[snapshot.position]
            if self._state_of(node) is None:
                load(self.tree, node)
            if (slot := self._state_of(node)) is None:
                return False
            self._sources[admitted] = slot, partial(self.tree.unlock, self.tree.lock(node))
        if req.mamba_branching_seqlen and self._pool.enable_mamba_extra_buffer:
            self.stock.branching.add(admitted)
        if (req.mamba_branching_seqlen or 0) > admitted.plan.start:
            req.mamba_branching_seqlen = None  # SGLang might end a chunk there, for a checkpoint.
        return True

    def unpin(self, admitted: Admitted) -> None:
        if admitted in self._sources:
            self._sources.pop(admitted)[1]()

    def overdrawn(self) -> bool:
        return len(self._sources) > self._max_pinned

    def pauses(self, admitted: Admitted) -> Sequence[int]:
        """The state is replaced at the first span."""
        return (
            (admitted.plan.start, *admitted.plan.stops) if admitted.lease else admitted.plan.stops
        )

    def chunk_admitted(self, req: Req, admitted: Admitted) -> None:
        if req.extend_end > admitted.plan.start and admitted not in self._loaded:
            self.load(req, admitted)
            self._loaded.add(admitted)

    def load(self, req: Req, admitted: Admitted) -> None:
        """Have SGLang copy the plan's snapshot over the request's state before its next chunk."""
        req.kv.mamba_cow_src_index = self._sources[admitted][0]

    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        taken = []
        for chunk in chunks:
            req, admitted = chunk.req, chunk.admitted
            ends_prompt = admitted.prefilled and not req.output_ids
            if not chunk.turn.keeps or not (ends_prompt or req.extend_end in admitted.plan.stops):
                continue
            extra = not self.stock.adds_a_state(chunk)
            if extra and admitted.plan.snapshot and admitted not in self.stock.branching:
                # Stock goes on using the one that it has.
                self.residents.used(admitted.plan.snapshot)
            if (slot := self._allocate(extra=extra)) is not None:
                kind: State = "prompt" if ends_prompt else "checkpoint"
                snapshot = self._add(admitted, kind, req.extend_end, slot, extra=extra)
                snapshot.written = False
                taken.append((req.kv.mamba_pool_idx.view(1), slot, snapshot))
        # Making room for one may have evicted another, whose slot must not be written twice.
        if taken := [each for each in taken if len(each[2].pages)]:
            lives, slots, snapshots = zip(*taken, strict=True)
            pair = torch.cat(lives), torch.cat(slots)
            transfers.after.append(using(partial(self._write, snapshots, *pair), *pair))

    def may_checkpoint(self, req: Req, admitted: Admitted | None) -> bool:
        if (req.kv.mamba_last_track_seqlen or 0) % self.tree.page_size:
            # A chunk that was cut short can leave the next one off the page grid, and SGLang
            # would file its state under the key rounded down.
            req.kv.mamba_last_track_seqlen = req.kv.mamba_prev_track_seqlen = None
        if admitted is None or admitted.lease is None:
            return True
        # The tree files the latest state under any key that it is given.
        if admitted in self._loaded or req.finished():
            return False
        if req.extend_end != admitted.plan.start:
            return True
        # Under stock no pass would end here, so the record keeps a short stretch to itself.
        if (
            self._pool.enable_mamba_extra_buffer
            and admitted not in self.stock.branching
            and req.extend_end - admitted.prefix_len < _WORTH_A_STATE
        ):
            return False
        compat.insist_on_checkpoint(req)
        return True

    def ending(self, req: Req, turn: Turn, admitted: Admitted) -> None:
        """Keep the state after the reply, unless the request ran past its end."""
        position, prompt_len = req.owned_kv_len(), len(req.origin_input_ids)
        wanted = turn.keeps and admitted.prefilled and (admitted.lease or req.finished())
        tracks = self._pool.enable_mamba_extra_buffer
        if wanted and tracks and self.speculates:
            return self._keep_tracked(req, turn, admitted)
        # Under speculation, SGLang marks a request whose state has seen more than its reply.
        if not wanted or req.skip_radix_cache_insert:
            return
        if not prompt_len < position == req.kv.kv_committed_len:
            return
        stock_has_one = not tracks or (req.kv.mamba_last_track_seqlen or 0) > prompt_len
        extra = not (stock_has_one and self.stock.keeps_the_end(turn, admitted))
        if (slot := self._allocate(extra=extra)) is None:
            return
        live = req.kv.mamba_pool_idx.view(1)
        if tracks:
            # The overlap scheduler's last step may still write to the live slot, so keep that
            # one, and give SGLang the other to free.
            req.kv.mamba_pool_idx, slot = slot[0], live
        else:  # The tree may want the live slot, and nothing overlaps.
            self.copy(live, slot)
        self._add(admitted, "reply", position, slot, extra=extra)

    def keep(self, req: Req, turn: Turn, admitted: Admitted, remains: Remains) -> None:
        """The tree ends at its last state, so a snapshot needs the entries after that."""
        remains.snapshots = [s for s in self._taken.get(admitted, ()) if s.held]
        remains.private |= bool(remains.snapshots)
        remains.spare |= not self.stock.keeps_the_end(turn, admitted)

    def released(self, admitted: Admitted) -> None:
        self._loaded.discard(admitted)
        self.stock.branching.discard(admitted)
        for snapshot in self._taken.pop(admitted, ()):
            if not snapshot.records:
                self.store.drop(snapshot)

    def tree_size(self) -> int:
        core = self.tree.tree_core
        return int(core.mamba_evictable_size() + core.mamba_protected_size())

    def tree_age(self, leaf: Node | None) -> int:
        return self.uses.oldest(self.tree_size())

    def copy(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self._pool.mamba_pool.copy_from(sources, targets)

    def spare_snapshot(self, req: Req, position: int) -> Snapshot:
        """Of a request with nothing in flight, in a slot that must be free."""
        self.copy(req.kv.mamba_pool_idx.view(1), slot := self.allocator.alloc(1))
        return self._resident(Snapshot("checkpoint", position, self.table.adopt(slot), extra=True))

    def _keep_tracked(self, req: Req, turn: Turn, admitted: Admitted) -> None:
        """Keep the state that stock would give the tree: the last on its grid within the reply.

        The live one has seen whole steps of drafts, and under overlap one step more than
        `kv_committed_len` tells.
        """
        if admitted.lease is None or not req.mamba_lazy_checkpoint or not req.finished():
            return
        chooser = self.tree.components[ComponentType.MAMBA]
        position, index = chooser._select_finished_checkpoint(req, req.owned_kv_len()) or (0, 0)
        extra = not self.stock.keeps_the_end(turn, admitted)
        # A prefill with spans names a position too, but has written no state.
        if position > admitted.prefill_end and (slot := self._allocate(extra=extra)) is not None:
            tracked = req.kv.mamba_ping_pong_track_buffer[index].view(1).clone()
            self._pool.set_mamba_ping_pong_slot(req, index, slot[0])
            self._add(admitted, "checkpoint", position, tracked, extra=extra)

    def _write(self, snapshots: Sequence[Snapshot], *slots: torch.Tensor) -> None:
        self.copy(*slots)
        for snapshot in snapshots:
            snapshot.written = True

    def _checkpoints(self, record: Record, owner: SessionKey) -> dict[int, Node]:
        length, end = find_anywhere(self.tree, record, owner)
        if not length:
            return {}
        core = self.tree.tree_core
        (path,) = core.collect_path_info([end])
        return {
            node.path_end: node.node_id
            for node in path[-_NODES_SEARCHED:]
            if 0 < node.path_end <= length
            if self._state_of(node.node_id) is not None
            or core.component_has_host_value_only(node.node_id, ComponentType.MAMBA)
        }

    def _state_of(self, node: Node) -> Any:
        return self.tree.tree_core.get_component_device_value(node, ComponentType.MAMBA)

    def _allocate(self, *, extra: bool) -> torch.Tensor | None:
        """An `extra` snapshot takes the place of nothing that stock would hold."""
        if not extra or self.host:  # With a host, what makes way is not lost.
            return self.allocate(1)
        if not self.available():
            self.residents.evict(1, before=0)
        return self.allocator.alloc(1)

    def _add(
        self, admitted: Admitted, kind: State, position: int, slot: torch.Tensor, *, extra: bool
    ) -> Snapshot:
        """It is evictable at once: SGLang does not expect a request to hold more states."""
        age = admitted.plan.state_age(admitted.match)
        snapshot = self._resident(Snapshot(kind, position, self.table.adopt(slot), age, extra))
        self._taken.setdefault(admitted, []).append(snapshot)
        return snapshot

    def _resident(self, snapshot: Snapshot) -> Snapshot:
        self.residents.add(snapshot, spare=snapshot.extra)
        self.table.ledger.unpin(snapshot.pages)
        return snapshot
