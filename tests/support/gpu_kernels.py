"""PyTorch in place of the GPU attention kernels. Each reads only what the kernel documents."""

from itertools import pairwise

import torch


def attend(q, k, v, scale, causal=True, window=-1, sinks=None, seen=None):
    """`[tokens, heads, size]`; the mask is aligned to the last key. Also returns the LSE."""
    q = q.float()  # Beside an fp8 cache, some backends round the queries to it too.
    if causal and seen is None and len(q) > 256:  # In parts, which skip the keys ahead of them.
        ends = [*range(256, len(q), 256), len(q)]
        parts = [
            attend(q[a:b], *(x[: len(k) - len(q) + b] for x in (k, v)), scale, True, window, sinks)
            for a, b in pairwise([0, *ends])
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))
    k, v = (x.to(q.dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance < 0) & causal
    if window is not None and window >= 0:
        hidden |= distance > window
    if seen is not None:
        hidden = ~seen.view_as(hidden).bool()
    total = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None].float())
    weights = scores.sub_(total[..., None]).exp_().nan_to_num_()  # A query may see no key.
    return torch.einsum("hqk,khd->qhd", weights, v), total.T


def into(out, result):
    """As a kernel does, this leaves the rows with which a graph pads its batch."""
    if out is None:
        return result
    out[: len(result)] = result
    return out


def paged(q, k_pages, v_pages, table, lengths, offsets, longest, scale, *mask):
    """Pages are `[pages, page size, heads, size]`."""
    assert len(table) == len(lengths) == len(offsets) - 1
    assert offsets[-1] <= len(q)
    assert offsets.diff().max() <= longest
    outputs = []
    for pages, length, (start, end) in zip(table, lengths, pairwise(offsets), strict=True):
        pages = pages[: -(-length // k_pages.shape[1])].long()
        k, v = (x[pages].flatten(0, 1)[:length] for x in (k_pages, v_pages))
        outputs.append(attend(q[start:end], k, v, scale, *mask)[0])
    return torch.cat(outputs)


def flash_attn_with_kvcache(
    *, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, max_seqlen_q, **rest
):
    shape = page_table, cache_seqlens, cu_seqlens_q, max_seqlen_q
    mask = rest["causal"], rest.get("window_size", [-1])[0], rest.get("sinks")
    if rest.get("qv") is not None:  # Latent attention: the values are a part of the keys too.
        q, k_cache = torch.cat([q, rest["qv"]], -1), torch.cat([k_cache, v_cache], -1)
    out = paged(q, k_cache, v_cache, *shape, rest["softmax_scale"], *mask)
    return into(rest.get("out"), out)


def ragged(q, k, v, queries, keys, scale, causal, window=-1, mask=None):
    """`mask` has each sequence's queries by its keys, end to end."""
    assert queries[-1] == len(q)
    parts, done = [], 0
    for (a, b), (c, d) in zip(pairwise(queries), pairwise(keys), strict=True):
        seen = None if mask is None else mask[done : done + (b - a) * (d - c)]
        parts.append(attend(q[a:b], k[c:d], v[c:d], scale, causal, window, seen=seen))
        done += (b - a) * (d - c)
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def flash_attn_varlen_func(*, q, k, v, cu_seqlens_q, cu_seqlens_k, **rest):
    out, lse = ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, rest["softmax_scale"], rest["causal"])
    return (out, lse.T) if rest["return_softmax_lse"] else out


def trtllm_ragged_attention_deepseek(*, query, key, value, cum_seq_lens_q, cum_seq_lens_kv, **rest):
    offsets = cum_seq_lens_q, cum_seq_lens_kv
    out, lse = ragged(query, key, value, *offsets, rest["bmm1_scale"], rest["is_causal"])
    return (out, lse) if rest["return_lse"] else out


def trtllm_batch_context_with_kv_cache(
    *, query, kv_cache, block_tables, seq_lens, cum_seq_lens_q, cum_seq_lens_kv, **rest
):
    assert rest["batch_size"] == len(seq_lens)
    assert cum_seq_lens_kv.diff().tolist() == seq_lens.tolist()
    pages = (x.transpose(1, 2) for x in kv_cache)  # It takes HND.
    shape = block_tables, seq_lens, cum_seq_lens_q, rest["max_q_len"]
    out = paged(
        query, *pages, *shape, rest["bmm1_scale"], True, rest["window_left"], rest.get("sinks")
    )
    return into(rest.get("out"), out * rest["bmm2_scale"])


def trtllm_batch_decode_with_kv_cache(*, query, kv_cache, block_tables, seq_lens, **rest):
    each = rest.get("q_len_per_req", 1)
    shape = block_tables, seq_lens, torch.arange(len(seq_lens) + 1) * each, each
    pages = (x.transpose(1, 2) for x in kv_cache)
    mask = True, rest["window_left"], rest.get("sinks")
    out = paged(query, *pages, *shape, rest["bmm1_scale"], *mask)
    return into(rest.get("out"), out * rest["bmm2_scale"])


def trtllm_fmha_v2_prefill(qkv, *, input_layout, block_tables, seq_lens, cum_seq_lens_q, **rest):
    assert (input_layout, rest["mask_mode"]) == ("Q_PAGED_KV_NHD", "causal")
    assert rest["batch_size"] == len(seq_lens)
    assert rest["cum_seq_lens_kv"].diff().tolist() == seq_lens.tolist()
    query, pages = qkv
    if torch.is_tensor(pages):
        pages = pages.unbind(1)
    else:  # The table has a second row, which counts the values' pages from the keys' address.
        block_tables = block_tables[:, 0]
    shape = block_tables, seq_lens, cum_seq_lens_q, rest["max_q_len"]
    out = paged(query, *pages, *shape, rest["bmm1_scale"], True, rest["window_left"], rest["sinks"])
    return into(rest["out"], out * rest["bmm2_scale"])


def trtllm_batch_decode_with_kv_cache_mla(*, query, kv_cache, block_tables, seq_lens, **rest):
    rows, each = query.shape[:2]
    entries = kv_cache.transpose(1, 2)
    pages = entries, entries[..., : rest["kv_lora_rank"]]
    shape = block_tables, seq_lens, torch.arange(rows + 1) * each, each
    return paged(query.flatten(0, 1), *pages, *shape, rest["bmm1_scale"]).unflatten(0, (rows, each))


def rotated(x, positions, table, halves):
    cos, sin = table[positions, None].chunk(2, -1)
    a, b = x.chunk(2, -1) if halves else (x[..., ::2], x[..., 1::2])
    parts = a * cos - b * sin, b * cos + a * sin
    return torch.cat(parts, -1) if halves else torch.stack(parts, -1).flatten(-2)


def packed(plain, rotary):
    return torch.cat([plain, rotary.to(plain.dtype).expand(-1, plain.shape[1], -1)], -1)


def rope_and_pack(q_nope, q_pe, k_nope, k_pe, cos_sin_cache, positions, is_neox, **_):
    turn = positions, cos_sin_cache, is_neox
    return packed(q_nope, rotated(q_pe, *turn)), packed(k_nope, rotated(k_pe, *turn))


def rope_for_decoding(q, q_rope, k, k_rope, positions, table, halves, *_):
    turn = positions, table, halves
    return packed(q, rotated(q_rope, *turn)), k, rotated(k_rope[:, None], *turn)[:, 0]


def extend_attention_fwd(q, k, v, out, keys, values, queries, offsets, slots, *more, **rest):
    """Triton's. It reads the prefix from the pool, and the new entries from its arguments."""
    _chain_mask, causal, _, longest, _, _, scale = more
    assert queries.diff().max() <= longest
    mask = causal, rest.get("sliding_window_size"), rest.get("sinks")
    for (a, b), (c, d) in zip(pairwise(queries), pairwise(offsets), strict=True):
        own, seen = slots[c:d].long(), (k[a:b], v[a:b])
        if c < d:
            seen = map(torch.cat, zip((keys[own], values[own]), seen, strict=True))
        out[a:b] = attend(q[a:b], *seen, scale, *mask)[0]


def decode_attention_fwd(q, keys, values, out, offsets, slots, *more, sinks=None, **_):
    scale = more[4]
    for row, (start, end) in enumerate(pairwise(offsets[: len(q) + 1])):
        own = slots[start:end].long()
        out[row] = attend(q[row, None], keys[own], values[own], scale, sinks=sinks)[0][0]


class Wrapper:
    """FlashInfer's paged and ragged prefill wrappers, with its pages of one token."""

    is_cuda_graph_enabled = False
    _window_left = -1

    def __init__(self, *args, **kwargs):
        pass

    def begin_forward(self, qo_indptr, kv_indptr, indices=None, last_page_len=None, *_, **rest):
        self.plan = qo_indptr.tolist(), kv_indptr.tolist(), indices
        self.size, self._window_left = rest.get("head_dim_qk"), rest.get("window_left", -1)
        # The CPU's speculation writes a draft's mask in another form. A chain's is the causal one.
        self.mask = rest.get("custom_mask")
        if torch.is_tensor(indices):
            assert last_page_len.tolist() == [1] * (len(qo_indptr) - 1)

    def forward_return_lse(self, q, *kv, causal, sm_scale, window_left=-1, **_):
        queries, keys, indices = self.plan
        assert self.size in (None, q.shape[-1])
        if len(kv) == 1:
            kv = [x[indices[: keys[-1]].long()].flatten(0, -3) for x in kv[0]]
        return ragged(
            q, *kv, queries, keys, sm_scale, causal, window_left, None if causal else self.mask
        )

    def forward(self, *args, **kwargs):
        return self.forward_return_lse(*args, **kwargs)[0]


class DecodeWrapper(Wrapper):
    def begin_forward(self, kv_indptr, indices, last_page_len, *_, **rest):
        super().begin_forward(torch.arange(len(kv_indptr)), kv_indptr, indices, last_page_len)

    def forward(self, *args, **kwargs):
        return super().forward(*args, causal=True, **kwargs)


class LatentWrapper:
    """FlashInfer's paged MLA wrapper."""

    def __init__(self, *args, **kwargs):
        pass

    def plan(self, qo_indptr, kv_indptr, indices, lengths, _h, _l, _r, page, causal, scale, *_):
        assert (page, lengths.tolist()) == (1, kv_indptr.diff().tolist())
        self.indices = indices.long()
        self.planned = qo_indptr.tolist(), kv_indptr.tolist(), scale, causal

    def run(self, q, q_rope, latents, k_rope, out, return_lse=False):
        assert not return_lse
        keys = torch.cat([latents[self.indices], k_rope[self.indices]], -1)
        query = torch.cat([q, q_rope], -1)
        return out.copy_(ragged(query, keys, latents[self.indices], *self.planned)[0])


def merge_state(a, a_lse, b, b_lse):
    return a.lerp(b, torch.sigmoid(b_lse - a_lse)[..., None]), None


def rms_sumsq_serial(q, k):
    """With the next, MiniMax M2's norm over the heads of all ranks."""
    return torch.stack([q.square().sum(-1), k.square().sum(-1)])


def rms_apply_serial(q, k, q_weight, k_weight, sums, ranks, eps):
    parts = zip((q, k), (q_weight, k_weight), sums, strict=True)
    return [
        x * weight * (own[:, None] / (x.shape[-1] * ranks) + eps).rsqrt()
        for x, weight, own in parts
    ]
