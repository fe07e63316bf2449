"""Run Mamba2 in PyTorch, under the names and arguments of SGLang's Triton kernels.

A state is `[heads, head size, state size]`.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from scr_sglang.cpu.linear_attention import along_tree, keep_states


def mamba_chunk_scan_combined(
    x: Tensor,  # [1, tokens, heads, head size], as is `out`
    dt: Tensor,  # [1, tokens, heads]
    A: Tensor,
    B: Tensor,  # [1, tokens, groups, state size], as is `C`
    C: Tensor,
    *,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    track_end_locs: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the states before each chunk of the batch, after each sequence, and where tracked."""
    heads, tracked = x.shape[2], [] if track_end_locs is None else track_end_locs.tolist()
    steps = softplus(dt.float() + dt_bias)[..., None]
    parts = x.float() * steps, steps * A[:, None], _per_head(B, heads), _per_head(C, heads)
    inputs = [part[0].transpose(0, 1) for part in parts]
    grid, before, after = range(0, x.shape[1], chunk_size), {}, []
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = torch.zeros(*x.shape[2:], B.shape[-1])
        if initial_states is not None:
            state += initial_states[row]
        cuts = {start, end, *(cut for cut in (*grid, *tracked) if start < cut < end)}
        for first, last in pairwise(sorted(cuts)):
            before[first] = state
            output, state = _chunk(state, *(part[:, first:last] for part in inputs))
            out[0, first:last] = output.transpose(0, 1) + D[:, None] * x[0, first:last]
        after.append(state)

    def at(positions: Any) -> Tensor:
        return torch.stack([before[position] for position in positions])[None]

    return at(grid), torch.stack(after).to(state_dtype), at(tracked) if tracked else None


def selective_state_update(
    states: Tensor,
    x: Tensor,  # [requests, heads, head size], as is `dt`. With drafts, nodes come second in all.
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    **_: Any,
) -> None:
    if x.dim() == 3:
        x, dt, B, C, out = (each[:, None] for each in (x, dt, B, C, out))
    steps = softplus(dt.float() + dt_bias)[..., None]
    writes = steps * x[..., None] * _per_head(B, len(A))[..., None, :]

    def step(state: Tensor, node: int) -> Tensor:
        return state * (steps[:, node] * A).exp() + writes[:, node]

    found = along_tree(step, states[state_batch_indices], x.shape[1], retrieve_parent_token)
    drafts = intermediate_states_buffer, intermediate_state_indices
    keep_states(found, states, state_batch_indices, *drafts)
    out[:] = (found @ _per_head(C, len(A))[..., None])[..., 0] + D * x


def _per_head(by_group: Tensor, heads: int) -> Tensor:
    return by_group.float().repeat_interleave(heads // by_group.shape[2], dim=2)


def _chunk(state: Tensor, x: Tensor, g: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Each is `[heads, tokens, size]`, and `g` is the log of each token's decay."""
    total = g.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()  # From a column's token to a row's.
    output = total.exp() * (C @ state.mT) + (decay * (C @ B.mT)) @ x
    return output, total[:, -1:].exp() * state + x.mT @ (decay[:, -1, :, None] * B)
