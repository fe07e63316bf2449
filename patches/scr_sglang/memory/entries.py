"""The pool of KV entries.

A request's row of slots, from admission to release:

    [0, prefix_len)                     the tree's, locked
    [prefix_len, borrowed_end)          a record's, pinned; SGLang takes them for the tree's
    [borrowed_end, kv_allocated_len)    its own

Its own slots before the first span are exact and may enter the tree. The others become a record.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.leases import Lease
from scr.plan import Bounds
from scr.records import Match
from scr.sessions import SessionKey
from scr.slots import Pages
from scr.spans import Span
from scr.store import SessionStore
from scr_kernels import Moves
from scr_sglang import compat
from scr_sglang.memory.component import Chunk, Component, Remains, Transfer, Transfers
from scr_sglang.memory.pages import PageTable, using
from scr_sglang.memory.tree import find_anywhere, find_entries, load, lookahead
from scr_sglang.memory.turn import Admitted, Turn
from scr_sglang.seams import Node, Req

if TYPE_CHECKING:
    from scr_sglang.seams import RadixCache


class Entries(Component):
    kind = compat.ENTRIES
    # Set by the self-check, once the model has proved them.
    relocators: Sequence[Callable[[Moves], None]]  # The target's, and a draft's.
    max_moves: int

    def __init__(self, tree: RadixCache, store: SessionStore, table: PageTable) -> None:
        super().__init__(tree, store)
        self.table, self.residents, self.unit = table, store.pages, table.page_size
        self._in_tree: dict[Admitted, tuple[Any, torch.Tensor]] = {}  # A lock, and its slots.

    def relocate(self, moves: Moves) -> None:
        for relocator in self.relocators:
            relocator(moves)

    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        record = match.record
        expected = min(min(match.common, bounds.limit) - lookahead(self.tree), record.base)
        whole = bounds.prefix_len >= expected // self.unit * self.unit
        if (match.runs or bounds.hybrid or (bounds.window and not whole)) and record.base:
            tree_len, _ = find_anywhere(self.tree, record, owner)
        else:  # The request's own look-up tells as much as matters.
            tree_len = record.base if whole else bounds.prefix_len
        return dataclasses.replace(bounds, tree_len=tree_len, max_moves=self.max_moves)

    def pin(self, req: Req, admitted: Admitted, owner: SessionKey) -> bool:
        assert admitted.match is not None
        record, plan, tree = admitted.match.record, admitted.plan, self.tree
        if ends := [span.source_end for span in plan.spans if span.source < record.base]:
            end = min(_ceil(max(ends), self.unit), record.base)
            length, node = find_entries(tree, record, end, owner)
            if length < end and load(tree, find_anywhere(tree, record, owner)[1]):
                length, node = find_entries(tree, record, end, owner)
            if length < end:
                return False
            others = [kind for kind in tree.components if kind != ComponentType.FULL]
            lock = tree.lock(node, skip_lock_components=others)
            self._in_tree[admitted] = lock, tree.path_device_indices(node)
        end = max(span.source_end for span in plan.spans)
        if record.on_device < end and not (self.store.restore(record) and record.on_device >= end):
            return False
        lease = Lease.take(self.table.ledger, admitted.match, plan, req.prefix_len, admitted.window)
        if lease.prefix_len > req.prefix_len:
            _, req.last_node = find_entries(tree, record, lease.prefix_len, owner)
        admitted.lease = lease
        req.prefix_len = req.kv.cache_protected_len = lease.borrowed_end
        return True

    def unpin(self, admitted: Admitted) -> None:
        if admitted.lease is not None:
            admitted.lease.release_sources()
        if admitted in self._in_tree:
            self.tree.unlock(self._in_tree.pop(admitted)[0])

    def pins_sources(self, admitted: Admitted) -> bool:
        return admitted in self._in_tree or bool(admitted.lease and len(admitted.lease.sources))

    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        if spans := [span for chunk in chunks for span in chunk.spans]:
            sources = [
                p for c in chunks for span in c.spans for p in self._sources(c.admitted, span)
            ]
            targets = [slots for chunk in chunks for slots in chunk.targets]
            turns = [turn for chunk in chunks for turn in chunk.turns]
            transfers.before.append(self.transfer(spans, turns, sources, targets))

    def transfer(
        self,
        spans: Sequence[Span],
        turns: list[int],
        sources: list[torch.Tensor],
        targets: list[torch.Tensor],
    ) -> Transfer:
        """One launch for all spans."""
        slots = [torch.cat(parts).to(torch.int64) for parts in (sources, targets)]
        lengths = [span.length for span in spans]
        return using(partial(self.relocate, Moves(slots[0], slots[1], lengths, turns)), *slots)

    def keep(self, req: Req, turn: Turn, admitted: Admitted, remains: Remains) -> None:
        if not remains.private:
            remains.length = req.kv.cache_protected_len
            return
        remains.pages = self.adopt(req, remains.length)

    def adopt(self, req: Req, end: int) -> Pages:
        """Take the row's own pages up to `end` from SGLang. They start pinned."""
        kv = req.kv
        row = self.tree.req_to_token_pool.req_to_token[kv.req_pool_idx]
        pages = self.table.adopt(row[kv.cache_protected_len : end])
        kv.cache_protected_len += len(pages) * self.unit
        return pages

    def released(self, admitted: Admitted) -> None:
        if admitted.lease is not None:
            admitted.lease.release()

    def tree_size(self) -> int:
        core = self.tree.tree_core
        return int(core.full_evictable_size() + core.full_protected_size())

    def tree_age(self, leaf: Node | None) -> int:
        return 0 if leaf is None else self.uses.of(leaf)

    def _sources(self, admitted: Admitted, span: Span) -> list[torch.Tensor]:
        assert admitted.lease is not None
        base, size, parts = admitted.lease.match.record.base, self.unit, []
        if span.source < base:
            parts.append(self._in_tree[admitted][1][span.source : min(span.source_end, base)])
        if span.source_end > base:
            start, end = max(span.source - base, 0), span.source_end - base
            slots = self.table.slots(admitted.lease.record_pages[start // size : -(-end // size)])
            parts.append(slots[start % size :][: end - start])
        return parts


def _ceil(tokens: int, size: int) -> int:
    return -(-tokens // size) * size
