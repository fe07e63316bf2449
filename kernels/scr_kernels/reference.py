"""Relocate in plain PyTorch. The CPU runs this, and the Triton kernel is held to it."""

import torch

from scr_kernels.geometry import KVLayers, Moves, Rope, rotations


class TorchRelocator:
    def __init__(self, layers: KVLayers) -> None:
        self._layers = layers
        self._frequencies = layers.frequency_table(layers.max_pairs)

    def __call__(self, moves: Moves) -> None:
        """Write the targets' entries in every layer."""
        layers = self._layers
        lengths = torch.tensor(moves.lengths, dtype=torch.int64, device="cpu")
        # [tokens, ropes, 2, pairs]
        angles = rotations(self._frequencies, moves.shifts).repeat_interleave(lengths, dim=0)
        angles = angles.to(layers.device)
        for keys, values, rope in zip(layers.keys, layers.values, layers.ropes, strict=True):
            _put(values, moves.targets, values.index_select(0, moves.sources))
            moved = keys.index_select(0, moves.sources)
            if rope.pairs and any(moves.shifts):
                angle = angles[:, layers.distinct_ropes.index(rope), :, None, : rope.pairs]
                moved = _rotate(moved, rope, cos=angle[:, 0], sin=angle[:, 1])
            _put(keys, moves.targets, moved)


def _rotate(keys: torch.Tensor, rope: Rope, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate `keys`, which this may overwrite, in float32, and round once."""
    wide = keys.float()
    if rope.interleaved:
        x, y = wide[..., 0 : 2 * rope.pairs : 2], wide[..., 1 : 2 * rope.pairs : 2]
    else:
        x, y = wide[..., : rope.pairs], wide[..., rope.pairs : 2 * rope.pairs]
    x_sin = x * sin
    x.mul_(cos).addcmul_(y, sin, value=-1)
    torch.addcmul(x_sin, y, cos, out=y)
    if keys.dtype == torch.float8_e4m3fn:  # Saturate as a GPU does; PyTorch would give NaN.
        largest = torch.finfo(keys.dtype).max
        wide.clamp_(-largest, largest)
    return wide.to(keys.dtype)


def _put(buffer: torch.Tensor, slots: torch.Tensor, entries: torch.Tensor) -> None:
    if buffer.element_size() == 1:  # There is no index_copy_ for fp8.
        buffer, entries = buffer.view(torch.uint8), entries.view(torch.uint8)
    buffer.index_copy_(0, slots, entries)
