"""SGLang's GPU attention backends on a CPU.

Their metadata code and `forward_extend` are the real ones. Only the attention kernels are
replaced, each by PyTorch that reads nothing but the arguments that the kernel documents.
"""

import os
import sys
import types
from itertools import pairwise

import torch

from support import faults


def attend(q, k, v, scale, causal=True, window=-1, sinks=None):
    """`[tokens, heads, size]`; the mask is aligned to the last key. Also returns the LSE."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (distance < 0) & causal
    if window is not None and window >= 0:
        hidden |= distance > window
    scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None].float())
    return torch.einsum("hqk,khd->qhd", (scores - total[..., None]).exp(), v), total.T


def paged(q, k_pages, v_pages, table, lengths, offsets, longest, scale, *mask):
    """Pages are `[pages, page size, heads, size]`."""
    assert len(table) == len(lengths) == len(offsets) - 1
    assert offsets[-1] == len(q)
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
    return paged(q, k_cache, v_cache, *shape, rest["softmax_scale"], *mask)


def ragged(q, k, v, queries, keys, scale, causal, window=-1):
    assert queries[-1] == len(q)
    parts = [
        attend(q[a:b], k[c:d], v[c:d], scale, causal, window)
        for (a, b), (c, d) in zip(pairwise(queries), pairwise(keys), strict=True)
    ]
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
    return out * rest["bmm2_scale"]


class Wrapper:
    """FlashInfer's paged and ragged prefill wrappers, with its pages of one token."""

    is_cuda_graph_enabled = False
    _window_left = -1

    def __init__(self, *args, **kwargs):
        pass

    def begin_forward(self, qo_indptr, kv_indptr, indices=None, last_page_len=None, *_, **rest):
        self.plan = qo_indptr.tolist(), kv_indptr.tolist(), indices
        self.size = rest.get("head_dim_qk")
        if torch.is_tensor(indices):
            assert last_page_len.tolist() == [1] * (len(qo_indptr) - 1)

    def forward_return_lse(self, q, *kv, causal, sm_scale, window_left=-1, **_):
        queries, keys, indices = self.plan
        assert self.size in (None, q.shape[-1])
        if len(kv) == 1:
            kv = [x[indices[: keys[-1]].long()].flatten(0, -3) for x in kv[0]]
        return ragged(q, *kv, queries, keys, sm_scale, causal, window_left)

    def forward(self, *args, **kwargs):
        return self.forward_return_lse(*args, **kwargs)[0]


class LatentWrapper:
    """FlashInfer's paged MLA wrapper."""

    def __init__(self, *args, **kwargs):
        pass

    def plan(self, qo_indptr, kv_indptr, indices, lengths, _h, _l, _r, page, causal, scale, *_):
        assert (page, lengths.tolist()) == (1, kv_indptr.diff().tolist())
        self.indices = indices.long()
        self.planned = qo_indptr.tolist(), kv_indptr.tolist(), scale, causal

    def run(self, q, q_rope, latents, k_rope, out):
        keys = torch.cat([latents[self.indices], k_rope[self.indices]], -1)
        query = torch.cat([q, q_rope], -1)
        return out.copy_(ragged(query, keys, latents[self.indices], *self.planned)[0])


def merge_state(a, a_lse, b, b_lse):
    return a.lerp(b, torch.sigmoid(b_lse - a_lse)[..., None]), None


def flash_attention(runner, version):
    kernels = types.ModuleType("kernels")
    kernels.flash_attn_with_kvcache = flash_attn_with_kvcache
    kernels.flash_attn_varlen_func = flash_attn_varlen_func
    kernels.get_scheduler_metadata = None
    sys.modules["sgl_kernel.flash_attn"] = sys.modules["sgl_fa3"] = kernels
    sys.modules[f"sglang.kernels.ops.attention.flash_attention_v{version}"] = kernels
    from sglang.srt.layers.attention import flashattention_backend as module

    module.flash_attn_with_kvcache = flash_attn_with_kvcache
    module.flash_attn_varlen_func = flash_attn_varlen_func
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


def flashinfer_mla_module():
    from sglang.srt.layers.attention import flashinfer_mla_backend as module

    faults.no_pinned_memory()
    module.BatchPrefillWithRaggedKVCacheWrapper = Wrapper
    module.BatchMLAPagedAttentionWrapper = LatentWrapper
    return module


def flashinfer(runner):
    if runner.use_mla_backend:
        return flashinfer_mla_module().FlashInferMLAAttnBackend(runner)
    return flashinfer_module().FlashInferAttnBackend(runner)


def trtllm_mla(runner):
    flashinfer_mla_module()
    from sglang.srt.layers.attention import trtllm_mla_backend as module

    prefill = types.SimpleNamespace(
        trtllm_ragged_attention_deepseek=trtllm_ragged_attention_deepseek
    )
    module.flashinfer = types.SimpleNamespace(prefill=prefill)
    module.make_persistent_multi_ctas_kv_counter_buffer = lambda *_, **__: None
    module._jit_fixup_module = module.fixup_zero_kv_rows = lambda *_: None
    return module.TRTLLMMLABackend(runner)


def install():
    """Serve `--prefill-attention-backend torch_native` with the backend in TEST_BACKEND.

    SGLang would refuse the backend's own name on a CPU. MLA models choose their path by name.
    """
    from sglang.srt.arg_groups import choices, model_hook
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.models.deepseek_common import attention_backend_handler, utils

    from scr_sglang.support import models

    name = os.environ["TEST_BACKEND"]
    if name not in ("flashinfer", "trtllm_mla"):  # As gpt-oss and Gemma 4 ask for them.
        model_hook.attention_backends_of = lambda _: ("triton", "triton")
    ATTENTION_BACKENDS["torch_native"] = {
        "fa3": lambda runner: flash_attention(runner, 3),
        "fa4": lambda runner: flash_attention(runner, 4),
        "flashinfer": flashinfer,
        "trtllm_mha": trtllm_mha,
        "trtllm_mla": trtllm_mla,
    }[name]
    if name in models.MLA_BACKENDS:
        models.MLA_BACKENDS += ("torch_native",)
        paths = attention_backend_handler.AttentionBackendRegistry
        paths.register("torch_native", paths.get_handler(name))
        choices.CHUNKED_PREFIX_CACHE_SUPPORTED_ATTENTION_BACKENDS.append("torch_native")
        utils.FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append("torch_native")
