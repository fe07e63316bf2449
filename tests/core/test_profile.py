import pytest
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scr.profile import Profile


def profile(kind, **fields):
    return Profile.of(AutoConfig.for_model(kind, **fields).to_dict())


@pytest.mark.parametrize("kind", ["gptj", "dbrx", "gemma3n", "jamba", "falcon_h1", "lfm2_moe"])
def test_layers_that_the_flop_model_does_not_cover_leave_it_absent(kind):
    fields = {"layer_types": ["conv"] * 32} if kind == "lfm2_moe" else {}
    assert profile(kind, **fields).flops is None


def test_every_config_of_transformers_is_read():
    composed = {"musicgen", "musicgen_melody"}  # These have no defaults.
    found = [profile(kind).flops for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - composed]
    assert all(flops is None or flops.per_token > 0 for flops in found)
    assert sum(flops is not None for flops in found) > 80


@pytest.mark.parametrize(
    ("kind", "hybrid", "images"),
    [
        ("llama", False, False),
        ("gemma4", False, False),
        ("falcon_h1", False, False),
        ("nemotron_h", True, False),
        ("granitemoehybrid", True, False),
        ("kimi_linear", True, False),
        ("qwen3_next", True, False),
        ("qwen3_5_text", True, False),
        ("qwen3_5_moe", True, True),
    ],
)
def test_what_is_proved_of_a_family(kind, hybrid, images):
    assert (profile(kind).hybrid, profile(kind).images) == (hybrid, images)


def test_linear_layers_of_another_family_are_recurrent_but_not_proved():
    other = Profile.of({"model_type": "other", "layer_types": ["linear_attention"]})
    assert (other.recurrent, other.hybrid) == (True, False)


def test_rope_that_varies_in_one_kind_of_layer():
    ropes = {"full_attention": {"rope_type": "longrope"}, "sliding_attention": {}}
    assert Profile.of({"text_config": {"rope_parameters": ropes}}).varying_ropes == ("longrope",)


def test_the_grid_and_the_rotation_of_a_hybrid():
    def read(kind, **fields):
        found = Profile.of({"model_type": kind, **fields})
        return found.checkpoint_grid, found.rotates, found.refused

    assert read("nemotron_h", hybrid_override_pattern="M*", chunk_size=128) == (128, False, ())
    assert read("granitemoehybrid", layer_types=["mamba"]) == (256, False, ())
    assert read("granitemoehybrid", position_embedding_type="rope") == (256, True, ())
    assert read("kimi_linear", linear_attn_config={"kda_layers": [1]}) == (64, False, ())
    assert read("llama4_text", attention_chunk_size=8192) == (64, True, ())
    assert read("other", attention_chunk_size=8192)[2] == ("its chunked attention",)
