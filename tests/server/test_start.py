"""What cannot be served rightly stops the start, by name."""

import re

import pytest

from scrbench import tiny
from scrbench.server import StartError


def assert_refused(lab, message, *flags, **arguments):
    with pytest.raises(StartError, match=message), lab.serve(*flags, **arguments):
        pass


@pytest.mark.release
def test_every_cause_is_named_at_once(lab):
    flags = ["--strip-thinking-cache", "--chunked-prefill-size", -1]
    flags += [
        "--speculative-algorithm",
        "STANDALONE",
        "--speculative-draft-model-path",
        lab.model(),
    ]
    causes = [
        "a hybrid without chunked prefill: set",
        "--strip-thinking-cache: drop",
        "--speculative-algorithm STANDALONE: use one of",
    ]
    assert_refused(lab, "(?s)" + ".*".join(causes), *flags, model=lab.model("qwen3_5"))


def test_no_advice_is_given_where_the_model_would_be_refused_anyway(lab, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.build("llama", tmp_path, rope_parameters=rope)
    message = "dynamic position embedding of LlamaForCausalLM, nor --strip-thinking-cache: serve it"
    assert_refused(lab, message, "--strip-thinking-cache", model=model)


def test_learned_positions(lab, tmp_path):
    model = tiny.build("gpt2", tmp_path)
    assert_refused(lab, "GPT2LMHeadModel, whose values depend on absolute positions", model=model)


@pytest.mark.cpu_only
def test_a_broken_installation(lab):
    env = {"TEST_PATCH": "support.faults:a_hook_is_gone"}
    assert_refused(lab, "Scheduler.close_session could not be hooked", env=env)


@pytest.mark.slow
@pytest.mark.ranks
def test_the_self_checks_batches_are_prepared_for_gathering_ranks(lab):
    flags = ["--tp-size", 2, "--moe-dense-tp-size", 1]
    with lab.serve(*flags, model=lab.model("deepseek_v3")) as running:
        running.run_chain(4)


@pytest.mark.release
def test_installed_but_not_selected_it_changes_nothing(lab, editor):
    with lab.serve("--scr-disable", env={"TEST_PATCH": "support.faults:print_hooks"}) as running:
        reply = running.assert_exact(editor.text(99), session_id="a")
        assert "scr" not in reply.meta
        assert "scr" not in running.client.info()
        owners = set(re.findall(r"hooked by scr_sglang\.(plugin|cpu|\S+)", running.server.output()))
        assert owners - {"cpu"} == {"plugin"}  # Its one hook waits for the flags.
