"""Models that SGLang serves through Transformers' own classes."""

import pytest
from huggingface_hub import snapshot_download

from scr.config import DEFAULT_MODEL
from scrbench import tiny
from scrbench.oracle import token_errors
from scrbench.server import StartError

FORCED = ["--model-impl", "transformers"]


@pytest.mark.release
def test_smollm3_has_layers_without_rope(lab, editor, monkeypatch):
    with lab.serve(model=lab.model("smollm3")) as running:
        assert "Using Transformers backend" in running.server.output()
        running.run_chain(8)

        session, old, oracle = running.session(), editor.text(400), running.oracle
        session.send(old)
        source, report = session.oracle.history[-1], session.send(old[100:])
    assert oracle.rotating_layers == {0, 2}
    monkeypatch.setattr(oracle, "rotating_layers", {0, 1, 2, 3})
    all_turned = oracle.run(session.prompt, session.reply.tokens, report.spans, source)
    assert max(token_errors(all_turned, session.reply)) > 2 * lab.tolerance


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("cohere", []),  # Its pairs are interleaved.
        pytest.param("gemma3", ["--disable-hybrid-swa-memory"], marks=pytest.mark.slow),
        pytest.param("smollm3", ["--tp-size", 2], marks=[pytest.mark.slow, pytest.mark.ranks]),
    ],
)
def test_each_layers_rotation_is_found(lab, monkeypatch, family, flags):
    with lab.serve(*FORCED, *flags, model=lab.model(family)) as running:
        assert "Using Transformers backend" in running.server.output()
        # That backend's window is one key longer than Transformers' own.
        monkeypatch.setattr(running.oracle._config, "sliding_window", 129, raising=False)
        running.run_chain(6)


@pytest.mark.slow
def test_smollm2(lab):
    model = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with lab.serve(*FORCED, model=model) as running:
        assert "Using Transformers backend" in running.server.output()
        running.run_chain(6, size=300)


def test_keys_that_no_rotation_moves_stop_the_start(lab, tmp_path):
    """This family has a norm with weights after RoPE."""
    model = tiny.build("hunyuan", tmp_path)
    message = r"rotation self-check: layer 0's keys .*\. Serve this model without"
    with pytest.raises(StartError, match=message), lab.serve(*FORCED, model=model):
        pass
