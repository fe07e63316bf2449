"""Relocated keys equal Transformers' own keys at the new position."""

import importlib

import pytest
import torch

from scr.planning.plan import MAX_MOVES
from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator

transformers = pytest.importorskip("transformers")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ORIGINAL = {"original_max_position_embeddings": 512, "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}

# Model, rotary class, its parameters, layer types, interleaved.
CASES = {
    "plain": ("llama", "Llama", {}, [None], False),
    "llama 3": ("llama", "Llama", LLAMA3, [None], False),
    "yarn": ("qwen2", "Qwen2", {"rope_type": "yarn", **ORIGINAL}, [None], False),
    "partial": ("gpt_neox", "GPTNeoX", {"partial_rotary_factor": 0.25}, [None], False),
    "interleaved": ("cohere", "Cohere", {}, [None], True),
    "partial interleaved": ("glm", "Glm", {"partial_rotary_factor": 0.5}, [None], True),
    "text-only mrope": ("qwen3_5_text", "Qwen3_5Text", MROPE, [None], False),
    "per layer": ("gemma3_text", "Gemma3", None, ["sliding_attention", "full_attention"], False),
}


@pytest.mark.parametrize("relocator", [TorchRelocator, TritonRelocator])
@pytest.mark.parametrize("case", CASES)
def test_equals_the_models_own_keys(case, relocator):
    kind, prefix, parameters, layer_types, interleaved = CASES[case]
    shape = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64}
    if parameters is not None:
        shape["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, **parameters}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=4096, **shape)
    name = kind.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    rotary = getattr(module, f"{prefix}RotaryEmbedding")(config)
    plain = torch.randn(1, 2, 40, 64, generator=torch.Generator().manual_seed(0))

    def keys_at(start, layer_type):
        positions = torch.arange(start, start + 40)[None]
        if "mrope" in case:
            positions = positions.expand(3, 1, 40)
        angles = rotary(plain, positions, *filter(None, [layer_type]))
        keys = module.apply_rotary_pos_emb(plain, plain, *angles)[1]
        return keys[0].transpose(0, 1).to(DEVICE)

    keys = [torch.cat([keys_at(700, layer)] * 2).contiguous() for layer in layer_types]
    names = [f"{layer}_inv_freq" if layer else "inv_freq" for layer in layer_types]
    ropes = [Rope(tuple(getattr(rotary, name).tolist()), interleaved) for name in names]
    sources, targets = torch.arange(80, device=DEVICE).chunk(2)
    layers = KVLayers(keys, [buffer.clone() for buffer in keys], ropes)
    relocator(layers)(Moves(sources, targets, [40], [-613]))
    for buffer, layer in zip(keys, layer_types, strict=True):
        # Transformers' angles are float32, so they are off by up to 740 * 2**-24.
        torch.testing.assert_close(buffer[40:], keys_at(87, layer), rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [("float16", 0.015), ("bfloat16", 0.015), ("float8_e4m3fn", 0.05)],
)
@pytest.mark.parametrize("shift", [1, -37, 1000])
def test_rounding_stays_within_the_documented_bound_up_to_the_move_limit(dtype, bound, shift):
    rope = Rope(tuple((1e4 ** -(torch.arange(64) / 64)).tolist()))
    start = torch.randn(200, 1, 128, generator=torch.Generator().manual_seed(0))
    rounded, exact = start.to(getattr(torch, dtype)), start.clone()
    for keys in (rounded, exact):
        relocate = TorchRelocator(KVLayers([keys], [keys.clone()], [rope]))
        slots = list(torch.arange(200).chunk(2))
        for _ in range(MAX_MOVES[dtype]):
            relocate(Moves(*slots, [100], [shift]))
            slots.reverse()
    error = (rounded.float() - exact)[slots[0]].norm() / exact[slots[0]].norm()
    assert error < bound
