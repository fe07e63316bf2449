"""One launch of this Triton kernel moves every span of a batch in every layer."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from scr_kernels.geometry import KVLayers, Moves, rotations
from scr_kernels.overlap import carry_over

NUM_WARPS = 4
_TILE_BYTES = 8192  # Of keys, per program: four 16-byte accesses for each thread.
# A rotation commutes with an fp8 cache's scalar scale, so the kernel need not know it.
_FP8_MAX = tl.constexpr(448.0)
_PLAIN, _SAVES, _READS = (tl.constexpr(use) for use in range(3))  # A span's use of the anchors.
_TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
}


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    """Return float32. Bytes are e4m3, whose bits are those of a float16 256 times smaller."""
    if stored.dtype.is_uint8():
        bits = stored.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        return stored.to(tl.float32)


@triton.jit
def _narrow(wide: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `DTYPE`. fp8 saturates."""
    if DTYPE.is_uint8():
        size = tl.minimum(tl.abs(wide), _FP8_MAX)
        # A sum with 2**20 times a number's power of two keeps three of its bits after the first.
        # Below 2**-6, e4m3 has the steps of that power.
        power = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        large = ((power + 20) << 23).to(tl.float32, bitcast=True)
        half = (((size + large) - large) * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True)
        return ((half >> 7) | tl.where(wide < 0, 0x80, 0)).to(tl.uint8)
    elif DTYPE.is_fp8():
        return tl.clamp(wide, -_FP8_MAX, _FP8_MAX).to(DTYPE)
    else:
        return wide.to(DTYPE)


@triton.jit(do_not_specialize=["spans"])
def relocate_kernel(
    layer_table: tl.tensor,  # [layers, 6] int64: keys, values, pairs, interleaved, rope, anchors
    span_table: tl.tensor,  # [spans, 5] int64: first tile, first row, end row, use, first anchor
    sources: tl.tensor,  # [tokens] int64
    targets: tl.tensor,  # [tokens] int64
    angles: tl.tensor,  # [spans, ROPES, 2, PAIR_BLOCK] float32: cosines, then sines
    spans: tl.tensor,  # int32
    DTYPE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,  # From one row to the next, as is VALUE_STRIDE.
    VALUE_STRIDE: tl.constexpr,
    ROPES: tl.constexpr,
    PAIR_MULTIPLE: tl.constexpr,  # Divides every layer's number of pairs.
    ROWS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ANCHOR_ROWS: tl.constexpr,  # Tokens times heads, or 0 if the pool has no anchors.
    ANCHOR_SIZE: tl.constexpr,
) -> None:
    # A row is one head of one token. A program moves a tile: ROWS rows of one span in one layer.
    tile = tl.program_id(0)
    span, beyond = tile * 0, spans
    while span + 1 < beyond:  # Find the last span that starts by this tile.
        middle = (span + beyond) // 2
        started = tl.load(span_table + middle * 5) <= tile
        span, beyond = tl.where(started, middle, span), tl.where(started, beyond, middle)
    bounds = span_table + span * 5
    layer = layer_table + tl.program_id(1) * 6
    keys = tl.multiple_of(tl.load(layer).to(tl.pointer_type(DTYPE)), 16)
    values = tl.multiple_of(tl.load(layer + 1).to(tl.pointer_type(DTYPE)), 16)
    pairs = tl.multiple_of(tl.load(layer + 2).to(tl.int32), PAIR_MULTIPLE)

    rows = tl.load(bounds + 1) + (tile - tl.load(bounds)) * ROWS + tl.arange(0, ROWS)
    live = rows < tl.load(bounds + 2)
    token, head = rows // HEADS, rows % HEADS
    source = (tl.load(sources + token, mask=live, other=0) * HEADS + head)[:, None]
    target = (tl.load(targets + token, mask=live, other=0) * HEADS + head)[:, None]
    live = live[:, None]

    column = tl.arange(0, VALUE_BLOCK)[None, :]
    value_mask = live & (source != target) & (column < VALUE_SIZE)
    value = tl.load(values + source * VALUE_STRIDE + column, mask=value_mask)
    tl.store(values + target * VALUE_STRIDE + column, value, mask=value_mask)

    old, new = keys + source * KEY_STRIDE, keys + target * KEY_STRIDE
    if 2 * pairs < KEY_SIZE:
        rest = tl.arange(0, KEY_BLOCK)[None, :]
        rest_mask = live & (rest >= 2 * pairs) & (rest < KEY_SIZE)
        tl.store(new + rest, tl.load(old + rest, mask=rest_mask), mask=rest_mask)

    if ANCHOR_ROWS:
        use, row = tl.load(bounds + 3), tl.load(bounds + 4) + rows - tl.load(bounds + 1)
        anchors = tl.multiple_of(tl.load(layer + 5).to(tl.pointer_type(DTYPE)), 16)
        anchors += (row % ANCHOR_ROWS)[:, None] * ANCHOR_SIZE
        if use == _SAVES:
            rotary = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
            rotary_mask = live & (rotary < 2 * pairs)
            tl.store(anchors + rotary, tl.load(old + rotary, mask=rotary_mask), mask=rotary_mask)
        if use == _READS:
            old = anchors

    # A target may be its own source, so a barrier lets no thread write before all have read.
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    angle = angles + (span * ROPES + tl.load(layer + 4)) * (2 * PAIR_BLOCK)
    cos, sin = tl.load(angle + pair), tl.load(angle + PAIR_BLOCK + pair)
    if tl.load(layer + 3) != 0:
        both = tl.arange(0, 2 * PAIR_BLOCK)[None, :]
        both_mask = live & (both < 2 * pairs)
        key = _widen(tl.load(old + both, mask=both_mask))
        even, odd = tl.split(tl.reshape(key, (ROWS, PAIR_BLOCK, 2)))
        rotated = tl.join(even * cos - odd * sin, odd * cos + even * sin)
        key = tl.reshape(rotated, (ROWS, 2 * PAIR_BLOCK))
        tl.debug_barrier()
        tl.store(new + both, _narrow(key, DTYPE), mask=both_mask)
    else:
        half_mask = live & (pair < pairs)
        low = _widen(tl.load(old + pair, mask=half_mask))
        high = _widen(tl.load(old + pairs + pair, mask=half_mask))
        low, high = low * cos - high * sin, high * cos + low * sin
        tl.debug_barrier()
        tl.store(new + pair, _narrow(low, DTYPE), mask=half_mask)
        tl.store(new + pairs + pair, _narrow(high, DTYPE), mask=half_mask)


def converts_fp8(device: torch.device) -> bool:
    """Return whether Triton has e4m3 on the device. Elsewhere the kernel converts the bytes."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def kernel_constants(layers: KVLayers) -> dict[str, Any]:
    """Return the compile-time arguments. They depend on the pool alone, so it compiles once."""
    key_block = triton.next_power_of_2(layers.key_size)
    pair_block = triton.next_power_of_2(max(layers.max_pairs, 1))
    # With partial rotary, more rows keep the narrow rotated part 16 bytes wide per thread.
    tile_width = key_block if 4 * pair_block >= key_block else key_block // 2
    # A latent is much wider than its rotary key, and its tile must fit in the registers.
    tile_width = max(tile_width, triton.next_power_of_2(layers.value_size) // 4)
    as_bytes = layers.dtype == torch.float8_e4m3fn and not converts_fp8(layers.device)
    return {
        "DTYPE": tl.uint8 if as_bytes else _TRITON_DTYPES[layers.dtype],
        "HEADS": layers.heads,
        "KEY_SIZE": layers.key_size,
        "VALUE_SIZE": layers.value_size,
        "KEY_STRIDE": layers.keys[0].stride(1),
        "VALUE_STRIDE": layers.values[0].stride(1),
        "ROPES": len(layers.distinct_ropes),
        "PAIR_MULTIPLE": math.gcd(16, *(rope.pairs for rope in layers.ropes)),
        "ROWS": max(1, _TILE_BYTES // (tile_width * layers.dtype.itemsize)),
        "PAIR_BLOCK": pair_block,
        "KEY_BLOCK": key_block,
        "VALUE_BLOCK": triton.next_power_of_2(layers.value_size),
        "ANCHOR_ROWS": 0 if layers.anchors is None else layers.anchors.shape[1] * layers.heads,
        "ANCHOR_SIZE": 2 * layers.max_pairs,
    }


class TritonRelocator:
    """It launches the kernel on the current stream, without waiting for the device.

    The host's work grows with the spans, and not with their tokens.
    """

    def __init__(self, layers: KVLayers) -> None:
        anchors = layers.keys if layers.anchors is None else layers.anchors.unbind()
        if any(buffer.data_ptr() % 16 for buffer in (*layers.keys, *layers.values, *anchors)):
            raise ValueError("every layer's buffers must start on a 16-byte boundary")
        self._layers = layers
        self._constants = kernel_constants(layers)
        self._frequencies = layers.frequency_table(self._constants["PAIR_BLOCK"])
        rope_index = layers.distinct_ropes.index
        rows = [
            [k.data_ptr(), v.data_ptr(), r.pairs, r.interleaved, rope_index(r), a.data_ptr()]
            for k, v, r, a in zip(layers.keys, layers.values, layers.ropes, anchors, strict=True)
        ]
        self._layer_table = torch.tensor(rows, dtype=torch.int64, device=layers.device)

    def __call__(self, moves: Moves) -> None:
        """Write the targets' entries in every layer."""
        if not len(moves.sources):
            return
        if moves.overlaps:
            moves = carry_over(self._layers, moves)
        table, tiles, rows, heads = [], 0, 0, self._layers.heads
        for length, _, anchor in moves.spans:
            count, use = length * heads, (_SAVES if anchor.saves else _READS) if anchor else _PLAIN
            table.append(
                (tiles, rows, rows + count, use.value, anchor.row * heads if anchor else 0)
            )
            tiles, rows = tiles + triton.cdiv(count, self._constants["ROWS"]), rows + count
        relocate_kernel[tiles, len(self._layer_table)](
            self._layer_table,
            self._upload(torch.tensor(table, dtype=torch.int64, device="cpu")),
            moves.sources,
            moves.targets,
            self._upload(rotations(self._frequencies, moves.shifts)),
            len(table),
            **self._constants,
            num_warps=NUM_WARPS,
        )

    def _upload(self, table: torch.Tensor) -> torch.Tensor:
        device = self._layers.device
        return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
