"""Run Kimi Delta Attention in PyTorch, under the names and arguments of SGLang's Triton kernels.

It is GatedDeltaNet with a decay for each channel of a key.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from scr_sglang.cpu.linear_attention import CHUNK, delta_steps, unit_queries_and_keys


def chunk_kda(
    q: Tensor,  # [1, tokens, heads, size], as are `k`, `v` and `g`
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,  # [1, tokens, heads]
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    output_intermediate_states: bool,
    track_state: Tensor | None,  # For each row's state before the chunk that the next one names.
    track_chunk_idx: Tensor | None,
    **_: Any,
) -> Any:
    parts = *unit_queries_and_keys(q, k, v), v, *_gates(k, A_log, g, beta, dt_bias)
    inputs, outputs = [x[0].float().transpose(0, 1) for x in parts], []
    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial_state[initial_state_indices[row]].float()
        for index, first in enumerate(range(start, end, CHUNK)):
            if track_state is not None and track_chunk_idx is not None:
                track_state[row] = state if track_chunk_idx[row] == index else track_state[row]
            output, state = _chunk(state, *(x[:, first : min(first + CHUNK, end)] for x in inputs))
            outputs.append(output.transpose(0, 1))
        initial_state[initial_state_indices[row]] = state
    result = torch.cat(outputs)[None].to(v.dtype)
    return (result, None) if output_intermediate_states else result


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor, dt_bias: Tensor, k: Tensor, a: Tensor, b: Tensor, **others: Any
) -> Tensor:
    return delta_steps(*_gates(k, A_log, a, b, dt_bias), k=k, **others)


def _gates(k: Tensor, A_log: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log of each channel's decay, and the strength of each head's write."""
    steps = softplus(a.reshape(k.shape).float() + bias.view(k.shape[2:]))
    return -A_log.view(-1, 1).exp() * steps, b.reshape(*k.shape[:3], 1).float().sigmoid()


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    total = g.cumsum(1)
    # [heads, later token, earlier token, size]: the earlier key, as it has decayed by then.
    decayed = (total[:, :, None] - total[:, None]).clamp(max=0).exp() * k[:, None]
    overlap, scores = ((decayed @ x[..., None])[..., 0].tril() for x in (k, q))
    wanted = beta * (v - (total.exp() * k) @ state.mT)
    writes = torch.linalg.solve_triangular(beta * overlap, wanted, upper=False, unitriangular=True)
    output = (total.exp() * q) @ state.mT + scores @ writes
    return output, total[:, -1:].exp() * state + writes.mT @ decayed[:, -1]
