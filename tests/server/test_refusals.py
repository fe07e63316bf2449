"""What flags and a model's config alone show to be unsupported, and the advice that is given."""

import pytest

from scr.profile import Profile
from scr_sglang.releases import VERSION
from scr_sglang.support import UnsupportedError, flags
from scr_sglang.support.refusal import refuse


def refusal(resolved, given=None):
    with pytest.raises(UnsupportedError) as caught:
        refuse(flags.causes(resolved, resolved if given is None else given))
    return str(caught.value).removeprefix("Suffix Cache Reuse does not support ")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_linear_replayssm", True),
        ("dcp_size", 2),
    ],
)
def test_a_guarded_flag(name, value):
    assert refusal({name: value}) == f"--{name.replace('_', '-')}: drop the flag"


@pytest.mark.parametrize(
    ("resolved", "env", "cause"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, {}, "--kv-cache-dtype fp8_e5m2: set it to"),
        ({"speculative_algorithm": "DFLASH"}, {}, "--speculative-algorithm DFLASH: use one of"),
        ({"enable_dp_attention": True}, {"SCR_REFRESH": "idle"}, "--scr-refresh with DP attention"),
        (
            {"attn_dp_size": 2, "speculative_algorithm": "EAGLE"},
            {"SCR_AUDIT": "1"},
            "--scr-audit with both",
        ),
        ({}, {"SCR_AUDIT": "0.1"}, "--scr-audit without metrics"),
        ({"tokenizer_worker_num": 2}, {"SGLANG_HTTP_SERVER_APP_PATH": "my:app"}, "another app"),
        ({}, {"SGLANG_RUST_SERVER": "1"}, "the Rust server"),
    ],
)
def test_a_value_or_a_setting_beside_it(monkeypatch, resolved, env, cause):
    for name, value in env.items():
        assert not list(flags.causes(resolved, given=[]))
        monkeypatch.setenv(name, value)
    assert refusal(resolved, given=[]).startswith(cause)


PREFILL, DECODE = ({"disaggregation_mode": mode} for mode in ("prefill", "decode"))
HICACHE = {"enable_hierarchical_cache": True}


@pytest.mark.release
@pytest.mark.parametrize(
    ("resolved", "env", "cause"),
    [
        (PREFILL, {"SCR_REFRESH": "idle"}, "--scr-refresh with --disaggregation-mode"),
        (PREFILL, {"SCR_INFER_SESSIONS": "1"}, "--scr-infer-sessions with --disaggregation-mode"),
        (PREFILL | {"pp_size": 2}, {}, "--pp-size with --disaggregation-mode"),
        (DECODE | {"disaggregation_decode_enable_radix_cache": True}, {}, "would share approx"),
        (DECODE | {"disaggregation_decode_enable_offload_kvcache": True}, {}, "would share approx"),
        ({"pp_size": 2}, {"SCR_AUDIT": "1"}, "--scr-audit with --pp-size"),
        ({"pp_size": 2} | HICACHE, {}, "--enable-hierarchical-cache with --pp-size"),
        ({"enable_prefill_weight_versions": True} | HICACHE, {}, "versions with HiCache"),
    ],
)
def test_what_a_deployment_rules_out(monkeypatch, resolved, env, cause):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert cause in refusal(resolved)


@pytest.mark.release
def test_separate_servers_need_the_release_that_passes_reports_on():
    for resolved in (PREFILL, DECODE | {"disable_radix_cache": True}):
        ways_out = [cause.way_out for cause in flags.causes(resolved, given=[])]
        assert ways_out == ["install SGLang 1.0.1"] * (VERSION == "0.5.23")


def test_a_flag_of_a_later_release():
    assert refusal({"enable_novelty": True}).startswith("--enable-novelty, which is not in SGLang")
    assert not list(flags.causes({"enable_novelty": True}, given=[]))


def test_nobody_is_told_to_drop_a_flag_that_sglang_set():
    assert refusal({"disable_radix_cache": True}, given=[]).endswith("without Suffix Cache Reuse")


MODELS = {
    "deepseek_v32": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_topk": 2048,
        "index_head_dim": 128,
    },
    "deepseek_v3": {"architectures": ["DeepseekV3ForCausalLM"]},
    "gpt_oss": {"architectures": ["GptOssForCausalLM"]},
    "qwen3_next": {"architectures": ["Qwen3NextForCausalLM"]},
    "bert": {"architectures": ["BertModel"]},
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    },
    "falcon_h1": {"architectures": ["FalconH1ForCausalLM"], "mamba_d_state": 256},
    "llama4_text": {"architectures": ["Llama4ForCausalLM"], "attention_chunk_size": 8192},
}


def test_advice_only_where_it_helps(lab):
    found = lab.call("support.configs:refusals", MODELS, env={"SCR_REFRESH": "idle"})
    # Replay has only the file to go by, and must know the same of it.
    in_file = {
        kind for kind, own in MODELS.items() if Profile.of({"model_type": kind, **own}).refused
    }
    assert in_file == {kind for kind in found if found[kind].endswith("without Suffix Cache Reuse")}
    hopeless = {
        "deepseek_v32": "sparse-attention indexer",
        "falcon_h1": "recurrent layers",
    }
    for kind, cause in hopeless.items():
        assert f"does not support the {cause}" in found[kind]
        assert found[kind].endswith("flex_attention: serve it without Suffix Cache Reuse")
    assert found["deepseek_v3"].endswith("one of fa3, flashinfer, trtllm_mla, triton")
    assert "with a sliding-window pool: drop the flag;\n  nor the attention" in found["gpt_oss"]
    for cause in ("NGRAM of breadth 1", "without chunked prefill", "strategy novel"):
        assert cause in found["qwen3_next"]
    for cause in ("flex_attention: set --attention-backend fa3", "speculation with chunked"):
        assert cause in found["llama4_text"]
    lagging = {"mamba_radix_cache_strategy": "no_buffer", "enable_linear_replayssm_spec": True}
    hybrid = lab.call("support.configs:refusals", {"qwen3_next": MODELS["qwen3_next"]}, lagging)
    assert "--enable-linear-replayssm-spec with no_buffer: set" in hybrid["qwen3_next"]
    assert "the dynamic position embedding" in found["llama"]
    assert "which is not a decoder that generates" in found["bert"]
