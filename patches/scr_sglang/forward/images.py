"""Embed only the images that lie in gaps, so that a reused one skips the encoder."""

from collections.abc import Callable
from typing import Any

from scr_sglang.forward.run import current

_COLUMNS = ("mm_inputs_list", "extend_prefix_lens", "extend_seq_lens")


def embed_gaps(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang takes one range for each row with media, so each gap becomes such a row."""
    if (running := current.get()) is not None and running.splice.rows_with_media:
        rows = list(zip(*(kwargs[name] for name in _COLUMNS), strict=True))
        gaps = [running.splice.gaps[row] for row in running.splice.rows_with_media]
        own = zip(rows, gaps, strict=False)  # Mixed chunk appends rows.
        rows[: len(gaps)] = [(row[0], a, b - a) for row, each in own for a, b in each]
        kwargs |= zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True)
    return original(*args, **kwargs)
