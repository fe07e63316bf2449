"""The self-check finds planted faults, passes what is right, and never hangs a start."""

import re

import pytest

from scrbench.server import StartError

pytestmark = pytest.mark.cpu_only

GRAPHS = ["--cuda-graph-backend-prefill", "breakable", "--cuda-graph-bs-prefill", 48, 128]
SMALL = ["--max-running-requests", 2, "--skip-server-warmup"]
OTHERS = ("llama", "llama3", "yarn", "qwen2", "qwen3", "mistral", "ministral3", "minimax_m2")
OTHERS += ("gemma3", "gemma4", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "qwen3_next", "smollm3")
OTHERS += ("qwen3_5_moe_vision", "nemotron_h", "granite_h", "kimi_linear", "llama4")


def patch(fault):
    return {"TEST_PATCH": f"support.faults:{fault}"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_planted_faults_are_found_and_the_server_then_starts_as_if_there_were_none(lab, dtype):
    expected = {
        "wrong_layout": "failed its rotation self-check: layer 0",
        "a_gap_is_one_position_off": "failed its gap self-check: layer 0's keys",
        "a_gap_sees_too_little": "failed its gap self-check: layer 1",
        "noisy_experts_and_a_wrong_gap": "failed its gap self-check: layer [12]",
    }
    with lab.serve("--dtype", dtype, faults=[*expected, "noisy_experts"]) as running:
        running.assert_findings(expected)
        # Right gaps pass on a noisy device, though far beyond the dtype's rounding.
        assert (
            float(re.search(r"passed:.* gaps (\S+),", running.finding("noisy_experts"))[1]) > 0.16
        )
        if dtype == "float32":
            running.run_chain(4)


@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS),
    ],
)
def test_a_deep_model_in_bfloat16(lab, editor, family):
    """Rounding errors grow with depth, most of all beside sinks and among experts."""
    model, old = lab.model(family, layers=24, dtype="bfloat16"), editor.text(200)
    env = {"TEST_PATCH": "support.gpu_backends:minimax_norm"}
    with lab.serve(*SMALL, "--dtype", "bfloat16", model=model, env=env) as running:
        assert running.client.info()["scr"]["reuses_images"] == family.endswith("vision")
        running.client.generate(old, 1, session_id="deep")
        assert running.client.generate(old[20:], 1, session_id="deep").report.spans


@pytest.mark.ranks
def test_ranks_agree_before_the_next_pass(lab):
    model, env = lab.model("qwen3_5_vision"), patch("one_rank_fails_among_images")
    with lab.serve(*GRAPHS, *SMALL, "--tp-size", 2, model=model, env=env) as running:
        assert "will reuse no span: planted values" in running.server.output()
        settings = running.client.info()["scr"]
        assert (settings["replays_graphs"], settings["reuses_images"]) == (True, False)
        running.run_chain(2)


@pytest.mark.slow
@pytest.mark.ranks
def test_a_rank_that_leaves_the_others_within_a_pass_ends_the_start(lab):
    serving = lab.serve(*GRAPHS, "--tp-size", 2, env=patch("one_rank_raises_within_a_pass"))
    with pytest.raises(StartError, match="failed on this rank alone"), serving:
        pass
