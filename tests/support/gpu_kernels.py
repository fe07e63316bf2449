"""SGLang's GPU attention backends on a CPU.

Their metadata code and `forward_extend` are the real ones. Only the attention kernels are
replaced, each by PyTorch that reads nothing but the arguments that the kernel documents.
"""

import os
import sys
import types
from itertools import pairwise

import torch


def attend(q, k, v, scale, causal=True, window=-1):
    """`[tokens, heads, size]`; the mask is aligned to the last key. Also returns the LSE."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance < 0) & causal
    if window is not None and window >= 0:
        hidden |= distance > window
    scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1).T


def paged(q, k_pages, v_pages, table, lengths, offsets, longest, scale, causal, window):
    """Pages are `[pages, page size, heads, size]`."""
    assert len(table) == len(lengths) == len(offsets) - 1
    assert offsets[-1] == len(q)
    assert offsets.diff().max() <= longest
    outputs = []
    for pages, length, (start, end) in zip(table, lengths, pairwise(offsets), strict=True):
        pages = pages[: -(-length // k_pages.shape[1])].long()
        k, v = (x[pages].flatten(0, 1)[:length] for x in (k_pages, v_pages))
        outputs.append(attend(q[start:end], k, v, scale, causal, window)[0])
    return torch.cat(outputs)


def flash_attn_with_kvcache(
    *, q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, max_seqlen_q, **rest
):
    shape = page_table, cache_seqlens, cu_seqlens_q, max_seqlen_q
    mask = rest["causal"], rest["window_size"][0]
    return paged(q, k_cache, v_cache, *shape, rest["softmax_scale"], *mask)


def trtllm_batch_context_with_kv_cache(
    *, query, kv_cache, block_tables, seq_lens, cum_seq_lens_q, cum_seq_lens_kv, **rest
):
    assert rest["batch_size"] == len(seq_lens)
    assert cum_seq_lens_kv.diff().tolist() == seq_lens.tolist()
    pages = (x.transpose(1, 2) for x in kv_cache)  # It takes HND.
    shape = block_tables, seq_lens, cum_seq_lens_q, rest["max_q_len"]
    out = paged(query, *pages, *shape, rest["bmm1_scale"], True, rest["window_left"])
    return out * rest["bmm2_scale"]


class Wrapper:
    """FlashInfer's paged and ragged prefill wrappers, with its pages of one token."""

    is_cuda_graph_enabled = False
    _window_left = -1

    def __init__(self, *args, **kwargs):
        pass

    def begin_forward(self, qo_indptr, kv_indptr, indices=None, last_page_len=None, *_, **__):
        self.plan = qo_indptr.tolist(), kv_indptr.tolist(), indices
        if torch.is_tensor(indices):
            assert last_page_len.tolist() == [1] * (len(qo_indptr) - 1)

    def forward_return_lse(self, q, *kv, causal, sm_scale, window_left=-1, **_):
        queries, keys, indices = self.plan
        assert queries[-1] == len(q)
        if len(kv) == 1:
            kv = [x[indices[: keys[-1]].long()].flatten(0, -3) for x in kv[0]]
        parts = [
            attend(q[a:b], kv[0][c:d], kv[1][c:d], sm_scale, causal, window_left)
            for (a, b), (c, d) in zip(pairwise(queries), pairwise(keys), strict=True)
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def forward(self, *args, **kwargs):
        return self.forward_return_lse(*args, **kwargs)[0]


def merge_state(a, a_lse, b, b_lse):
    return a.lerp(b, torch.sigmoid(b_lse - a_lse)[..., None]), None


def flash_attention(runner, version):
    kernels = types.ModuleType("kernels")
    kernels.flash_attn_with_kvcache = flash_attn_with_kvcache
    kernels.flash_attn_varlen_func = kernels.get_scheduler_metadata = None
    sys.modules["sgl_kernel.flash_attn"] = sys.modules["sgl_fa3"] = kernels
    sys.modules[f"sglang.kernels.ops.attention.flash_attention_v{version}"] = kernels
    from sglang.srt.layers.attention import flashattention_backend as module

    module.flash_attn_with_kvcache = flash_attn_with_kvcache
    module.get_device_capability = lambda *_: (9, 0)
    return module.FlashAttentionBackend(runner, fa_impl_ver=version)


def flashinfer_module():
    from sglang.srt.layers.attention import flashinfer_backend as module

    module.BatchPrefillWithPagedKVCacheWrapper = Wrapper
    module.BatchPrefillWithRaggedKVCacheWrapper = Wrapper
    module.BatchDecodeWithPagedKVCacheWrapper = Wrapper
    module._safe_merge_state = merge_state
    module.should_use_tensor_core = lambda **_: True
    return module


def trtllm_mha(runner):
    flashinfer_module()
    from sglang.srt.layers.attention import trtllm_mha_backend as module

    prefill = types.SimpleNamespace(
        trtllm_batch_context_with_kv_cache=trtllm_batch_context_with_kv_cache
    )
    module.flashinfer = types.SimpleNamespace(prefill=prefill)
    module.make_persistent_multi_ctas_kv_counter_buffer = lambda *_, **__: None
    return module.TRTLLMHAAttnBackend(runner)


def install():
    """Serve `--prefill-attention-backend torch_native` with the backend in TEST_BACKEND."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    ATTENTION_BACKENDS["torch_native"] = {
        "fa3": lambda runner: flash_attention(runner, 3),
        "fa4": lambda runner: flash_attention(runner, 4),
        "flashinfer": lambda runner: flashinfer_module().FlashInferAttnBackend(runner),
        "trtllm_mha": trtllm_mha,
    }[os.environ["TEST_BACKEND"]]
