"""What SGLang expects of a GPU or of AMX, and a plain CPU can do as well."""

import importlib
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from scr_sglang.cpu import linear_attention
from scr_sglang.cpu.mode import ATTENTION_BACKEND


def install() -> None:
    add_attention_backend_choices([ATTENTION_BACKEND])
    register_attention_backend(ATTENTION_BACKEND)(_create_attention)
    importlib.import_module("sgl_kernel")  # The stand-in, which registers its operators.
    extra_buffer = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    HookRegistry.register(extra_buffer, lambda _: True, HookType.AFTER)


def prepare_scheduler() -> None:
    """Before the model loads. These modules are too heavy to import in every process."""
    from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
    from sglang.srt.mem_cache import kv_cache_configurator as pools
    from sglang.srt.models import qwen2_moe
    from sglang.srt.models.deepseek_common import attention_backend_handler as mla

    from scr_sglang.cpu import matmul

    if torch.backends.mkldnn.is_available():
        _around(UnquantizedLinearMethod, "apply", matmul.linear)
        _around(LogitsProcessor, "_compute_lm_head", matmul.head)
    layernorm_gated._use_cpu = fused_norm_gate._use_cpu = True
    qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert
    # A CUDA build of PyTorch would answer with CUDA, though there is no device.
    torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]
    hybrid.track_mamba_states_all_layers = linear_attention.track_mamba_states_all_layers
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


def _around(owner: type, name: str, handler: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kw: handler(original, *args, **kw)))


def _add_shared_expert(
    hidden: torch.Tensor, gate: torch.Tensor, shared: torch.Tensor, routed: torch.Tensor
) -> None:
    routed.addcmul_((hidden @ gate.view(-1, 1)).sigmoid(), shared)


def _create_attention(model_runner: Any) -> Any:
    from scr_sglang.cpu.attention import CpuAttention

    return CpuAttention(model_runner)
