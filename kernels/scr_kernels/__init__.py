"""Move KV entries between slots: copy the values, rotate the keys. Needs only torch and triton."""

from scr_kernels.geometry import Anchor, KVLayers, Moves, Rope
from scr_kernels.reference import TorchRelocator
from scr_kernels.relocate import TritonRelocator

__all__ = ["Anchor", "KVLayers", "Moves", "Rope", "TorchRelocator", "TritonRelocator"]
