"""The cookbook's commands on each card, as SGLang resolves them there, through a start and an edit.

All are resolved and checked in every run. `-m slow` serves those that `IN_CI` leaves out.
"""

import json
import re
from functools import cache

import pytest
from support.cards import MEMORY, STAND_INS
from support.commands import ACCEPTED, DEPLOYED, PLAIN

from scr_sglang.releases import release
from scrbench import drafts
from scrbench.oracle import TOLERANCES

pytestmark = [pytest.mark.cpu_only, pytest.mark.xdist_group("cards")]

COMMANDS = ACCEPTED | PLAIN | DEPLOYED
if not release.hands_over_reports:
    del COMMANDS["apart"]
# SGLang has the first one's backend for one card, and no other backend keeps Llama 4's chunks.
ONLY_ON = {"kimi-k2-tokenspeed": 100, "llama4": 90}
LAUNCHES = [(n, card) for n in COMMANDS for card in MEMORY if ONLY_ON.get(n, card) == card]
# Every backend, and each wiring of FlashInfer's two. True if it also runs on the second release.
IN_CI = {
    ("gemma3", 120): True,
    ("qwen3.8", 80): False,
    ("qwen3.6-latency", 80): False,
    ("qwen3.8-draft", 100): True,
    ("gpt-oss-draft", 90): False,
    ("gemma4", 90): False,
    ("devstral-small-2", 100): False,
    ("kimi-k2", 100): False,
    ("llama4", 90): False,
}
CLASSES = {
    "fa3": "FlashAttentionBackend",
    "flashinfer": "FlashInferAttnBackend",
    "triton": "TritonAttnBackend",
    "trtllm_mha": "TRTLLMHAAttnBackend",
    "trtllm_mla": "TRTLLMMLABackend",
    "cutedsl_mla": "CuteDslMLAPrefillBackend",
}
# On sm_80, sm_90, sm_100 and sm_120, as docs/support.md has them.
USUAL = ["flashinfer", "fa3", "trtllm_mha", "flashinfer"]
UNUSUAL = {
    "qwen3.8": ["flashinfer"] * 4,
    "kimi-k2-tokenspeed": ["cutedsl_mla"],
    "llama4": ["fa3"],
    **{n: ["triton", "triton", "trtllm_mha", "triton"] for n in ("gemma4", "gemma4-latency")},
    **{n: ["triton", "fa3", "trtllm_mha", "triton"] for n in ("gpt-oss", "gpt-oss-draft")},
    **{n: ["triton", "fa3", "trtllm_mla", "triton"] for n in ("kimi-k2", "kimi-k2-throughput")},
    **{
        name: ["flashinfer", "fa3", "triton", "flashinfer"]
        for name in ("qwen3.5-no-mtp", "qwen3.6-throughput", "qwen3-coder-next")
    },
}


def marks(launch):
    if launch not in IN_CI:
        return [pytest.mark.slow]
    return [pytest.mark.release] * IN_CI[launch]


@pytest.fixture(scope="module")
def command(lab, tmp_path_factory):
    """Gives a command's model and flags."""

    @cache
    def with_draft(family, algorithm, bias):
        llama = lab.model() if algorithm == "EAGLE3" else None
        folder = tmp_path_factory.mktemp("m")
        return drafts.build(algorithm, lab.model(family), folder, llama=llama, bias=bias)

    def build(name):
        family, flags, draft = COMMANDS[name]
        bias = 1 if "fp8" in flags else 20  # It multiplies the cache's rounding too.
        model, more = with_draft(family, draft, bias) if draft else (lab.model(family), [])
        return model, [*flags.split(), *map(str, more)]

    return build


@pytest.fixture(scope="module")
def verdicts(lab, command):
    role = {"apart": ["--disaggregation-mode", "prefill"]}
    asked = [([str(command(n)[0]), *command(n)[1], *role.get(n, ())], card) for n, card in LAUNCHES]
    found = lab.call("support.cards:verdicts", *asked, interpret=True)
    return dict(zip(LAUNCHES, found, strict=True))


@pytest.fixture(scope="module")
def served():
    """The results that have passed, each with the launch that gave it."""
    return {}


@pytest.mark.release
def test_no_command_is_refused_and_each_card_gets_its_backend(verdicts):
    assert {
        launch: found["refusal"] for launch, found in verdicts.items() if found["refusal"]
    } == {}
    found = {name: [] for name in COMMANDS}
    for (name, _), verdict in verdicts.items():
        found[name].append(verdict["flags"]["attention_backend"])
    assert found == {name: UNUSUAL.get(name, USUAL) for name in COMMANDS}


@pytest.mark.parametrize(
    ("name", "card"), [pytest.param(*launch, marks=marks(launch)) for launch in LAUNCHES]
)
def test_a_start_and_an_edit(lab, editor, monkeypatch, command, verdicts, served, name, card):
    resolved = verdicts[name, card]["flags"]
    result = resolved | dict.fromkeys([*STAND_INS, "random_seed", "launch_command"])
    result["cuda_graph_config"] = graphs = resolved["cuda_graph_config"]["prefill"]["backend"]
    if (result := json.dumps(result)) in served:
        pytest.skip(f"it resolves as {served[result]} does")

    model, flags = command(name)
    # Two rows, so that the edit has more gaps than the backend's own buffers have room for.
    flags += ["--max-running-requests", 2, "--max-mamba-cache-size", 32]
    serve = lab.serve_apart if name == "apart" else lab.serve
    with serve(*flags, model=model, card=card) as running:
        backend, log = resolved["attention_backend"], running.server.output()
        assert f"{CLASSES[backend]}.forward_extend" in log
        assert "relocating with TritonRelocator" in log
        assert not re.findall("will not replay.*|will reuse no span.*", log)

        session, blocks = running.session(), [editor.text(100) for _ in range(5)]
        if resolved["kv_cache_dtype"] == "fp8_e4m3":
            session.oracle.tolerance = TOLERANCES["fp8_e4m3"]
        if backend == "triton" and name in ("gpt-oss", "gemma4"):
            # Its decoding is one key short of the window. Verifying a draft is not.
            monkeypatch.setattr(running.oracle, "decoding_window", 127)
        session.send([token for block in blocks for token in editor.text(3) + block], 3)
        report = session.send([token for block in blocks for token in block], 3)
        assert len(report.spans) >= 5
        assert running.oracle.exact_error(session.prompt, session.reply) > session.oracle.tolerance
        # SGLang captures no graph of the Transformers backend, and we replay none of the others.
        replays = graphs == "breakable" and not name.startswith(("smollm3", "kimi", "pipe"))
        replays &= name != "nemotron-3" or card == 120  # SGLang has its graph only there.
        passes = re.findall(r"Prefill batch.* graph: (\w+)", running.server.output())
        assert passes[-1] == str(replays)
    served[result] = f"{name} on sm_{card}"
