"""Attend on a CPU, at a cost that follows the number of queries.

SGLang's `torch_native` pads the queries to the whole sequence, so that no cache saves it work.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch.nn.functional import pad, scaled_dot_product_attention

from scr.spans import Gap

# Unlike the public function, this also returns the log of each softmax's denominator.
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class CpuAttention(TorchNativeAttnBackend):
    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        if getattr(model_runner.model_config.hf_text_config, "attn_logit_softcapping", None):
            raise ValueError("The portable CPU mode does not support attention logit capping.")
        self.rows: list[tuple[torch.Tensor, list[Gap]]] = []
        self._chunk: int | None = model_runner.attention_chunk_size
        # While drafts are verified, these are their ancestors.
        self._trees: Sequence[torch.Tensor] | None = None

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """Return the length of the rows with which SGLang pads a batch."""
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Find each row's slots, and the positions whose queries attend to them."""
        super().init_forward_metadata(forward_batch)
        ends = forward_batch.seq_lens.tolist()
        starts = forward_batch.extend_prefix_lens_cpu or [end - 1 for end in ends]
        self._trees = None
        if forward_batch.forward_mode.is_target_verify():
            nodes = forward_batch.spec_info.draft_token_num
            starts, ends = ends, [end + nodes for end in ends]
            self._trees = _trees(forward_batch, ends)
        sequences = zip(forward_batch.req_pool_indices.tolist(), starts, ends, strict=True)
        self.rows = []
        for row, group in groupby(sequences, key=lambda sequence: sequence[0]):
            queries = [(start, end) for _, start, end in group]
            slots = self.req_to_token_pool.req_to_token[row, : queries[-1][1]]
            self.rows.append((slots, queries))

    def forward_extend(self, q: Any, k: Any, v: Any, layer: Any, *args: Any, **kw: Any) -> Any:
        self._layer, self._sinks = layer, kw.pop("sinks", None)
        return super().forward_extend(q, k, v, layer, *args, **kw)

    def forward_decode(self, q: Any, k: Any, v: Any, layer: Any, *args: Any, **kw: Any) -> Any:
        self._layer, self._sinks = layer, kw.pop("sinks", None)
        return super().forward_decode(q, k, v, layer, *args, **kw)

    def _run_sdpa_forward_extend(
        self,
        query: torch.Tensor,  # [tokens, heads, size], as is `output`
        output: torch.Tensor,
        k_cache: torch.Tensor,  # [slots, KV heads, size], as is `v_cache`
        v_cache: torch.Tensor,
        *_: Any,
        scaling: float,
        sliding_window_size: int | None = None,
        **__: Any,
    ) -> torch.Tensor:
        window = sliding_window_size if sliding_window_size and sliding_window_size > 0 else None
        pool, done = self.token_to_kv_pool, 0
        mapped = self.use_sliding_window_kv_pool and pool.layers_mapping[self._layer.layer_id][1]
        chunk = self._chunk if self._layer.use_irope else None
        for row, (slots, queries) in enumerate(self.rows):
            tree = None if self._trees is None else self._trees[row]
            own = pool.translate_loc_from_full_to_swa(slots) if mapped else slots
            keys, values = (_gather(cache, own, query.dtype) for cache in (k_cache, v_cache))
            for start, end in _within_chunks(queries, chunk) if chunk else queries:
                part = slice(done, done + end - start)
                first = 0 if window is None else max(start - window, 0)
                first = start // chunk * chunk if chunk else first
                seen = keys[:, :, first:end], values[:, :, first:end]
                output[part] = _attend(query[part], *seen, scaling, window, tree, self._sinks)
                done = part.stop
        return output

    _run_sdpa_forward_decode = _run_sdpa_forward_extend


class CpuDraftSteps:
    """This has a backend for each of a draft's decoding steps, in which a branch is a sequence."""

    def __init__(self, model_runner: Any, branches: int, steps: int) -> None:
        self.attn_backends = [CpuAttention(model_runner) for _ in range(steps - 1)]
        self._table, self._shape = model_runner.req_to_token_pool.req_to_token, (branches, steps)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        rows = zip(forward_batch.req_pool_indices, forward_batch.seq_lens.tolist(), strict=True)
        drafted = forward_batch.out_cache_loc.view(-1, *self._shape)
        branches = [
            (torch.cat([self._table[row, :length], branch]), length)
            for (row, length), own in zip(rows, drafted, strict=True)
            for branch in own
        ]
        for step, backend in enumerate(self.attn_backends):
            backend.rows = [(slots, [(n + step, n + step + 1)]) for slots, n in branches]


def _trees(forward_batch: Any, ends: list[int]) -> list[torch.Tensor]:
    """Only the masks for Gemma 4's assistant also have a column for each token of the prefix."""
    mask, nodes = forward_batch.spec_info.custom_mask, forward_batch.spec_info.draft_token_num
    widths = ends if forward_batch.spec_algorithm.is_frozen_kv_mtp() else [nodes] * len(ends)
    rows = mask.flatten()[: nodes * sum(widths)].split([nodes * width for width in widths])
    return [row.view(nodes, -1)[:, -nodes:] for row in rows]


def _within_chunks(queries: list[Gap], chunk: int) -> Iterator[Gap]:
    for start, end in queries:
        yield from pairwise([start, *range(start // chunk * chunk + chunk, end, chunk), end])


def _gather(cache: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return `[1, KV heads, tokens, size]`."""
    return cache.index_select(0, slots).to(dtype).transpose(0, 1)[None]


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    window: int | None,
    tree: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attend causally at the last `len(query)` positions, and return `[tokens, heads, size]`."""
    count, heads, size = query.shape
    kv_heads, prefix = keys.shape[1], keys.shape[2] - count
    if count == 1 and sinks is None:  # Heads that share keys become one longer query.
        grouped = query.view(1, kv_heads, -1, size)
        return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(
            1, heads, -1
        )

    query = query.transpose(0, 1)[None]
    if window is not None or tree is not None or sinks is not None or values.shape[-1] != size:
        mask = torch.ones(count, prefix + count, dtype=torch.bool).tril(prefix)
        depths = torch.arange(count)
        if tree is not None:
            mask[:, prefix:], depths = tree, tree.sum(1) - 1
        if window is not None:
            mask &= torch.cat([torch.arange(-prefix, 0), depths]) >= depths[:, None] - window
        if sinks is not None:  # A sink is one more entry, of zeros, with its own score.
            scores = torch.where(mask, 0, -torch.inf).expand(heads, -1, -1)
            mask = torch.cat([scores, sinks[:, None, None].expand(-1, count, 1)], 2).to(query.dtype)
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
        out = scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)

    # A mask would slow the kernel, so attend to the new tokens and to the prefix apart.
    new = keys[:, :, prefix:], values[:, :, prefix:]
    out, weight = _flash_attention(query, *new, is_causal=True, scale=scale)
    if prefix:
        grouped = query.reshape(1, kv_heads, -1, size)
        old = keys[:, :, :prefix], values[:, :, :prefix]
        old_out, old_weight = _flash_attention(grouped, *old, scale=scale)
        share = torch.sigmoid(old_weight.reshape(weight.shape) - weight)[..., None]
        out = out.lerp(old_out.reshape(out.shape), share.to(out.dtype))
    return out[0].transpose(0, 1)
