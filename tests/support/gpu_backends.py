"""SGLang's GPU attention backends on a CPU.

SGLang builds and wraps them as it does on a GPU, and their own code runs. Only the kernels are
replaced, by those of `gpu_kernels`.
"""

import importlib
import sys
import types

import torch

from support import faults, gpu_kernels

PACKAGE = "sglang.srt.layers.attention"


def backend_module(name):
    return importlib.import_module(f"{PACKAGE}.{name}_backend")


def flash_attention():
    kernels = types.ModuleType("kernels")
    kernels.flash_attn_with_kvcache = gpu_kernels.flash_attn_with_kvcache
    kernels.flash_attn_varlen_func = gpu_kernels.flash_attn_varlen_func
    kernels.get_scheduler_metadata = None
    sys.modules["sgl_kernel.flash_attn"] = sys.modules["sgl_fa3"] = kernels
    for version in (3, 4):
        sys.modules[f"sglang.kernels.ops.attention.flash_attention_v{version}"] = kernels
    module = backend_module("flashattention")
    module.flash_attn_with_kvcache = gpu_kernels.flash_attn_with_kvcache
    module.flash_attn_varlen_func = gpu_kernels.flash_attn_varlen_func


def flashinfer():
    dense, latent = backend_module("flashinfer"), backend_module("flashinfer_mla")
    dense.BatchPrefillWithPagedKVCacheWrapper = gpu_kernels.Wrapper
    dense.BatchDecodeWithPagedKVCacheWrapper = gpu_kernels.DecodeWrapper
    dense._safe_merge_state = gpu_kernels.merge_state
    dense.should_use_tensor_core = lambda **_: True
    latent.BatchMLAPagedAttentionWrapper = gpu_kernels.LatentWrapper
    for module in (dense, latent):
        module.BatchPrefillWithRaggedKVCacheWrapper = gpu_kernels.Wrapper


def trtllm():
    flashinfer()
    dense, latent = backend_module("trtllm_mha"), backend_module("trtllm_mla")
    for module in (dense, latent):
        module.flashinfer = types.SimpleNamespace(prefill=gpu_kernels, decode=gpu_kernels)
        module.make_persistent_multi_ctas_kv_counter_buffer = lambda *_, **__: None
    dense.TRTLLMHAAttnBackend._should_use_fused_fp8_path = lambda *_, **__: False
    latent._jit_fixup_module = latent.fixup_zero_kv_rows = lambda *_: None


def cutedsl():
    """Its kernels round queries and expanded keys to fp8 too. These round only the cache."""
    from sglang.srt.models.deepseek_v2 import DeepseekMHAForwardMixin

    trtllm()
    own, latent = backend_module("cutedsl_mla"), backend_module("trtllm_mla")
    own.CuteDslMLAPrefillBackend._fused_rope_fp8_quantize = staticmethod(gpu_kernels.rope_and_pack)
    own.mla_kv_pack_quantize_fp8 = lambda k, k_rope, v, **_: (gpu_kernels.packed(k, k_rope), v)
    own.fp8_quantize, own.is_arch_support_pdl = lambda x, **_: x, bool
    latent._quantize_fp8_qkv = lambda q, k, v, layer: (q, k, v, 1.0, 1.0)
    latent_part = DeepseekMHAForwardMixin._get_mla_kv_buffer  # It would be read in bfloat16.
    DeepseekMHAForwardMixin._get_mla_kv_buffer = lambda layer, slots, _, *more: latent_part(
        layer, slots, torch.float32, *more
    )
    latent.can_use_set_mla_kv_concat_q_fp8 = bool
    latent.mla_quantize_and_rope_for_fp8 = gpu_kernels.rope_for_decoding


def triton():
    from sglang.kernels.ops.attention import decode_attention, extend_attention

    extend_attention.extend_attention_fwd = gpu_kernels.extend_attention_fwd
    decode_attention.decode_attention_fwd = gpu_kernels.decode_attention_fwd


def minimax_norm():
    """The one kernel outside attention that the CPU mode lacks for a family of the tests."""
    from sglang.srt.models import minimax_m2

    minimax_m2.rms_sumsq_serial = gpu_kernels.rms_sumsq_serial
    minimax_m2.rms_apply_serial = gpu_kernels.rms_apply_serial


def replay_ring():
    """ReplaySSM's own kernels run in Triton's interpreter. Only this one insists on a GPU."""
    from sglang.kernels.ops.mamba import mamba_state_scatter_triton as kernels

    def scatter(pool, by_node, slots, nodes, rows=None):
        (kept,) = ((nodes >= 0) & (slots >= 0)).nonzero(as_tuple=True)
        pool[:, slots[kept]] = by_node[:, kept if rows is None else rows[kept], nodes[kept]]

    kernels.fused_conv_window_scatter_with_mask = scatter


KERNELS = {
    "fa3": flash_attention,
    "fa4": flash_attention,
    "flashinfer": flashinfer,
    "trtllm_mha": trtllm,
    "trtllm_mla": trtllm,
    "cutedsl_mla": cutedsl,
    "triton": triton,
}


def on_the_host(create):
    def created(*args, **kwargs):
        return create(
            *args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})
        )

    return created


def install(names, card):
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor import forward_batch_info
    from sglang.srt.runtime_context import override_platform

    faults.no_pinned_memory()
    torch.empty, torch.zeros = on_the_host(torch.empty), on_the_host(torch.zeros)
    torch.cuda.Stream = torch.cpu.Stream
    forward_batch_info._is_cpu = False  # Or it would pad a batch as for a CPU's backend.
    minimax_norm()
    replay_ring()
    for name in names:
        KERNELS[name]()

    # A backend chooses among its kernels when it is built.
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGE) and "get_device_capability" in vars(module):
            module.get_device_capability = lambda *_: divmod(card, 10)
    sys.modules["sglang.srt.models.nemotron_h"].is_sm120 = lambda: card == 120
    facts = {f"is_sm{each}": each == card for each in (90, 100, 120)}
    build = Scheduler.init_all_attention_backends
    Scheduler.init_all_attention_backends = override_platform(**facts)(build)
