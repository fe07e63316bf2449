"""Embed only the images that lie in gaps, so that a reused one skips the encoder."""

from collections.abc import Callable
from typing import Any

from scr_sglang.forward.run import current


def embed_gaps(
    original: Callable[..., Any],
    *,
    mm_inputs_list: list[Any],
    extend_prefix_lens: list[int],
    extend_seq_lens: list[int],
    **kwargs: Any,
) -> Any:
    """SGLang takes one range for each row with media, so each gap becomes such a row."""
    rows = list(zip(mm_inputs_list, extend_prefix_lens, extend_seq_lens, strict=True))
    if (running := current.get()) is not None:
        gaps = [running.splice.gaps[row] for row in running.splice.rows_with_media]
        own = zip(mm_inputs_list, gaps, strict=False)  # Mixed chunk appends rows.
        rows[: len(gaps)] = [(media, a, b - a) for media, each in own for a, b in each]
    return original(
        mm_inputs_list=[media for media, _, _ in rows],
        extend_prefix_lens=[start for _, start, _ in rows],
        extend_seq_lens=[length for _, _, length in rows],
        **kwargs,
    )
