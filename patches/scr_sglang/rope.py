"""Read each layer's rotation from the model's own rotary modules."""

from collections.abc import Iterator
from typing import Any

import torch

from scr_kernels import Rope

# SGLang's rotary classes whose frequencies are fixed, and the attribute that yields them.
_FREQUENCY_ARGUMENT = {
    "RotaryEmbedding": "base",
    "Llama3RotaryEmbedding": "base",
    "Gemma4RotaryEmbedding": "base",
    "MRotaryEmbedding": "base",
    "LinearScalingRotaryEmbedding": "base",
    "YaRNScalingRotaryEmbedding": "scaling_factor",
    "YaRNScalingMRotaryEmbedding": "scaling_factor",
    "DeepseekScalingRotaryEmbedding": "scaling_factor",
}


def layer_ropes(model: torch.nn.Module) -> dict[int, Rope]:
    """By layer id, for the attention layers that have a rotary module."""
    return {layer: rope_of(rotary) for layer, rotary in _rotaries(model)}


def layers_with_entries(model: torch.nn.Module) -> set[int]:
    """A layer that reads another's entries, as Gemma 4's last do, goes by that one's id."""
    return {layer for _, layer in _attention(model)}


def refused_ropes(model: torch.nn.Module) -> Iterator[str]:
    for _, rotary in _rotaries(model):
        name = type(rotary).__name__
        if name not in _FREQUENCY_ARGUMENT or len(getattr(rotary, "scaling_factors", [1])) != 1:
            yield name


def rope_of(rotary: Any) -> Rope:
    name, (factor,) = type(rotary).__name__, getattr(rotary, "scaling_factors", [1])
    # On the module's own device, so that these are the very values that it was built from.
    with rotary.cos_sin_cache.device:
        frequencies = rotary._compute_inv_freq(getattr(rotary, _FREQUENCY_ARGUMENT[name]))
    return Rope(tuple((frequencies.double() / factor).tolist()), not rotary.is_neox_style)


def _rotaries(model: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    for module, layer in _attention(model):
        if (rotary := getattr(module, "rotary_emb", None)) is not None:
            yield layer, rotary


def _attention(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, int]]:
    from sglang.srt.layers.radix_attention import RadixAttention

    for module in model.modules():
        yield from (
            (module, c.layer_id) for c in module.children() if isinstance(c, RadixAttention)
        )
