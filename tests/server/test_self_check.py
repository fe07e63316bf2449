"""The self-check passes what is right, and its optional parts can never stop or hang a start."""

import pytest

from scrbench.server import StartError

pytestmark = pytest.mark.cpu_only

GRAPHS = ["--cuda-graph-backend-prefill", "breakable", "--cuda-graph-bs-prefill", 48, 128]
SMALL = ["--max-running-requests", 2, "--skip-server-warmup"]
OTHERS = ("llama", "llama3", "yarn", "qwen2", "qwen3", "mistral", "ministral3", "minimax_m2")
OTHERS += ("gemma3", "gemma4", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "qwen3_next", "smollm3")


def patch(fault):
    return {"TEST_PATCH": f"support.faults:{fault}"}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("gpt_oss", marks=pytest.mark.release),
        "qwen3_5_moe_vision",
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


def test_optional_checks_that_raise_only_warn(lab):
    model, env = lab.model("qwen3_5_vision"), patch("both_optional_checks_raise")
    with lab.serve(*GRAPHS, *SMALL, model=model, env=env) as running:
        for fallback in ("will not replay the prefill graph", "will reuse no span"):
            assert f"{fallback}: its self-check raised KeyError" in running.server.output()
        settings = running.client.info()["scr"]
        assert (settings["replays_graphs"], settings["reuses_images"]) == (False, False)
        running.run_chain(4)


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
