"""Supply on a plain CPU what SGLang expects of a GPU or of AMX."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from scr_sglang.cpu import hicache, linear_attention, speculation
from scr_sglang.cpu.mode import ATTENTION_BACKEND


def install() -> None:
    add_attention_backend_choices([ATTENTION_BACKEND])
    register_attention_backend(ATTENTION_BACKEND)(_create_attention)
    importlib.import_module("sgl_kernel")  # The stand-in, which registers its operators.
    extra_buffer = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    HookRegistry.register(extra_buffer, lambda _: True, HookType.AFTER)
    # Speculation overlaps here as it does on a GPU.
    no_overlap = "sglang.srt.arg_groups.speculative_hook._disable_overlap_schedule_for_cpu"
    HookRegistry.register(no_overlap, lambda *_: None, HookType.AROUND)
    _pass_for_triton()


def _pass_for_triton() -> None:
    """gpt-oss and Gemma 4 list the backends that have sinks and shared layers, as this one has."""
    from sglang.srt.arg_groups import model_hook

    real = model_hook.attention_backends_of
    model_hook.attention_backends_of = lambda flags: tuple(
        "triton" if name == ATTENTION_BACKEND else name for name in real(flags)
    )


def prepare_scheduler() -> None:
    """Patch, before the model loads, the modules that are too heavy to import in every process."""
    from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
    from sglang.srt.managers import overlap_utils
    from sglang.srt.mem_cache import allocation
    from sglang.srt.mem_cache import kv_cache_configurator as pools
    from sglang.srt.models import gemma4_causal, qwen2_moe
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    from scr_sglang.cpu import matmul

    around: dict[str, Callable[..., Any]] = {
        "speculative.draft_utils.DraftBackendFactory._create_backend": _create_draft_attention,
        # It would warm up a kernel that `SGLANG_NATIVE_MOVE_KV_CACHE` leaves unused.
        "mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": lambda *_: None,
    }
    if torch.backends.mkldnn.is_available():
        around["layers.quantization.unquant.UnquantizedLinearMethod.apply"] = matmul.linear
        around["layers.logits_processor.LogitsProcessor._compute_lm_head"] = matmul.head
    for target, handler in around.items():
        HookRegistry.register(f"sglang.srt.{target}", handler, HookType.AROUND)
    HookRegistry.apply_hooks()
    hicache.install()
    layernorm_gated._use_cpu = fused_norm_gate._use_cpu = True
    gemma4_causal._is_cpu = False  # So it takes its PyTorch paths.
    qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert
    # A CUDA build of PyTorch would answer with CUDA, though there is no device.
    torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]
    for name in ("track_mamba_states_all_layers", "scatter_mamba_states_after_mtp_verify"):
        setattr(hybrid, name, getattr(linear_attention, name))
    overlap_utils.gather_spec_extras = speculation.gather_spec_extras
    allocation.get_last_loc = allocation.get_last_loc_torch
    mla.AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: mla.AttnForwardMethod.MLA)
    pools.current_platform = _WithOrdinaryFp8(pools.current_platform)
    # Pinning needs a CUDA driver, and without a GPU there is nothing to copy to.
    torch.Tensor.pin_memory = lambda self, device=None: self  # type: ignore[assignment, return-value]


class _WithOrdinaryFp8:
    """The pools ask for a CPU only to give it an fp8 format that needs AMX."""

    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return (lambda: False) if name == "is_cpu" else getattr(self._platform, name)


def _add_shared_expert(
    hidden: torch.Tensor, gate: torch.Tensor, shared: torch.Tensor, routed: torch.Tensor
) -> None:
    routed.addcmul_((hidden @ gate.view(-1, 1)).sigmoid(), shared)


def _create_attention(model_runner: Any) -> Any:
    from scr_sglang.cpu.attention import CpuAttention

    return CpuAttention(model_runner)


def _create_draft_attention(
    original: Callable[..., Any], factory: Any, name: str, known: Any, *args: Any, **kwargs: Any
) -> Any:
    from scr_sglang.cpu.attention import CpuAttention, CpuDraftSteps

    def create() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        if kwargs.get("stamps_children"):
            steps = factory.speculative_num_steps
            return ATTENTION_BACKEND, CpuDraftSteps(runner, factory.topk, steps)
        return ATTENTION_BACKEND, CpuAttention(runner)

    return original(factory, name, {**known, ATTENTION_BACKEND: create}, *args, **kwargs)
