"""Cut a prepared prefill batch down to its gaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scr.spans import Gap, Span, gaps_within, spans_within, total_length
from scr_kernels import Moves
from scr_sglang.memory.pages import upload
from scr_sglang.memory.turn import Turn, turn_of
from scr_sglang.scheduler.planning import source_slots


@dataclass(eq=False, slots=True)
class Splice:
    """What a batch's forward pass does differently. Mixed chunk appends rows that it omits."""

    gaps: Sequence[Sequence[Gap]]  # Per row.
    positions: NDArray[np.int64]  # Per computed token.
    moves: Moves | None
    view: Any = None  # The batch as attention sees it, once it is known.


def shrink(_: None, batch: Any) -> None:
    turns = [turn_of(req) for req in batch.reqs]
    if any(turn and turn.lease for turn in turns):
        _take_spans(batch, turns)
    if batch.tree_cache.states:
        batch.tree_cache.states.snapshot_prompts(batch)


def _take_spans(batch: Any, turns: Sequence[Turn | None]) -> None:
    cache = batch.tree_cache
    spans: list[list[Span]] = [[] for _ in turns]
    sources = []
    for row, (req, turn) in enumerate(zip(batch.reqs, turns, strict=True)):
        if turn is None or turn.lease is None:
            continue
        spans[row] = spans_within(turn.lease.plan.spans, req.prefix_len, req.extend_end)
        sources += source_slots(cache, turn, spans[row])
        if not req.retracted_stain:
            req.cached_tokens += total_length(spans[row])
            req.cached_tokens_device += total_length(spans[row])
        if turn.prefilled:
            # Whoever is given these slots next writes to them in a later forward pass.
            superseded = turn.keeps and turn.lease.match.continues
            cache.store.release_sources(turn.lease, superseded=superseded)
            cache.unlock_sources(turn)
    if sources:
        cut(batch, spans, torch.cat(sources))


def cut(batch: Any, spans: Sequence[Sequence[Span]], sources: torch.Tensor) -> None:
    """Leave `spans`, per row, out of the batch: they will be relocated from `sources`."""
    rows = list(zip(batch.reqs, spans, strict=True))
    gaps = [gaps_within(own, req.prefix_len, req.extend_end) for req, own in rows]
    positions = np.concatenate([np.arange(*gap) for own in gaps for gap in own])
    computed = np.ones(batch.extend_num_tokens, dtype=np.bool_)
    offset = 0
    for req, own in rows:
        for span in own:
            computed[offset + span.target - req.prefix_len :][: span.length] = False
        offset += req.extend_end - req.prefix_len

    slots, kept = batch.out_cache_loc, np.flatnonzero(computed)
    moves = Moves(
        sources.to(torch.int64),
        slots[upload(np.flatnonzero(~computed), slots.device)].to(torch.int64),
        [span.length for own in spans for span in own],
        [span.shift for own in spans for span in own],
    )
    batch.out_cache_loc = slots[upload(kept, slots.device)]
    ids = batch.prefill_input_ids_cpu
    batch.prefill_input_ids_cpu = ids[: len(kept)].copy_(ids[torch.from_numpy(kept)])  # Pinned.
    if batch.replace_positions is not None:
        batch.replace_positions = upload(computed.cumsum() - 1, slots.device)[
            batch.replace_positions
        ]

    reused = [total_length(own) for own in spans]
    batch.extend_num_tokens = len(kept)
    batch.prefix_lens = [n + r for n, r in zip(batch.prefix_lens, reused, strict=True)]
    batch.extend_lens = [n - r for n, r in zip(batch.extend_lens, reused, strict=True)]
    batch.extend_logprob_start_lens = [
        n - r for n, r in zip(batch.extend_logprob_start_lens, reused, strict=True)
    ]
    if batch.mamba_track_mask is not None:  # Such a row's state never becomes a checkpoint.
        rows_tracked = zip(batch.mamba_prefill_track_mask_cpu, reused, strict=True)
        batch.mamba_prefill_track_mask_cpu = [mask and not r for mask, r in rows_tracked]
        batch.mamba_track_mask = upload(np.array(batch.mamba_prefill_track_mask_cpu), slots.device)
    batch.scr_splice = Splice(gaps, positions, moves)
