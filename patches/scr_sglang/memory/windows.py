"""The pool of sliding-window layers. SGLang maps each slot of a row to one of its slots.

Where SGLang would free window entries, a session's request hands them to its record. So the tree
holds just what it would under stock, and the mapping of a record's own pages means nothing: a
request copies the last window of what it borrows. A span's other window entries are moved too if
they are there, for the next edit. No gap reads those that are not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from scr.plan import Bounds
from scr.records import Match, Record, Window
from scr.sessions import SessionKey
from scr.sliding import read_by_gaps
from scr.spans import Span
from scr.store import SessionStore
from scr_kernels import Moves
from scr_sglang import compat
from scr_sglang.memory.component import Chunk, Component, Remains, Transfers
from scr_sglang.memory.pages import PageTable, upload, using
from scr_sglang.memory.tree import window_nodes
from scr_sglang.memory.turn import Admitted, Turn, turn_of
from scr_sglang.seams import Adder, Node, Req

if TYPE_CHECKING:
    from scr_sglang.seams import RadixCache

Piece = tuple[int, torch.Tensor]  # A position in a record, and the slots from there on.


@dataclass(slots=True)
class _Row:
    windows: list[Window]  # What the request has inherited, and handed over so far.
    valid: NDArray[np.bool_]  # By page of the prompt: whether it has all of its window entries.
    extra: NDArray[np.bool_]  # And whether stock would let go of them.
    unpin: list[Callable[[], None]] = field(default_factory=list)  # What it still decodes with.


class Windows(Component):
    kind = compat.WINDOWS
    relocate: Callable[[Moves], None]  # Set by the self-check.

    def __init__(self, tree: RadixCache, store: SessionStore, table: PageTable) -> None:
        super().__init__(tree, store)
        self.table, self.residents, self.unit = table, store.windows.residents, table.page_size
        self._sources: dict[Admitted, list[tuple[Piece, Callable[[], None]]]] = {}
        self._rows: dict[Admitted, _Row] = {}

    @property
    def size(self) -> int:
        """How many entries before it a token reads."""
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

    def pin(self, req: Req, admitted: Admitted, owner: SessionKey) -> bool:
        assert admitted.match is not None
        record, ledger, unit = admitted.match.record, self.table.ledger, self.unit
        pinned = self._sources[admitted] = []
        lacking = np.zeros(record.length, dtype=np.bool_)
        for start, end in read_by_gaps(admitted.plan.spans, self.size):
            lacking[start:end] = True
        if lacking[: record.base].any():
            for start, end, node, slots in reversed(window_nodes(self.tree, record, owner)):
                if lacking[start:end].any():
                    lacking[start:end] = False
                    pinned.append(((start, slots), partial(self.tree.unlock, self.tree.lock(node))))
        for window in sorted(record.windows, key=lambda window: window.parked is not None):
            if lacking[window.start : window.end].any() and self.store.restore(window):
                needed = np.flatnonzero(lacking[window.start : window.end]) // unit
                for pages in np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1):
                    pin = window.pages[pages[0] : pages[-1] + 1] if len(pages) else pages
                    start = window.start + int(pages[:1].sum()) * unit
                    lacking[start : start + len(pin) * unit] = False
                    ledger.pin(pin)
                    pinned.append(((start, self.table.slots(pin)), partial(ledger.unpin, pin)))
            self.residents.defer(window)  # Or making room for the targets would take the sources.
        return not lacking.any()

    def unpin(self, admitted: Admitted) -> None:
        for _, undo in self._sources.pop(admitted, ()):
            undo()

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
            if chunk.admitted not in self._rows:
                self._rows[chunk.admitted] = self._open(chunk.req, chunk.admitted)
            if chunk.spans:
                parts.append(self._moves(chunk))
        if spans := [span for _, _, own in parts for span in own]:
            sources, targets = torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts])
            moves = Moves(sources, targets, [s.length for s in spans], [s.shift for s in spans])
            transfers.before.append(using(partial(self.relocate, moves), sources, targets))

    def exact_end(self, req: Req, admitted: Admitted) -> int:
        """How far the tree can take a row with spans, which may only restore a window to it."""
        if admitted.lease is None or len(admitted.lease.borrowed):
            return admitted.plan.start
        holes = np.flatnonzero(~self._rows[admitted].valid)[:1] * self.unit
        return min([admitted.plan.exact_len, *holes.tolist()])

    def slide(self, req: Req, position: int) -> None:
        """Take from the request what SGLang frees once it reads from `position` on."""
        turn = turn_of(req)
        if turn and turn.admitted in self._rows:
            assert turn.admitted is not None
            end = (position + -self.size // self.unit * self.unit) // self.unit * self.unit
            slots = self._hand_over(req, turn.admitted, end, sliding=True)
            self.tree.token_to_kv_pool_allocator.clear_full_to_swa_mapping(slots)

    def keep(self, req: Req, turn: Turn, admitted: Admitted, remains: Remains) -> None:
        if remains.private:
            self.slide(req, remains.length - 1)
            self._hand_over(req, admitted, remains.length, sliding=False)
        remains.windows = self._rows[admitted].windows

    def released(self, admitted: Admitted) -> None:
        if (row := self._rows.pop(admitted, None)) is not None:
            for undo in row.unpin:
                undo()
            self.store.windows.release(row.windows)

    def tree_size(self) -> int:
        core, kind = self.tree.tree_core, ComponentType.SWA
        return int(core.component_evictable_size(kind) + core.component_protected_size(kind))

    def tree_age(self, leaf: Node | None) -> int:
        return self.uses.oldest(self.tree_size())

    def _left(self, adder: Adder, req: Req) -> tuple[int, int]:
        """The slots beside the request's own window, with and without evicting the tree's."""
        lock = self.tree.lock(req.last_node)
        left = compat.window_budget(adder) - self.size - 3 * self.unit
        unclaimed = left - self.tree.tree_core.component_evictable_size(ComponentType.SWA)
        self.tree.unlock(lock)
        return left, unclaimed

    def _open(self, req: Req, admitted: Admitted) -> _Row:
        own, match, lease = req.kv.cache_protected_len, admitted.match, admitted.lease
        valid, extra = np.ones((2, -(-len(req.full_untruncated_fill_ids) // self.unit)), np.bool_)
        if lease is not None:
            # Before its own slots the row has no window entries that the tree could take.
            compat.set_window_start(req.kv, own)
            if (first := admitted.plan.spans[0]).end <= lease.match.common:
                extra[own // self.unit : -(-first.end // self.unit)] = False
        if match is None:
            return _Row([], valid, extra)
        same = min(own, match.common)
        if not (lease and len(lease.borrowed) and lease.prefix_len <= match.record.exact_len):
            same = min(same, match.record.exact_len)
        return _Row(self.store.windows.inherit(match.record, same), valid, extra)

    def _moves(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor, list[Span]]:
        """Sources and targets, and for each span how many of them are its."""
        assert chunk.admitted.match is not None
        assert chunk.turn.session is not None
        record, valid = chunk.admitted.match.record, self._rows[chunk.admitted].valid
        pieces = self._pieces(record, chunk.turn.session.key)
        pieces += [piece for piece, _ in self._sources[chunk.admitted]]
        places, count = np.full(record.length, -1), 0
        for start, slots in pieces:
            part = places[start : start + len(slots)]
            part[:], count = np.arange(count, count + len(part)), count + len(slots)
        wanted, spans = [places[span.source : span.source_end] for span in chunk.spans], []
        for span, own in zip(chunk.spans, wanted, strict=True):
            valid[(span.target + np.flatnonzero(own < 0)) // self.unit] = False
            if there := int(np.count_nonzero(own >= 0)):
                spans.append(dataclasses.replace(span, length=there))
        targets, index = self.translate(torch.cat(list(chunk.targets))), np.concatenate(wanted)
        found = upload(np.stack([index, np.arange(len(index))])[:, index >= 0], targets.device)
        held = torch.cat([targets[:0], *(slots for _, slots in pieces)])
        return held[found[0]], targets[found[1]], spans

    def _pieces(self, record: Record, owner: SessionKey) -> list[Piece]:
        """All of the record's window entries that are on the device."""
        pieces = [(start, slots) for start, *_, slots in window_nodes(self.tree, record, owner)]
        if windows := record.windows:
            slots = self.table.slots(np.concatenate([window.pages for window in windows]))
            parts = slots.split([len(window.pages) * self.unit for window in windows])
            pieces += zip((window.start for window in windows), parts, strict=True)
        return pieces

    def _hand_over(self, req: Req, admitted: Admitted, end: int, *, sliding: bool) -> Any:
        """Give the record the row's window entries up to `end`. Returns that part of the row."""
        kv, row, unit, ledger = req.kv, self._rows[admitted], self.unit, self.table.ledger
        start = max(compat.window_start(kv), kv.cache_protected_len)
        slots = self.tree.req_to_token_pool.req_to_token[kv.req_pool_idx, start : max(start, end)]
        if start >= end:
            return slots
        pages = self.table.adopt(self.translate(slots))
        valid, extra = np.ones((2, len(pages)), dtype=np.bool_)
        for flags, known in ((valid, row.valid), (extra, row.extra)):
            part = known[start // unit :][: len(pages)]
            flags[: len(part)] = part
        for spare in (True, False):
            for run in Span(0, 0, len(pages)).where(valid & ((extra & sliding) == spare)):
                own, at = pages[run.target : run.end], start + run.target * unit
                self.store.windows.append(row.windows, at, own, extra=spare)
        if sliding:
            ledger.unpin(pages)
            compat.set_window_start(kv, end)
        else:
            row.unpin.append(partial(ledger.unpin, pages))
        return slots
