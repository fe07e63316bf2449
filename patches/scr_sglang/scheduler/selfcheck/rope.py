"""Read each layer's rotation from the model's own rotary modules."""

from typing import Any

import torch

from scr_kernels import Rope
from scr_sglang.support import UnsupportedError

# SGLang's rotary classes whose frequencies are fixed, and the attribute that yields them.
_FREQUENCY_ARGUMENT = {
    "RotaryEmbedding": "base",
    "Llama3RotaryEmbedding": "base",
    "MRotaryEmbedding": "base",
    "LinearScalingRotaryEmbedding": "base",
    "YaRNScalingRotaryEmbedding": "scaling_factor",
    "YaRNScalingMRotaryEmbedding": "scaling_factor",
    "DeepseekScalingRotaryEmbedding": "scaling_factor",
}


def layer_ropes(model: torch.nn.Module) -> dict[int, Rope]:
    """By layer id, for the attention layers that have a rotary module."""
    from sglang.srt.layers.radix_attention import RadixAttention

    ropes = {}
    for module in model.modules():
        rotary = getattr(module, "rotary_emb", None)
        for child in module.children():
            if isinstance(child, RadixAttention) and rotary is not None:
                ropes[child.layer_id] = rope_of(rotary)
    return ropes


def rope_of(rotary: Any) -> Rope:
    name = type(rotary).__name__
    factors = getattr(rotary, "scaling_factors", [1])
    if name not in _FREQUENCY_ARGUMENT or len(factors) != 1:
        raise UnsupportedError(f"the position embedding {name}")
    # On the module's own device, so that these are the very values that it was built from.
    with rotary.cos_sin_cache.device:
        frequencies = rotary._compute_inv_freq(getattr(rotary, _FREQUENCY_ARGUMENT[name]))
    return Rope(tuple((frequencies.double() / factors[0]).tolist()), not rotary.is_neox_style)
