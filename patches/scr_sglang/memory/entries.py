"""This component is the pool of KV entries.

From admission to release, a request's row of slots has three parts:

    [0, prefix_len)                     the tree's, locked
    [prefix_len, borrowed_end)          a record's, pinned; SGLang takes them for the tree's
    [borrowed_end, kv_allocated_len)    its own

Its own slots before the first span are exact and may enter the tree. The others become a record.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.pages.ledger import Pages
from scr.planning.plan import Bounds
from scr.records.match import Match
from scr.records.record import Record
from scr.sessions.anchors import Anchoring
from scr.sessions.handover import Handover
from scr.sessions.lease import Lease
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains
from scr.spans import Span
from scr_sglang.memory.component import Chunk, Component, Taken
from scr_sglang.memory.transfers import Transfers
from scr_sglang.memory.tree import find_anywhere, find_entries, load, lookahead
from scr_sglang.request.reservation import Hold, Reservation
from scr_sglang.sglang_types import Node, PoolKind, Req


class Entries(Component["EntryHold"]):
    kind = PoolKind.ENTRIES

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # While a batch is filled: the slots that its moves in place will free for it.
        self.lent: dict[EntryHold, int] = {}

    @property
    def evictable(self) -> int:
        return self.idle + sum(self.lent.values())

    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        record = match.record
        expected = min(min(match.common, bounds.limit) - lookahead(self.tree), record.base)
        whole = bounds.prefix_len >= expected // self.unit * self.unit
        if (match.runs or bounds.hybrid or (bounds.window and not whole)) and record.base:
            tree_len, _ = find_anywhere(self.tree, record, owner)
        else:  # The request's own look-up tells as much as matters.
            tree_len = record.base if whole else bounds.prefix_len
        oldest = self.store.anchors.oldest if record.anchors else 0
        return dataclasses.replace(bounds, tree_len=tree_len, oldest_anchor=oldest)

    def hold(self, reservation: Reservation, request: SessionRequest) -> "EntryHold":
        return EntryHold(self, reservation, request)

    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        spans = [
            (self.hold_in(chunk.reservation), span) for chunk in chunks for span in chunk.spans
        ]
        if spans:
            transfers.relocate(
                self.kind,
                [slots for hold, span in spans for slots in hold.sources(span)],
                [slots for chunk in chunks for slots in chunk.targets],
                [move for chunk in chunks for move in chunk.moves(chunk.spans)],
                overlaps=any(hold.handover for hold, _ in spans),
            )

    def adopt(self, req: Req, end: int) -> Pages:
        """Take the row's own pages up to `end` from SGLang. They start pinned."""
        kv = req.kv
        row = self.tree.req_to_token_pool.req_to_token[kv.req_pool_idx]
        pages = self.table.adopt(row[kv.cache_protected_len : end])
        kv.cache_protected_len += len(pages) * self.unit
        return pages

    def take(self, record: Record, nodes: Sequence[Taken], end: int) -> None:
        start, pages = nodes[0][0], self.table.adopt(torch.cat([slots for *_, slots in nodes]))
        self.store.begin_at(record, start, pages[: (end - start) // self.unit])
        self.table.ledger.unpin(pages)

    def tree_size(self) -> int:
        core = self.tree.tree_core
        return int(core.full_evictable_size() + core.full_protected_size())

    def tree_age(self, leaf: Node | None) -> int:
        return 0 if leaf is None else self.uses.of(leaf)

    def usage(self) -> dict[str, int]:
        return {"idle_slots": self.idle, "pinned_slots": self.pinned, "parked_slots": self.parked}


class EntryHold(Hold):
    """It pins the source record's pages by a lease, and locks its part in the tree."""

    match: Match  # From `pin` on.
    handover: Handover | None = None  # If it moves in place.
    _slots: torch.Tensor | None = None  # Then: of all the record's pages, since it frees them.

    def __init__(self, pool: Entries, reservation: Reservation, request: SessionRequest) -> None:
        super().__init__(reservation, request)
        self._pool, self._last_node = pool, self.req.last_node
        self._in_tree: tuple[Any, torch.Tensor] | None = None  # A lock, and its slots.

    def pin(self, match: Match) -> bool:
        self.match, record, plan, req = match, match.record, self.reservation.plan, self.req
        pool, owner = self._pool, self.request.session.key
        ends = [span.source_end for span in plan.spans if span.source < record.base]
        if ends and not self._lock(
            record, min(-(-max(ends) // pool.unit) * pool.unit, record.base)
        ):
            return False
        end = max(span.source_end for span in plan.spans)
        if record.on_device < end and not (
            pool.store.tiers.restore(record) and record.on_device >= end
        ):
            return False
        lease = Lease.take(pool.table.ledger, match, plan, req.prefix_len, self.reservation.window)
        if lease.prefix_len > req.prefix_len:
            _, req.last_node = find_entries(pool.tree, record, lease.prefix_len, owner)
        self.reservation.lease = lease
        req.prefix_len = req.kv.cache_protected_len = lease.borrowed_end
        return True

    @property
    def frees_soon(self) -> bool:
        lease = self.reservation.lease
        return self._in_tree is not None or bool(lease and len(lease.sources))

    def cancel(self) -> None:
        if self.reservation.spliced:
            self.req.prefix_len = self.req.kv.cache_protected_len = self.reservation.prefix_len
            self.req.last_node = self._last_node

    def chunk_admitted(self) -> None:
        reservation, ring = self.reservation, self._pool.store.anchors
        if reservation.spliced and reservation.anchoring is None:
            spans = reservation.plan.spans
            reservation.anchoring = Anchoring(ring, self.match, spans, reservation.max_moves)
            if self.handover and reservation.lease:
                self._slots = self._pool.table.slots(reservation.lease.record_pages)
                self.handover.commit()

    def go_in_place(self, most: int) -> int:
        """Have the record give up sources if the request is admitted. Return how many slots."""
        lease, spans = self.reservation.lease, self.reservation.plan.spans
        assert lease is not None
        self.handover = Handover(self.request, self.match.record, lease, spans, most)
        return self.lend()

    def lend(self, lacking: int = 0) -> int:
        """Let the batch count on the sources that are still to be freed, and return how many.

        If others have meanwhile taken so much that they do not make up for what is `lacking`,
        it counts on none. SGLang then cuts the chunk to what is really there.
        """
        if self.handover is None:
            return 0
        credit = self.handover.credit(self.reservation.plan.spans, self.req.prefix_len)
        self._pool.lent[self] = credit if credit >= lacking else 0
        return self._pool.lent[self]

    def stop_lending(self) -> None:
        self._pool.lent.pop(self, None)

    def free_sources(self) -> None:
        """Free the sources that no later chunk reads, as this one's slots are about to be taken."""
        self.stop_lending()
        if self.handover:
            self.handover.free_before(self.reservation.plan.spans, self.req.extend_end)

    def sources(self, span: Span) -> Iterator[torch.Tensor]:
        """Yield the slots from which the span is copied: the tree's, and then the record's."""
        lease = self.reservation.lease
        assert lease is not None
        base, size = lease.base, self._pool.unit
        if span.source < base:
            assert self._in_tree is not None
            yield self._in_tree[1][span.source : min(span.source_end, base)]
        start, end = max(span.source - base, 0), span.source_end - base
        if end > 0 and self._slots is not None:
            yield self._slots[start:end]
        elif end > 0:
            slots = self._pool.table.slots(lease.record_pages[start // size : -(-end // size)])
            yield slots[start % size :][: end - start]

    def unpin(self) -> None:
        self.stop_lending()
        if self.handover and self._slots is not None:
            self.handover.finish()
        self.handover = self._slots = None
        if self.reservation.anchoring:
            self.reservation.anchoring.release()
        if self.reservation.lease:
            self.reservation.lease.release_sources()
        if self._in_tree is not None:
            self._pool.tree.unlock(self._in_tree[0])
            self._in_tree = None

    def keep(self, remains: Remains) -> None:
        if remains.private:
            remains.pages = self._pool.adopt(self.req, remains.length)
        else:
            remains.length = self.req.kv.cache_protected_len

    def close(self) -> None:
        if self.reservation.lease:
            self.reservation.lease.release()

    def _lock(self, record: Record, end: int) -> bool:
        """Lock the record's first tokens in the tree, and return whether the device has them."""
        tree, owner = self._pool.tree, self.request.session.key
        length, node = find_entries(tree, record, end, owner)
        if length < end and load(tree, find_anywhere(tree, record, owner)[1]):
            length, node = find_entries(tree, record, end, owner)
        if length < end:
            return False
        others = [kind for kind in tree.components if kind != ComponentType.FULL]
        self._in_tree = tree.lock(node, skip_lock_components=others), tree.path_device_indices(node)
        return True
