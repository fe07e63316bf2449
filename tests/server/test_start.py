"""What cannot be served rightly stops the start, by name."""

import pytest

from scr_sglang.support import UnsupportedError, _check_hybrid, check_flags
from scrbench import tiny
from scrbench.server import StartError


def assert_refused(lab, message, *flags, **arguments):
    with pytest.raises(StartError, match=message), lab.serve(*flags, **arguments):
        pass


@pytest.mark.release
def test_a_flag(lab):
    assert_refused(lab, "does not support --strip-thinking-cache: drop", "--strip-thinking-cache")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"enable_hierarchical_cache": True}, "--enable-hierarchical-cache"),
        ({"speculative_algorithm": "EAGLE"}, "--speculative-algorithm"),
        ({"disaggregation_mode": "prefill"}, "--disaggregation-mode"),
        ({"pp_size": 2}, "--pp-size"),
        ({"attention_backend": "flex_attention"}, "flex_attention: set --attention-backend"),
    ],
)
def test_other_flags(flags, name):
    with pytest.raises(UnsupportedError, match=name):
        check_flags(flags)


def test_frequencies_that_vary_with_length(lab, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.build("llama", tmp_path, rope_parameters=rope)
    assert_refused(lab, "does not support the position embedding DynamicNTK", model=model)


def test_refresh_on_a_hybrid(lab):
    model = lab.model("qwen3_5")
    assert_refused(lab, "--scr-refresh on a hybrid", "--scr-refresh", "idle", model=model)


def test_other_recurrent_families():
    with pytest.raises(UnsupportedError, match="the recurrent layers of NemotronHForCausalLM"):
        _check_hybrid("NemotronHForCausalLM", "nemotron_h", {})


def test_learned_positions(lab, tmp_path):
    model = tiny.build("gpt2", tmp_path)
    assert_refused(lab, "GPT2LMHeadModel, whose values depend on absolute positions", model=model)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong_layout", "failed its rotation self-check: layer 0"),
        ("attention_ignores_gaps", "failed its gap self-check"),
        ("a_hook_is_gone", "Scheduler.close_session could not be hooked"),
    ],
)
def test_a_broken_installation(lab, fault, message):
    assert_refused(lab, message, env={"TEST_PATCH": f"support.faults:{fault}"})


@pytest.mark.release
def test_installed_but_not_selected_it_changes_nothing(lab, editor):
    with lab.serve("--scr-disable") as running:
        reply = running.assert_exact(editor.text(99), session_id="a")
        assert "scr" not in reply.meta
        assert "scr" not in running.client.info()
        hooked = [line for line in running.server.output().splitlines() if "hook(s) to" in line]
        assert all("runtime_context.publish" in line for line in hooked)
