"""Models that SGLang serves through Transformers' own classes."""

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from scr.config import DEFAULT_MODEL
from scrbench import tiny
from scrbench.oracle import Oracle, SessionOracle, token_errors
from scrbench.server import StartError

FORCED = ["--model-impl", "transformers"]
NOTES = (
    "The team meets on Mondays at nine, and each meeting starts with a review of open tickets. "
    "Releases are cut every second week, after the tests have passed on all platforms. "
    "Invoices go to the accounting office by the last day of the month. "
    "Laptops are replaced every four years, and broken ones go back to the supplier. "
    "The paper archive is kept in Oslo, in the basement of the old office. "
    "Visitors sign in at the front desk and wear a badge while they are in the building."
)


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
        pytest.param("nanochat", [], marks=pytest.mark.slow),  # Its keys turn the other way.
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


@pytest.mark.slow
def test_the_real_smollm3_answers_after_an_edit(lab):
    """It takes 12 GB in float32, so the oracle is loaded once the server has ended."""
    files = ["*.json", "*.jinja", "*.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=files)
    tokenizer, replies = AutoTokenizer.from_pretrained(model), []
    listing = " ".join(f"report-{number}.txt" for number in range(12))
    with lab.serve(
        "--max-total-tokens", 2048, "--mem-fraction-static", 0.85, model=model
    ) as running:
        for output in (listing, "[cleared]"):
            texts = ["You are a helpful assistant. /no_think /system_override"]
            texts += [f"The folder has these files: {output}", "Noted. What else should I know?"]
            texts += [NOTES, "Noted.", "In which city is the archive? Answer with one word."]
            roles = ["system", *["user", "assistant"] * 2, "user"]
            chat = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            replies.append((prompt, running.client.generate(prompt, 3, session_id="chat")))
    _, edited = replies[-1]
    print(edited.report, repr(tokenizer.decode(edited.tokens)))
    assert edited.report.reused_tokens > 50
    assert tokenizer.decode(edited.tokens).strip().startswith("Oslo")
    session = SessionOracle(Oracle(model), lab.tolerance)
    errors = [session.error(*pair) for pair in replies]
    print(errors)
    assert max(errors) < lab.tolerance


def test_keys_that_no_rotation_moves_stop_the_start(lab, tmp_path):
    """This family has a norm with weights after RoPE."""
    model = tiny.build("hunyuan", tmp_path)
    message = r"rotation self-check: layer 0's keys .*\. Serve this model without"
    with pytest.raises(StartError, match=message), lab.serve(*FORCED, model=model):
        pass


@pytest.mark.slow
def test_other_kinds_of_layers_stop_the_start(lab, tmp_path):
    model = tiny.build("smollm3", tmp_path, layer_types=["chunked_attention", "full_attention"] * 2)
    message = "the chunked_attention layers of SmolLM3ForCausalLM on the Transformers backend"
    with pytest.raises(StartError, match=message), lab.serve(model=model):
        pass
