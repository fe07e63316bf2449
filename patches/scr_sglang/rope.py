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


def candidates(model: torch.nn.Module) -> dict[int, list[Rope]]:
    """Return, for each layer with entries, the ways in which its keys may rotate.

    No rotation is always one of them, since some models build a rotary module that a layer does
    not use. A layer that reads another's entries, as Gemma 4's last do, goes by that one's id.
    """
    if wraps_transformers(model):
        ropes = [*_in_buffers(model), Rope()]
        return dict.fromkeys(vars(model)["attention_instances"], ropes)
    known = {layer: [rope_of(rotary)] for layer, rotary in _rotaries(model) if _readable(rotary)}
    return {layer: [*known.get(layer, ()), Rope()] for _, layer in _attention(model)}


def unreadable(model: torch.nn.Module) -> set[str]:
    """Return the model's rotary classes whose frequencies are not known to be fixed."""
    return {type(rotary).__name__ for _, rotary in _rotaries(model) if not _readable(rotary)}


def wraps_transformers(model: torch.nn.Module) -> bool:
    """Return whether SGLang's Transformers backend serves the model, in place of a native class."""
    from sglang.srt.models.transformers import TransformersBase

    return isinstance(model, TransformersBase)


def rope_of(rotary: Any) -> Rope:
    name, (factor,) = type(rotary).__name__, getattr(rotary, "scaling_factors", [1])
    # On the module's own device, so that these are the very values that it was built from.
    with rotary.cos_sin_cache.device:
        frequencies = rotary._compute_inv_freq(getattr(rotary, _FREQUENCY_ARGUMENT[name]))
    return Rope(tuple((frequencies.double() / factor).tolist()), not rotary.is_neox_style)


def _readable(rotary: Any) -> bool:
    one_factor = len(getattr(rotary, "scaling_factors", [1])) == 1
    return type(rotary).__name__ in _FREQUENCY_ARGUMENT and one_factor


def _in_buffers(model: torch.nn.Module) -> list[Rope]:
    """Transformers has frequencies in buffers. Only its code tells layer, layout and sign."""
    found = dict.fromkeys(
        tuple((sign * buffer.double()).tolist())
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and buffer.dim() == 1
        for sign in (1, -1)
    )
    return [Rope(own, interleaved) for own in found for interleaved in (False, True)]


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
