"""A splice says what a batch's forward pass does differently."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scr.spans import Gap
from scr_sglang.memory.transfers import Moved, Transfer


def drafts_entries(algorithm: Any) -> bool:
    """Return whether a draft has entries of its own. Gemma 4's assistant reads the target's."""
    return bool(algorithm.is_eagle() and not algorithm.is_frozen_kv_mtp())


@dataclass(frozen=True, slots=True)
class Splice:
    """It is `batch.scr_splice` until the batch's prefill has run, and a draft's after it.

    `gaps` is empty if no row has a span. Mixed chunk appends rows that it omits.
    """

    gaps: Sequence[Sequence[Gap]] = ()  # Per row.
    positions: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    # For a draft. Two rows: each computed token that a span follows, and the span's first token.
    following: NDArray[np.int64] = field(default_factory=lambda: np.empty((2, 0), dtype=np.int64))
    rows_with_media: Sequence[int] = ()
    # For each of those that has spans: where it starts among the tokens, and its mRoPE positions.
    axes: Sequence[tuple[int, NDArray[np.int64]]] = ()
    before: Sequence[Transfer] = ()  # The pools' transfers, on either side of the pass.
    after: Sequence[Transfer] = ()
    moved: Moved | None = None
    replay: bool = False  # Whether it may replay a prefill graph.
    # Whether the logits must outlast the draft's pass, whose graph writes to the same buffer.
    keeps_logits: bool = False
