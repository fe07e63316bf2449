"""Relocate in plain PyTorch. The CPU runs this, and the Triton kernel is held to it."""

from collections.abc import Iterator

import torch

from scr_kernels.geometry import Anchor, KVLayers, Moves, Rope, rotations
from scr_kernels.overlap import as_words, carry_over

_TILE_BYTES = 1 << 20  # Of keys. On a CPU, a tile is read, rotated and written within the cache.

_Slots = torch.Tensor | slice
# Sources, targets, the angles unless they are 0, and an anchor.
_Tile = tuple[_Slots, _Slots, torch.Tensor | None, Anchor | None]


class TorchRelocator:
    def __init__(self, layers: KVLayers) -> None:
        self._layers = layers
        self._frequencies = layers.frequency_table(layers.max_pairs)

    def __call__(self, moves: Moves) -> None:
        """Write the targets' entries in every layer."""
        layers = self._layers
        tiles = list(self._tiles(carry_over(layers, moves) if moves.overlaps else moves))
        for layer, rope in enumerate(layers.ropes):
            values, keys = as_words(layers.values[layer]), as_words(layers.keys[layer])
            for sources, targets, angles, anchor in tiles:
                _write(values, targets, _read(values, sources, targets))
                moved = _read(keys, sources, targets)
                rotary = moved.view(layers.dtype)[..., : 2 * rope.pairs]
                if rope.pairs and anchor and layers.anchors is not None:
                    _exchange(rotary, layers.anchors[layer, ..., : 2 * rope.pairs], anchor)
                if rope.pairs and angles is not None:
                    cos, sin = angles[layers.distinct_ropes.index(rope), :, : rope.pairs]
                    _rotate(rotary, rope, cos, sin)
                _write(keys, targets, moved)

    def _tiles(self, moves: Moves) -> Iterator[_Tile]:
        layers, start = self._layers, 0
        size = max(_TILE_BYTES // (layers.heads * layers.key_size * 4), 1)
        angles = rotations(self._frequencies, moves.shifts).to(layers.device)
        for (length, shift, anchor), own in zip(moves.spans, angles, strict=True):
            for done in range(0, length, size):
                part = slice(start + done, start + min(done + size, length))
                place = anchor and anchor._replace(row=anchor.row + done)
                slots = _as_slices(moves.sources[part], moves.targets[part])
                yield *slots, own if shift else None, place
            start += length


def _as_slices(sources: torch.Tensor, targets: torch.Tensor) -> tuple[_Slots, _Slots]:
    """Consecutive slots are copied directly, where others are gathered and then scattered."""
    if bool((torch.stack([sources, targets]).diff() != 1).any()):
        return sources, targets
    source, target = int(sources[0]), int(targets[0])
    return slice(source, source + len(sources)), slice(target, target + len(targets))


def _read(buffer: torch.Tensor, sources: _Slots, targets: _Slots) -> torch.Tensor:
    if isinstance(sources, slice):
        return buffer[targets].copy_(buffer[sources])
    return buffer.index_select(0, sources)


def _write(buffer: torch.Tensor, targets: _Slots, rows: torch.Tensor) -> None:
    if not isinstance(targets, slice):  # Otherwise `_read` has put them there.
        buffer.index_copy_(0, targets, rows)


def _exchange(rotary: torch.Tensor, anchors: torch.Tensor, anchor: Anchor) -> None:
    rotary, anchors = rotary.view(torch.uint8), anchors.view(torch.uint8)
    rows = (anchor.row + torch.arange(len(rotary), device=anchors.device)) % len(anchors)
    if anchor.saves:
        anchors[rows] = rotary.to(anchors.device)
    else:
        rotary.copy_(anchors[rows])


def _rotate(rotary: torch.Tensor, rope: Rope, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Rotate in place, in float32, and round once."""
    wide = rotary.float()
    x, y = (wide[..., ::2], wide[..., 1::2]) if rope.interleaved else wide.chunk(2, -1)
    x_sin = x * sin
    x.mul_(cos).addcmul_(y, sin, value=-1)
    torch.addcmul(x_sin, y, cos, out=y)
    if rotary.dtype == torch.float8_e4m3fn:  # Saturate as a GPU does; PyTorch would give NaN.
        largest = torch.finfo(rotary.dtype).max
        wide.clamp_(-largest, largest)
    if wide is not rotary:
        rotary.copy_(wide)
