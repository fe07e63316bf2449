"""Multiply by float32 weights with oneDNN.

PyTorch would use MKL, which takes up to twice as long on the few rows of a decode step.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

_MIN_WEIGHTS = 1 << 18  # oneDNN compiles a kernel per shape, which a small matrix does not repay.


def linear(
    original: Callable[..., torch.Tensor],
    method: Any,
    layer: Any,
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    if _suits(x, layer):
        return _multiply(x, layer.weight, bias)
    return original(method, layer, x, bias)


def head(
    original: Callable[..., torch.Tensor],
    processor: Any,
    x: torch.Tensor,
    layer: Any,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    # An adapter wraps the layer, and quantized weights are not float32.
    if isinstance(layer, VocabParallelEmbedding) and _suits(x, layer):
        return _multiply(x, layer.weight, None)
    return original(processor, x, layer, *args, **kwargs)


def _suits(x: torch.Tensor, layer: Any) -> bool:
    weight = getattr(layer, "weight", None)
    if weight is None or getattr(layer, "use_intel_amx_backend", False):  # That repacks it.
        return False
    large = weight.numel() >= _MIN_WEIGHTS and x.numel() > 0
    return bool(large and x.dtype == weight.dtype == torch.float32)


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
