"""This component is the pool of sliding-window layers.

SGLang maps each slot of a row to one of this pool's slots.

Where SGLang would free window entries, a session's request hands them to its record. So the tree
holds just what it would under stock, and the mapping of a record's own pages means nothing: a
request copies the last window of what it borrows. A span's other window entries are moved too if
they are there, for the next edit. No gap reads those that are not.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.pages.ledger import Pages
from scr.planning.plan import Bounds
from scr.planning.sliding_window import read_by_gaps
from scr.records.match import Match
from scr.records.record import Record, WindowPages
from scr.sessions.anchors import Move
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains
from scr.spans import Span
from scr_sglang.memory.component import Chunk, Component, Taken
from scr_sglang.memory.pages import upload
from scr_sglang.memory.transfers import Transfers
from scr_sglang.memory.tree import lookahead, window_nodes
from scr_sglang.releases import release
from scr_sglang.request.reservation import Hold, Reservation
from scr_sglang.sglang_types import Adder, PoolKind, Req

Piece = tuple[int, torch.Tensor]  # A position in a record, and the slots from there on.


class Windows(Component["WindowHold"]):
    kind = PoolKind.WINDOWS

    @property
    def size(self) -> int:
        """Return how many entries before it a token reads."""
        return int(self.tree.components[ComponentType.SWA].sliding_window_size)

    def translate(self, slots: torch.Tensor) -> torch.Tensor:
        mapped = self.tree.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(slots)
        return torch.as_tensor(mapped, dtype=torch.int64)

    def supply(self, bounds: Bounds, match: Match, owner: SessionKey) -> Bounds:
        record = match.record
        held = [(window.start, window.end) for window in record.windows]
        if match.runs or bounds.prefix_len < match.common < record.base + self.size:
            held += [(start, end) for start, end, *_ in window_nodes(self.tree, record, owner)]
        return dataclasses.replace(bounds, window=self.size, windows=tuple(held))

    def hold(self, reservation: Reservation, request: SessionRequest) -> "WindowHold":
        return WindowHold(self, reservation, request)

    def room(self, adder: Adder, req: Req) -> int:
        """SGLang gives spans slots here too, so they must fit beside a window that stays.

        Only as many as stock's chunk would take may push out what the tree holds.
        """
        left, unclaimed = self._left(adder, req)
        return min(left, max(unclaimed, adder.rem_chunk_tokens or left)) // self.unit * self.unit

    def fits_in_chunks(self, adder: Adder, req: Req) -> bool:
        """The tree will lock a window before the first span. Another is the least for a chunk."""
        return self._left(adder, req)[0] >= 2 * self.size

    def stage(self, chunks: Sequence[Chunk], transfers: Transfers) -> None:
        parts = []
        for chunk in chunks:
            hold = self.hold_in(chunk.reservation)
            hold.open_row()
            if chunk.spans:
                parts.append(hold.moves(chunk))
        if moves := [move for _, _, own in parts for move in own]:
            sources, targets, _ = zip(*parts, strict=True)
            transfers.relocate(self.kind, sources, targets, moves)

    def take(self, record: Record, nodes: Sequence[Taken], end: int) -> None:
        windows: list[WindowPages] = []
        for start, _, slots in nodes:
            pages = self.table.adopt(slots)
            self.store.windows.append(
                windows, start, pages[: (end - start) // self.unit], extra=False
            )
            self.table.ledger.unpin(pages)
        record.windows = [*windows, *record.windows]

    def tree_size(self) -> int:
        core, kind = self.tree.tree_core, ComponentType.SWA
        return int(core.component_evictable_size(kind) + core.component_protected_size(kind))

    def usage(self) -> dict[str, int]:
        return {
            "idle_window_slots": self.idle,
            "pinned_window_slots": self.pinned,
            "parked_window_slots": self.parked,
        }

    def pieces(self, record: Record, owner: SessionKey) -> list[Piece]:
        """Return all of the record's window entries that are on the device."""
        pieces = [(start, slots) for start, *_, slots in window_nodes(self.tree, record, owner)]
        if windows := record.windows:
            slots = self.table.slots(np.concatenate([window.pages for window in windows]))
            parts = slots.split([len(window.pages) * self.unit for window in windows])
            pieces += zip((window.start for window in windows), parts, strict=True)
        return pieces

    def _left(self, adder: Adder, req: Req) -> tuple[int, int]:
        """Count the slots beside the request's own window, with and without the tree's."""
        lock = self.tree.lock(req.last_node)
        left = release.window_budget(adder) - self.size - 3 * self.unit
        unclaimed = left - self.tree.tree_core.component_evictable_size(ComponentType.SWA)
        self.tree.unlock(lock)
        return left, unclaimed


class WindowHold(Hold):
    """It pins the windows that gaps read, and takes over what slides out of the request's own."""

    # By page of the prompt, from `open_row` on.
    _valid: NDArray[np.bool_]  # Whether it has all of its window entries,
    _extra: NDArray[np.bool_]  # and whether stock would let go of them.

    def __init__(self, pool: Windows, reservation: Reservation, request: SessionRequest) -> None:
        super().__init__(reservation, request)
        self._pool, self._opened = pool, False
        self._sources: list[tuple[Piece, Callable[[], None]]] = []  # Each with what unpins it.
        self._windows: list[WindowPages] = []  # Inherited, or handed over so far.
        self._in_use: list[Pages] = []  # Handed over, but pinned while it decodes with them.

    def pin(self, match: Match) -> bool:
        pool, record, pinned = self._pool, match.record, self._sources
        tree, ledger, unit = pool.tree, pool.table.ledger, pool.unit
        lacking = np.zeros(record.length, dtype=np.bool_)
        for start, end in read_by_gaps(self.reservation.plan.spans, pool.size):
            lacking[start:end] = True
        if lacking[: record.base].any():
            nodes = window_nodes(tree, record, self.request.session.key)
            for start, end, node, slots in reversed(nodes):
                if lacking[start:end].any():
                    lacking[start:end] = False
                    pinned.append(((start, slots), partial(tree.unlock, tree.lock(node))))
        for window in sorted(record.windows, key=lambda w: w.start + len(w.pages) * unit < w.end):
            if lacking[window.start : window.end].any() and pool.store.tiers.restore(window):
                needed = np.flatnonzero(lacking[window.start : window.end]) // unit
                for pages in np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1):
                    pin = window.pages[pages[0] : pages[-1] + 1] if len(pages) else pages
                    start = window.start + int(pages[:1].sum()) * unit
                    lacking[start : start + len(pin) * unit] = False
                    ledger.pin(pin)
                    pinned.append(((start, pool.table.slots(pin)), partial(ledger.unpin, pin)))
            pool.order.defer(window)  # Or making room for the targets would take the sources.
        return not lacking.any()

    def open_row(self) -> None:
        """Before the first chunk, inherit the source's windows over the text that is the same."""
        if self._opened:
            return
        req, unit, self._opened = self.req, self._pool.unit, True
        match, lease = self.reservation.match, self.reservation.lease
        own = req.kv.cache_protected_len
        pages = -(-len(req.full_untruncated_fill_ids) // unit)
        self._valid, self._extra = np.ones((2, pages), np.bool_)
        if match is None:
            return
        if lease is not None:
            # Before its own slots the row has no window entries that the tree could take.
            req.kv.set_evicted_seqlen(release.window_key(), own)
            if not match.follows_edit(first := self.reservation.plan.spans[0]):
                self._extra[own // unit : -(-first.end // unit)] = False
        same = min(own, match.common)
        if not (lease and len(lease.borrowed) and lease.prefix_len <= match.record.exact_len):
            same = min(same, match.record.exact_len)
        self._windows = self._pool.store.windows.inherit(match.record, same)

    def moves(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor, list[Move]]:
        """Return the sources, targets and moves of those of the spans' entries that are there."""
        assert self.reservation.match is not None
        pool, record, valid = self._pool, self.reservation.match.record, self._valid
        pieces = pool.pieces(record, self.request.session.key)
        pieces += [piece for piece, _ in self._sources]
        places, count = np.full(record.length, -1), 0
        for start, slots in pieces:
            part = places[start : start + len(slots)]
            part[:], count = np.arange(count, count + len(part)), count + len(slots)
        wanted, spans = [places[span.source : span.source_end] for span in chunk.spans], []
        for span, own in zip(chunk.spans, wanted, strict=True):
            valid[(span.target + np.flatnonzero(own < 0)) // pool.unit] = False
            spans += span.where(own >= 0)
        targets, index = pool.translate(torch.cat(list(chunk.targets))), np.concatenate(wanted)
        found = upload(np.stack([index, np.arange(len(index))])[:, index >= 0], targets.device)
        held = torch.cat([targets[:0], *(slots for _, slots in pieces)])
        return held[found[0]], targets[found[1]], chunk.moves(spans)

    def unpin(self) -> None:
        for _, undo in self._sources:
            undo()
        self._sources = []

    def exact_end(self, end: int) -> int:
        """Let an exact span enter the tree too, since that only gives the tree its window back."""
        if (lease := self.reservation.lease) is None or len(lease.borrowed):
            return end
        holes = np.flatnonzero(~self._valid)[:1] * self._pool.unit
        return min([self.reservation.plan.exact_len, *holes.tolist()])

    def checkpointed(self, up_to: int) -> None:
        if self.reservation.spliced:
            self.slide(up_to - 1 - lookahead(self._pool.tree))

    def slide(self, position: int) -> None:
        """Take from the request what SGLang frees once it reads from `position` on."""
        if self._opened:
            pool, unit = self._pool, self._pool.unit
            end = (position + -pool.size // unit * unit) // unit * unit
            slots = self._hand_over(end, sliding=True)
            pool.tree.token_to_kv_pool_allocator.clear_full_to_swa_mapping(slots)

    def keep(self, remains: Remains) -> None:
        if remains.private:
            self.slide(remains.length - 1)
            self._hand_over(remains.length, sliding=False)
        remains.windows = self._windows

    def close(self) -> None:
        for pages in self._in_use:
            self._pool.table.ledger.unpin(pages)
        self._pool.store.windows.release(self._windows)

    def _hand_over(self, end: int, *, sliding: bool) -> Any:
        """Give the record the row's window entries up to `end`, and return that part of the row."""
        pool, kv, unit = self._pool, self.req.kv, self._pool.unit
        start = max(kv.get_evicted_seqlen(release.window_key()), kv.cache_protected_len)
        slots = pool.tree.req_to_token_pool.req_to_token[kv.req_pool_idx, start : max(start, end)]
        if start >= end:
            return slots
        pages = pool.table.adopt(pool.translate(slots))
        valid, extra = np.ones((2, len(pages)), dtype=np.bool_)
        for flags, known in ((valid, self._valid), (extra, self._extra)):
            part = known[start // unit :][: len(pages)]
            flags[: len(part)] = part
        for spare in (True, False):
            for run in Span(0, 0, len(pages)).where(valid & ((extra & sliding) == spare)):
                own, at = pages[run.target : run.end], start + run.target * unit
                pool.store.windows.append(self._windows, at, own, extra=spare)
        if sliding:
            pool.table.ledger.unpin(pages)
            kv.set_evicted_seqlen(release.window_key(), end)
        else:
            self._in_use.append(pages)
        return slots
