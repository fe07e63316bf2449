"""Describe what is moved, and the angles by which its keys rotate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class Rope:
    """In a layer's rotary embedding, pair `i` of a key rotates by `position * frequencies[i]`.

    The pair is dimensions `(2i, 2i + 1)` if `interleaved`, else `(i, i + pairs)`. Dimensions
    from `2 * pairs` on do not rotate, so `Rope()` describes a layer without RoPE.
    """

    frequencies: tuple[float, ...] = ()
    interleaved: bool = False

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


class Anchor(NamedTuple):
    """A span's rotary columns are kept in the pool's `anchors`, from `row` on and around the end.

    A span that `saves` writes its sources' there. Any other is rotated from there, and not from
    its sources, so that roundings do not add up.
    """

    row: int
    saves: bool


@dataclass(frozen=True, slots=True)
class Moves:
    """The spans to move lie end to end. Span `i` has `lengths[i]` tokens and moves by `shifts[i]`.

    No slot may be a target twice. Unless the move `overlaps`, a slot may be both a source and a
    target only of one and the same token. No row of the anchors may be both saved and read.
    """

    sources: torch.Tensor  # [tokens] int64 slots, on the pool's device
    targets: torch.Tensor  # [tokens] int64 slots, on the pool's device
    lengths: Sequence[int]
    shifts: Sequence[int]
    anchors: Sequence[Anchor | None] = ()  # Per span, if any has one.
    overlaps: bool = False

    @property
    def spans(self) -> list[tuple[int, int, Anchor | None]]:
        """Return each span's length, shift and anchor."""
        anchors = self.anchors or [None] * len(self.lengths)
        return list(zip(self.lengths, self.shifts, anchors, strict=True))

    def __post_init__(self) -> None:
        if len(self.lengths) != len(self.shifts):
            raise ValueError(f"{len(self.lengths)} lengths but {len(self.shifts)} shifts")
        tokens = sum(self.lengths)
        for name, slots in (("sources", self.sources), ("targets", self.targets)):
            if slots.shape != (tokens,) or slots.dtype != torch.int64 or not slots.is_contiguous():
                raise ValueError(
                    f"{name} must be {tokens} contiguous int64 slots, "
                    f"not {slots.dtype} of shape {tuple(slots.shape)}"
                )


class KVLayers:
    """A KV pool has, per layer, keys and values of shape `[slots, heads, size]`.

    Each is contiguous, or a range of columns of a contiguous tensor. So a latent cache passes
    its rotary columns as the keys and the others as the values.
    """

    # `[layers, rows, heads, 2 * max_pairs]`. For a GPU, they may be in pinned host memory.
    anchors: torch.Tensor | None = None

    def __init__(
        self, keys: Sequence[torch.Tensor], values: Sequence[torch.Tensor], ropes: Sequence[Rope]
    ) -> None:
        if not len(keys) == len(values) == len(ropes) > 0:
            raise ValueError("every layer needs keys, values and a Rope")
        self.keys, self.values, self.ropes = keys, values, ropes
        self.dtype, self.device = keys[0].dtype, keys[0].device
        if self.dtype not in DTYPES:
            raise ValueError(f"cannot relocate entries of dtype {self.dtype}")
        for buffers in (keys, values):
            for buffer in buffers:
                if (
                    buffer.dim() != 3
                    or buffer.stride()
                    != (buffer.shape[1] * buffers[0].stride(1), buffers[0].stride(1), 1)
                    or buffer.shape != (*keys[0].shape[:2], buffers[0].shape[2])
                    or (buffer.dtype, buffer.device) != (self.dtype, self.device)
                ):
                    raise ValueError(
                        "layers must be [slots, heads, size] with contiguous rows, of one shape, "
                        f"dtype and device; one is {buffer.dtype} {tuple(buffer.shape)} "
                        f"with strides {buffer.stride()} on {buffer.device}"
                    )
        _, self.heads, self.key_size = keys[0].shape
        self.value_size = values[0].shape[2]
        self.distinct_ropes = list(dict.fromkeys(ropes))
        self.max_pairs = max(rope.pairs for rope in ropes)
        if 2 * self.max_pairs > self.key_size:
            raise ValueError(f"{self.max_pairs} rotary pairs exceed keys of size {self.key_size}")

    @property
    def anchor_bytes(self) -> int:
        """Return what one row of anchors takes, over all layers."""
        return len(self.keys) * self.heads * 2 * self.max_pairs * self.dtype.itemsize

    def keep_anchors_in(self, memory: torch.Tensor) -> None:
        """Take these bytes, a whole number of rows. Do so before a relocator is made."""
        if len(memory):
            shape = len(self.keys), -1, self.heads, 2 * self.max_pairs
            self.anchors = memory.view(self.dtype).view(shape)

    def frequency_table(self, width: int) -> torch.Tensor:
        """Return `[distinct ropes, width]` float64 on the host, padded with zeros."""
        rows = [rope.frequencies + (0.0,) * (width - rope.pairs) for rope in self.distinct_ropes]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")


def rotations(frequencies: torch.Tensor, shifts: Sequence[int]) -> torch.Tensor:
    """Return cosines and sines as `[spans, ropes, 2, width]` float32, for a `frequency_table`.

    Angles are float64, since float32 is off by about 0.01 rad at a shift of 128K. The magnitude
    is 1 whatever the model's attention scaling: cached keys already carry that.
    """
    angles = torch.tensor(shifts, dtype=torch.float64, device="cpu")[:, None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=2).float()
