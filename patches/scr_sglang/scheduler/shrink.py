"""Cut a prepared prefill batch down to its gaps."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from scr.spans import Span, gaps_within, spans_within, total_length
from scr_kernels import Moves
from scr_sglang.forward.splice import Splice
from scr_sglang.memory.pages import upload, using
from scr_sglang.memory.turn import Turn, turn_of
from scr_sglang.scheduler.planning import source_slots


def shrink(_: None, batch: Any) -> None:
    cache, turns = batch.tree_cache, [turn_of(req) for req in batch.reqs]
    splice = _take_spans(batch, turns) if any(turn and turn.lease for turn in turns) else Splice()
    after = cache.states.snapshot_prompts(batch) if cache.states else []
    if splice.gaps or after:
        batch.scr_splice = dataclasses.replace(splice, after=after, replay=cache.replays)


def _take_spans(batch: Any, turns: Sequence[Turn | None]) -> Splice:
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
    return cut(batch, spans, torch.cat(sources)) if sources else Splice()


def cut(batch: Any, spans: Sequence[Sequence[Span]], sources: torch.Tensor) -> Splice:
    """Leave `spans`, per row, out of the batch: they will be relocated from `sources`."""
    slots, ids = batch.out_cache_loc, batch.prefill_input_ids_cpu
    gaps, parts, targets, offset = [], [], [], 0
    for req, own in zip(batch.reqs, spans, strict=True):
        origin = offset - req.prefix_len  # Of the row's positions, among the batch's tokens.
        gaps.append(gaps_within(own, req.prefix_len, req.extend_end))
        parts += [np.arange(origin + start, origin + end) for start, end in gaps[-1]]
        targets += [slots[origin + span.target : origin + span.end] for span in own]
        offset = origin + req.extend_end
    moves = Moves(
        sources.to(torch.int64),
        torch.cat(targets).to(torch.int64),
        [span.length for own in spans for span in own],
        [span.shift for own in spans for span in own],
    )
    kept = np.concatenate(parts)
    on_device = upload(kept, slots.device)
    batch.out_cache_loc = slots[on_device]
    batch.prefill_input_ids_cpu = ids[: len(kept)].copy_(ids[torch.from_numpy(kept)])  # Pinned.
    if batch.replace_positions is not None:
        batch.replace_positions = torch.searchsorted(on_device, batch.replace_positions)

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
    positions = np.concatenate([np.arange(*gap) for own in gaps for gap in own])
    relocate = partial(batch.tree_cache.relocate, moves)
    return Splice(gaps, positions, before=[using(relocate, moves.sources, moves.targets)])
