"""The self-check proves these things of a model on its device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scr_kernels import Moves
from scr_sglang.sglang_types import PoolKind

Relocator = Callable[[Moves], None]
Relocators = Mapping[PoolKind, Sequence[Relocator]]  # Per pool: the target's, and a draft's.


@dataclass(frozen=True, slots=True)
class Capabilities:
    relocators: Relocators
    max_moves: int  # After so many roundings a key is computed again,
    anchor_tokens: int = 0  # unless it is among the last so many that have got an anchor.
    replays_graphs: bool = False  # A batch with gaps may replay the prefill graph.
    reuses_images: bool = False
