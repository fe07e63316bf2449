"""Each model family, tiny and random, in the real server against the oracle."""

import pytest

slow, release = pytest.mark.slow, pytest.mark.release


@pytest.mark.parametrize(
    ("family", "flags", "turns"),
    [
        pytest.param("llama3", "--page-size 16 --chunked-prefill-size 64", 16, marks=release),
        ("yarn", "--page-size 128", 16),
        ("qwen3", "--page-size 16 --chunked-prefill-size -1 --disable-overlap-schedule", 16),
        pytest.param(
            "mistral", "--tp-size 2 --chunked-prefill-size 64", 16, marks=pytest.mark.ranks
        ),
        ("gemma3", "--disable-hybrid-swa-memory", 8),  # It has a RoPE base for each kind of layer.
        ("qwen3_5_moe", "--enable-mixed-chunk --scr-hybrid-prefix reuse", 8),
        pytest.param("deepseek_v3", "", 8, marks=release),
        ("kimi_linear", "--chunked-prefill-size 128", 8),
        pytest.param("granite_h", "--scr-hybrid-prefix reuse", 8, marks=release),
        pytest.param("kimi_linear", "--page-size 64", 8, marks=slow),
        pytest.param("llama4", "--chunked-prefill-size 100 --page-size 4", 16, marks=slow),
        pytest.param("qwen2", "--page-size 64 --chunked-prefill-size 64", 16, marks=slow),
        pytest.param("qwen3_next", "", 8, marks=slow),
    ],
)
def test_chain(lab, family, flags, turns):
    """Families and scheduler settings are independent, so each server tries one of each."""
    with lab.serve(*flags.split(), model=lab.model(family)) as running:
        running.run_chain(turns, seed=family)


def test_a_model_outside_the_flop_model_and_turns_beyond_the_record_limit(lab, editor):
    """The config gets a field that the FLOP model cannot read, as Gemma 3n's and DBRX's have."""
    flags = ["--json-model-override-args", '{"num_experts_per_tok": [2]}', "--enable-metrics"]
    with lab.serve(*flags, "--scr-max-record-tokens", 3000) as running:
        assert running.client.info()["scr"]["flops"] is None
        running.run_chain(2)
        assert "flops_saved_total" not in running.client.metrics()

        long = editor.text(4002)
        turns = [running.client.generate(long[n:], 1, session_id="long") for n in range(3)]
        assert [turn.report.reason for turn in turns] == ["first_turn", "evicted", "evicted"]


def test_latent_attention_drops_a_plan_that_would_be_slower(lab, editor):
    with lab.serve("--page-size", 64, model=lab.model("deepseek_v3")) as running:
        session, old = running.session(), editor.text(300)
        session.send(old)
        assert session.send(editor.text(1400) + old[100:]).reason == "no_gain"
        assert session.send(session.tokens[:100] + session.tokens[200:]).reused_tokens > 1200
        # Its last page is a span, but only like a prefix.
        assert session.send(session.tokens + editor.text(300)).computed_tokens <= 301


def test_one_token_in_sixty_changes(tiny, editor):
    session, old = tiny.session(), editor.text(4000)
    session.send(old, 1)
    new = [token + (place % 60 == 59) for place, token in enumerate(old)]
    report = session.send(new, 1)
    # Random tokens recur by chance, and are then taken for mentions.
    assert report.computed_tokens - report.mention_tokens <= 900


@pytest.mark.cpu_only
@pytest.mark.slow
def test_latent_attention_through_sglangs_triton_backend(lab):
    flags = ["--attention-backend", "triton", "--max-running-requests", 2, "--skip-server-warmup"]
    flags += ["--scr-repair-tokens", 4, "--scr-min-span-tokens", 8, "--scr-tail-tokens", 2]
    with lab.serve(*flags, model=lab.model("deepseek_v3"), interpret=True) as running:
        assert "relocating with TritonRelocator" in running.server.output()
        running.run_chain(3, size=80, new_tokens=1)
