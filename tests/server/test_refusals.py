"""What flags and a model's config alone show to be unsupported, and the advice that is given."""

import json
import subprocess
import sys

import pytest

from scr_sglang.support import UnsupportedError, flags
from scr_sglang.support.refusal import refuse


def refusal(resolved, given=None):
    with pytest.raises(UnsupportedError) as caught:
        refuse(flags.causes(resolved, resolved if given is None else given))
    return str(caught.value).removeprefix("Suffix Cache Reuse does not support ")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_linear_replayssm_spec", True),
        ("disaggregation_mode", "prefill"),
        ("pp_size", 2),
    ],
)
def test_a_guarded_flag(name, value):
    assert refusal({name: value}) == f"--{name.replace('_', '-')}: drop the flag"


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
    "gemma4": {"architectures": ["Gemma4ForConditionalGeneration"]},
    "gpt_oss": {"architectures": ["GptOssForCausalLM"]},
    "nemotron_h": {"architectures": ["NemotronHForCausalLM"]},
}
CHECK = """
import json, pathlib, sys, tempfile
from scr_sglang.cpu import mode
mode.enter(1)
from sglang.srt.configs.model_config import ModelConfig
from scr_sglang.support import UnsupportedError, models, refusal

found = {}
for kind, fields in json.loads(sys.argv[1]).items():
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(json.dumps({"model_type": kind, **fields}))
        flags = dict.fromkeys(["is_embedding", "disable_hybrid_swa_memory"], False)
        flags |= {"prefill_attention_backend": None, "attention_backend": "flex_attention"}
        flags |= {"mamba_radix_cache_strategy": "no_buffer", "chunked_prefill_size": 1}
        try:
            refusal.refuse(models.in_config(ModelConfig(folder), flags))
        except UnsupportedError as error:
            found[kind] = str(error)
print(json.dumps(found))
"""


def test_advice_only_where_it_helps():
    output = subprocess.check_output([sys.executable, "-P", "-c", CHECK, json.dumps(MODELS)])
    found = json.loads(output.splitlines()[-1])
    hopeless = {
        "deepseek_v32": "sparse-attention indexer",
        "gemma4": "proportional position embedding",
        "nemotron_h": "recurrent layers",
    }
    for kind, cause in hopeless.items():
        assert f"does not support the {cause}" in found[kind]
        assert found[kind].endswith("flex_attention: serve it without Suffix Cache Reuse")
    assert found["deepseek_v3"].endswith("one of fa3, flashinfer, trtllm_mla, triton")
    assert "add --disable-hybrid-swa-memory;\n  nor the attention backend" in found["gpt_oss"]
