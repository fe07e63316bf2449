"""Cut a prepared prefill batch down to its gaps, and have the pools stage their transfers."""

import dataclasses
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from scr.spans import Span, gaps_within, spans_within, total_length, without_position
from scr_sglang.forward.splice import Splice
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.component import Chunk
from scr_sglang.memory.pages import upload
from scr_sglang.memory.transfers import Transfers
from scr_sglang.request.state import reservation_of
from scr_sglang.sglang_types import Batch


def shrink(_: None, batch: Batch) -> None:
    cache, chunks, spans, offset = cache_of(batch), [], [], 0
    for req in batch.reqs:
        origin = offset - req.prefix_len
        own: list[Span] = []
        if reservation := reservation_of(req):
            own = spans_within(reservation.plan.spans, req.prefix_len, req.extend_end)
            targets = [batch.out_cache_loc[origin + s.target : origin + s.end] for s in own]
            chunks.append(Chunk(reservation, own, targets))
        spans.append(own)
        offset = origin + req.extend_end
    if not chunks:
        return

    transfers = Transfers(cache.capabilities.relocators)
    for pool in reversed(cache.pools):  # Entries first: taking a snapshot may evict.
        pool.stage(chunks, transfers)
    for chunk in chunks:
        _staged(chunk)
    # A pass needs a token of each row. One that is all span may lack that token's window, so what
    # the pass computes for it goes to the slot of padding.
    idle = [n for n, own in enumerate(spans) if total_length(own) == batch.extend_lens[n]]
    for row in idle:
        spans[row] = without_position(spans[row], batch.reqs[row].extend_end - 1)
    splice = cut(batch, spans) if idle or any(spans) else Splice()
    if cache.flops and cache.flops.absorbed_extra and not idle and _only_prefixes(batch, splice):
        splice = Splice()  # So an append is not forced onto latent attention's absorbed path.
    for row in idle:
        batch.out_cache_loc[sum(batch.extend_lens[:row])].zero_()
    batch.scr_splice = dataclasses.replace(
        splice,
        before=transfers.before,
        after=transfers.after,
        moved=transfers.moved,
        replay=cache.capabilities.replays_graphs,
    )


def _only_prefixes(batch: Batch, splice: Splice) -> bool:
    """Return whether each row has one gap at its end, as after an ordinary prefix hit."""
    rows = zip(batch.reqs, splice.gaps, strict=False)
    return all(gaps[0][1] == req.extend_end for req, gaps in rows)


def _staged(chunk: Chunk) -> None:
    reservation, req = chunk.reservation, chunk.reservation.req
    if not req.retracted_stain:
        req.cached_tokens += total_length(chunk.spans)
        req.cached_tokens_device += total_length(chunk.spans)
    if reservation.prefilled and reservation.request:
        reservation.unpin()  # Whoever gets the sources' slots next writes to them in a later pass.
        reservation.request.prefilled(reservation.match)


def cut(batch: Batch, spans: Sequence[Sequence[Span]]) -> Splice:
    """Leave `spans`, per row, out of the batch."""
    slots, ids = batch.out_cache_loc, batch.prefill_input_ids_cpu
    gaps, parts, offset = [], [], 0
    ends: list[int] = []  # Among the batch's tokens: those that a span follows.
    for req, own in zip(batch.reqs, spans, strict=True):
        origin = offset - req.prefix_len  # Of the row's positions, among the batch's tokens.
        gaps.append(gaps_within(own, req.prefix_len, req.extend_end))
        parts += [np.arange(origin + start, origin + end) for start, end in gaps[-1]]
        ends += [origin + end - 1 for _, end in gaps[-1] if end < req.extend_end]
        offset = origin + req.extend_end
    kept = np.concatenate(parts)
    after = ids.numpy()[1:][ends].clip(max=batch.model_config.vocab_size - 1)  # As for any image.
    following = np.stack([np.searchsorted(kept, ends), after], dtype=np.int64)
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
    media = [row for row, req in enumerate(batch.reqs) if req.multimodal_inputs is not None]
    starts, axes = [0, *accumulate(batch.extend_lens)], []
    for row in (row for row in media if spans[row]):
        known = batch.reqs[row].multimodal_inputs.mrope_positions.cpu().numpy()
        axes.append((starts[row], known[:, positions[starts[row] : starts[row + 1]]]))
    return Splice(gaps, positions, following, media, axes)
