"""Supply on a plain CPU what SGLang expects of a GPU or of AMX."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from scr_sglang.cpu import experts, hicache, kda, linear_attention, mamba2, speculation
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
    from sglang.srt.managers import overlap_utils
    from sglang.srt.mem_cache import allocation
    from sglang.srt.mem_cache import kv_cache_configurator as pools
    from sglang.srt.models import gemma4_causal, llama4, qwen2_moe
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    from scr_sglang.cpu import matmul

    around: dict[str, Callable[..., Any]] = {
        "speculative.draft_utils.DraftBackendFactory._create_backend": _create_draft_attention,
        "layers.moe.fused_moe_native.moe_forward_native": experts.forward,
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
    layernorm_gated._use_cpu = True
    fused_norm_gate.FusedRMSNormGated.forward = linear_attention.gated_norm
    gemma4_causal._is_cpu = False  # So it takes its PyTorch paths.
    llama4._is_npu = True  # So it takes what RoPE returns. Only a GPU rotates in place.
    qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert
    # A CUDA build of PyTorch would answer with CUDA, though there is no device.
    torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]
    _supply_recurrent_layers()
    overlap_utils.gather_spec_extras = speculation.gather_spec_extras
    allocation.get_last_loc = allocation.get_last_loc_torch
    mla.AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: mla.AttnForwardMethod.MLA)
    pools.current_platform = _WithOrdinaryFp8(pools.current_platform)
    torch.mm = partial(_multiply, torch.mm)
    # Pinning needs a CUDA driver, and without a GPU there is nothing to copy to.
    torch.Tensor.pin_memory = lambda self, device=None: self  # type: ignore[assignment, return-value]


def _supply_recurrent_layers() -> None:
    """GatedDeltaNet looks for CPU kernels by itself, and finds them in the stand-in package."""
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
    from sglang.srt.layers.attention.linear import kda_backend
    from sglang.srt.layers.attention.linear.kernels import kda_triton
    from sglang.srt.layers.attention.mamba import mamba

    tracking = "track_mamba_states_all_layers", "track_mamba_states_if_needed"
    for module, ours, names in (
        (hybrid, linear_attention, (*tracking, "scatter_mamba_states_after_mtp_verify")),
        (mamba, mamba2, ("mamba_chunk_scan_combined", "selective_state_update")),
        (kda_triton, kda, ("chunk_kda", "fused_sigmoid_gating_delta_rule_update")),
    ):
        vars(module).update({name: getattr(ours, name) for name in names})
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        convolve = getattr(linear_attention, f"{name}_cpu")
        vars(mamba)[name] = vars(mamba)[f"{name}_triton"] = vars(kda_backend)[name] = convolve


class _WithOrdinaryFp8:
    """The pools ask for a CPU only to give it an fp8 format that needs AMX."""

    def __init__(self, platform: Any) -> None:
        self._platform = platform

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return (lambda: False) if name == "is_cpu" else getattr(self._platform, name)


def _multiply(mm: Callable[..., Any], *pair: torch.Tensor, out_dtype: Any = None, **kw: Any) -> Any:
    """Only CUDA takes an `out_dtype`, which Nemotron's router names."""
    return mm(*(each.to(out_dtype or each.dtype) for each in pair), **kw)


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
