"""Make the relocators of a model's pools, and set aside the memory for their anchors."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from triton import knobs

from scr.planning.plan import MAX_MOVES, UNLIMITED_MOVES
from scr_kernels import KVLayers, Rope, TorchRelocator, TritonRelocator
from scr_sglang.capabilities import Relocator
from scr_sglang.scheduler import stages
from scr_sglang.scheduler.selfcheck.probe import EntryMover, Probe
from scr_sglang.sglang_types import PoolKind

_POOLS_OF_ANCHORS = 4  # A small pool needs no more, even with sessions in host memory.
_ALIGNED_ROWS = 16  # So each layer's anchors start on a 16-byte boundary.


def make_mover(probe: Probe, ropes: Sequence[Rope]) -> EntryMover:
    """`ropes` has one for each of the probe's layers."""
    pools: list[tuple[PoolKind, KVLayers]] = []
    remaining, target = iter(ropes), probe.models[0]
    for model in probe.models:
        parts = defaultdict(list)
        for sliding, keys, values in zip(model.sliding, model.keys, model.values, strict=True):
            kind = PoolKind.WINDOWS if sliding else PoolKind.ENTRIES
            parts[kind].append((keys, values, next(remaining)))
        pools += [(kind, KVLayers(*zip(*own, strict=True))) for kind, own in parts.items()]
    rotates = any(rope.pairs for rope in ropes[: len(target.layers)])  # No answer needs a draft.
    own_moves = MAX_MOVES[target.dtype] if rotates else UNLIMITED_MOVES
    max_moves, anchor_tokens = stages.least(probe.scheduler, own_moves), 0
    if max_moves < UNLIMITED_MOVES:
        anchor_tokens = _keep_anchors(probe, [layers for _, layers in pools])
    relocators = {
        pool.kind: tuple(_relocator(layers) for kind, layers in pools if kind is pool.kind)
        for pool in probe.cache.pools
    }
    return EntryMover(relocators, probe.windows, max_moves, anchor_tokens)


def _keep_anchors(probe: Probe, pools: Sequence[KVLayers]) -> int:
    """Return for how many tokens there is room. It is in host memory, which the kernel reaches."""
    cache, widths = probe.cache, [layers.anchor_bytes for layers in pools]
    rows = cache.settings.anchor_bytes(probe.models[0].dtype) // max(sum(widths), 1)
    rows = min(rows, _POOLS_OF_ANCHORS * cache.entries.table.allocator.size)
    rows = stages.least(probe.scheduler, rows)
    if rows := rows - rows % _ALIGNED_ROWS:
        pinned = pools[0].device.type == "cuda"  # PyTorch rounds each such block up, so take one.
        memory = torch.empty(rows * sum(widths), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        for layers, own in zip(pools, memory.split([rows * n for n in widths]), strict=True):
            layers.keep_anchors_in(own)
    return rows


def _relocator(layers: KVLayers) -> Relocator:
    triton_runs = layers.device.type == "cuda" or knobs.runtime.interpret
    return (TritonRelocator if triton_runs else TorchRelocator)(layers)
