"""Run GatedDeltaNet in PyTorch, under the names and arguments of SGLang's CPU kernels.

States are updated in place: the convolution's are `[slots, channels, width - 1]`, and the
recurrent ones `[slots, value heads, value size, key size]`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus

from scr_sglang.cpu.speculation import parents_of

CHUNK = 64  # SGLang expects the state before every chunk of this many tokens.


def causal_conv1d_fn_cpu(
    x: Tensor,  # [channels, tokens]
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    outputs, bounds = [], pairwise(query_start_loc.tolist())
    for (start, end), slot, known in zip(bounds, cache_indices, has_initial_state, strict=True):
        state = conv_states[slot].to(x.dtype)
        seen = torch.cat([state if known else torch.zeros_like(state), x[:, start:end]], dim=1)
        conv_states[slot] = seen[:, end - start :]
        outputs.append(conv1d(seen.to(weight.dtype), weight[:, None], bias, groups=len(x)))
    return silu(torch.cat(outputs, dim=1)).to(x.dtype)


def causal_conv1d_update_cpu(
    x: Tensor,  # [requests, channels]
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_state_indices: Tensor,
    **drafts: Any,
) -> Tensor:
    if drafts:
        return _convolve_drafts(x, conv_states[conv_state_indices], weight, bias, **drafts)
    seen = torch.cat([conv_states[conv_state_indices].to(x.dtype), x[..., None]], dim=2)
    conv_states[conv_state_indices] = seen[..., 1:].to(conv_states.dtype)
    return silu((seen * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


def chunk_gated_delta_rule_cpu(
    q: Tensor,  # [1, tokens, heads, size], as are `k` and `v`
    k: Tensor,
    v: Tensor,
    g: Tensor,  # [1, tokens, value heads], as is `beta`
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    **_: Any,
) -> tuple[Tensor, None, Tensor]:
    inputs = [x[0].float().transpose(0, 1) for x in (*unit_queries_and_keys(q, k, v), v, g, beta)]
    outputs, history = [], []
    for (start, end), slot in zip(
        pairwise(cu_seqlens.tolist()), initial_state_indices, strict=True
    ):
        state = initial_state[slot].to(torch.float32, copy=True)
        for first in range(start, end, CHUNK):
            history.append(state)
            output, state = _chunk(state, *(x[:, first : min(first + CHUNK, end)] for x in inputs))
            outputs.append(output.transpose(0, 1))
        initial_state[slot] = state
    return torch.cat(outputs)[None].to(v.dtype), None, torch.stack(history)[None]


def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log: Tensor, dt_bias: Tensor, a: Tensor, b: Tensor, **others: Any
) -> Tensor:
    g, beta = (gate[..., None] for gate in fused_gdn_gating_cpu(A_log, a, b, dt_bias))
    return delta_steps(g, beta, **others)


def delta_steps(
    g: Tensor,  # [1, tokens, value heads, 1 or key size]
    beta: Tensor,
    q: Tensor,  # [1, tokens, heads, size], as are `k` and `v`
    k: Tensor,
    v: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int = 1,  # Drafts per request.
    retrieve_parent_token: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Apply the delta rule for one token of each request, or for each of its drafts."""
    g, beta, queries, keys, values = (
        x[0, ..., None].unflatten(0, (-1, cache_steps))
        for x in (g, beta, *unit_queries_and_keys(q, k, v), v)
    )

    def step(state: Tensor, node: int) -> Tensor:
        state, key = state * g[:, node].exp().mT, keys[:, node]
        return state + beta[:, node] * (values[:, node] - state @ key) * key.mT

    slots = initial_state_indices[: len(g)]
    states = along_tree(step, initial_state_source[slots], cache_steps, retrieve_parent_token)
    drafts = intermediate_states_buffer, intermediate_state_indices
    keep_states(states, initial_state_source, slots, *drafts)
    return (states @ queries).flatten(0, 1)[None, ..., 0].to(v.dtype)


def keep_states(
    states: Tensor, pool: Tensor, slots: Tensor, by_draft: Tensor | None, rows: Tensor | None
) -> None:
    """A step's state goes to the pool. Those after drafts wait until one has been accepted."""
    if by_draft is None or rows is None:
        pool[slots] = states[:, 0].to(pool.dtype)
    else:
        by_draft[rows[: len(states)]] = states.to(pool.dtype)


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> Any:
    return (-A_log.float().exp() * softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def fused_qkvzba_split_reshape_cat_contiguous_cpu(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> Any:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_size + value_heads * value_size], dim=1)
    return qkv, z.reshape(-1, value_heads, value_size), *ba.chunk(2, dim=1)


def fused_qk_gemma_rmsnorm_cpu(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, size: int
) -> Any:
    pairs = (q, q_weight), (k, k_weight)
    return [(_normed(x.reshape(-1, size), eps) * (1 + w.float())).to(x.dtype) for x, w in pairs]


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    q_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, size: int, heads: int
) -> Any:
    q, gate = q_gate.reshape(-1, 2 * size).chunk(2, dim=1)
    return *fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, size), gate.contiguous()


def fused_sigmoid_mul_cpu(x: Tensor, gate: Tensor) -> None:
    x.mul_(gate.reshape(x.shape).sigmoid())


def fused_rmsnorm_gated_cpu(x: Tensor, weight: Tensor, z: Tensor, eps: float) -> Tensor:
    return (_normed(x, eps) * weight * silu(z.float())).to(x.dtype)


def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    opened = gate.float().sigmoid() if norm.activation == "sigmoid" else silu(gate.float())
    return torch.as_tensor(_normed(x, norm.eps) * norm.weight * opened, dtype=x.dtype)


def track_mamba_states_all_layers(
    conv: Tensor,
    recurrent: Tensor,
    slots: Tensor,
    mask: Tensor,
    targets: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    for pool in (conv, recurrent):
        pool[:, targets[mask]] = pool[:, slots[mask]]


def track_mamba_states_if_needed(conv: Tensor, recurrent: Tensor, *args: Any, **_: Any) -> None:
    track_mamba_states_all_layers(conv[None], recurrent[None], *args)


def scatter_mamba_states_after_mtp_verify(
    caches: Any,
    slots: Tensor,
    accepted: Tensor,
    tracking_slots: Tensor | None,
    tracked: Tensor | None,
    **_: Any,
) -> None:
    """Keep each request's state after the given node, unless that or its slot is -1."""
    saved = caches.intermediate_ssm, *caches.intermediate_conv_window
    for targets, nodes in ((slots, accepted), (tracking_slots, tracked)):
        if targets is not None and nodes is not None:
            (rows,) = ((nodes >= 0) & (targets >= 0)).nonzero(as_tuple=True)
            for pool, by_node in zip((caches.temporal, *caches.conv), saved, strict=True):
                pool[:, targets[rows]] = by_node[:, rows, nodes[rows]]


def _convolve_drafts(
    x: Tensor,  # [requests, channels, nodes]
    start: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    intermediate_conv_window: Tensor,
    intermediate_state_indices: Tensor,
    retrieve_next_token: Tensor | None,
    retrieve_next_sibling: Tensor,
    retrieve_parent_token: Tensor | None,  # Filled in here, for the delta rule.
) -> Tensor:
    if retrieve_parent_token is not None and retrieve_next_token is not None:
        retrieve_parent_token[:] = parents_of(retrieve_next_token, retrieve_next_sibling)

    def step(seen: Tensor, node: int) -> Tensor:
        return torch.cat([seen[..., -start.shape[2] :].to(x.dtype), x[..., node, None]], dim=2)

    seen = along_tree(step, start, x.shape[2], retrieve_parent_token)
    intermediate_conv_window[intermediate_state_indices] = seen[..., 1:].to(start.dtype)
    return silu((seen * weight).sum(-1) + (0 if bias is None else bias)).transpose(1, 2)


def along_tree(
    step: Callable[[Tensor, int], Tensor], start: Tensor, nodes: int, parents: Tensor | None
) -> Tensor:
    """Step each of `[requests, nodes, ...]` from its parent, or else from the node before."""
    states, rows = [step(start, 0)], torch.arange(len(start))
    for node in range(1, nodes):
        before = states[-1] if parents is None else torch.stack(states)[parents[:, node], rows]
        states.append(step(before, node))
    return torch.stack(states, dim=1)


def _normed(x: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps)


def unit_queries_and_keys(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return unit queries and keys, one for each value head, with the queries scaled."""
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return q * q.shape[-1] ** -0.5, k


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's write depends on the chunk's earlier ones, which is a triangular system."""
    total, beta = g.cumsum(1)[..., None], beta[..., None]
    decay = (total - total.mT).tril().exp().tril()  # From a column's token to a row's.
    wanted = beta * (v - total.exp() * (k @ state.mT))
    overlap = beta * decay * (k @ k.mT)
    writes = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    output = total.exp() * (q @ state.mT) + (decay * (q @ k.mT)) @ writes
    return output, total[:, -1:].exp() * state + writes.mT @ (decay[:, -1, :, None] * k)
