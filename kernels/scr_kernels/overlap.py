"""Make a move safe whose targets overlap its sources, in any order."""

from dataclasses import replace

import torch

from scr_kernels.geometry import KVLayers, Moves

SCRATCH_BYTES = 64 << 20


def carry_over(layers: KVLayers, moves: Moves) -> Moves:
    """Copy the entries as they are, and return the move that rotates them where they now lie.

    The host does not know the slots, so it cannot order the copies. Instead, all tokens are read
    before any is written, for as many columns at a time as fit into the scratch memory.
    """
    for buffer in (*layers.keys, *layers.values):
        words = as_words(buffer)
        column = len(moves.sources) * layers.heads * words.element_size()
        for part in words.split(max(SCRATCH_BYTES // max(column, 1), 1), dim=2):
            part[moves.targets] = part[moves.sources]
    return replace(moves, sources=moves.targets, overlaps=False)


def as_words(buffer: torch.Tensor) -> torch.Tensor:
    """Return a view in 16-byte elements if it fits. Indexing goes one by one, and takes no fp8."""
    counts = buffer.shape[2], buffer.stride(1), int(buffer.storage_offset())
    whole = all(count * buffer.element_size() % 16 == 0 for count in counts)
    return buffer.view(torch.complex128 if whole else torch.uint8)
