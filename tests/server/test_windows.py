"""Models whose sliding-window layers have a pool of their own: gpt-oss and Gemma 4."""

import pytest
from support.servers import FIXED_REPAIR, RETRACT_OFTEN, retracted_with_spans

from scrbench import drafts, traffic

WINDOW = 127  # The entries before it that a token reads.
POISON = {"TEST_PATCH": "support.faults:poison_unowned_windows"}
TIGHT = ["--max-total-tokens", 8192, "--swa-full-tokens-ratio", 0.125, "--max-running-requests", 3]

FAULTS = {
    "window_keys_do_not_rotate": "failed its rotation self-check: layer 0's keys",
    "attention_reads_past_the_window": "failed its gap self-check",
}

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def roomy(lab):
    flags = [*FIXED_REPAIR, "--enable-metrics"]
    with lab.serve(*flags, model=lab.model("gpt_oss"), env=POISON, faults=FAULTS) as running:
        yield running


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("gpt_oss --chunked-prefill-size 256", marks=pytest.mark.variant),
        "gemma4 --page-size 16",
    ],
)
def tight(lab, request):
    """A window pool of 1,024 slots."""
    family, *flags = request.param.split()
    with lab.serve(*TIGHT, *flags, model=lab.model(family), env=POISON) as running:
        yield running


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_covers_the_window_pool(roomy, fault):
    assert FAULTS[fault] in roomy.finding(fault)


def test_an_edit_far_from_the_end_reuses_both_sides(roomy, editor):
    session, old = roomy.session(), editor.text(1200)
    session.send(old)
    # The tree has the text before the edit, but has let go of its window.
    report = session.send(old[:500] + old[540:] + editor.text(20))
    assert report.computed_tokens == 48 + 20
    # That window is the tree's again, as it would be after stock had computed it.
    assert roomy.assert_exact(old[:500] + editor.text(9)).report.prefix_tokens == 500
    # The window entries inside a span have moved with it, so the next edit can be anywhere.
    report = session.send(session.tokens[:800] + session.tokens[830:] + editor.text(20))
    assert report.computed_tokens <= 48 + 21
    assert session.send(session.tokens + editor.text(20)).computed_tokens <= 21


def test_a_rewritten_ending_stays_exact(roomy, editor):
    session, old = roomy.session(), editor.text(700)
    session.send(old, 300)
    for prompt in (session.tokens[:850], old[:690]):  # In the reply, and in the prompt.
        report = session.send(prompt + editor.text(30))
        assert (report.computed_tokens, report.approximate_tokens) == (30, 0)
    assert roomy.assert_exact([*session.tokens, 7]).report.computed_tokens <= 2


def test_approximate_windows_do_not_join_exact_entries(roomy, editor):
    session, old = roomy.session(), editor.text(900)
    session.send(old)
    edited = old[:100] + old[140:]
    assert session.send(edited).approximate_tokens
    roomy.client.generate(edited)  # Now the tree has it all, with its last window alone.
    assert not session.send([*edited, 7, 7]).spans
    session.send(edited[:400] + editor.text(5))
    roomy.assert_exact([*edited[:400], 7])


def test_window_slots_are_shown_and_given_back(roomy, editor):
    roomy.client.flush()
    session = roomy.session()
    session.send(editor.text(600))
    idle = roomy.client.usage()["idle_window_slots"]
    assert idle == roomy.client.metrics()["window_slots:idle"] == 600 - WINDOW - 1
    roomy.client.post("/close_session", session_id=session.id)
    assert not any(roomy.client.usage().values())


@pytest.mark.release
def test_chains_in_a_window_pool_that_evicts(tight):
    tight.run_chains_until(lambda reply: reply.report.approximate_tokens, 3, 8, 360, count=8)


def test_a_span_is_cut_back_to_a_window_that_is_held(tight, editor):
    tight.client.flush()
    # The first windows are soon gone, and the last span needs more than one pass.
    session, old = tight.session(), editor.text(2400)
    session.send(old)
    fixed = {"repair_tokens": 48, "mention_tokens": 0}
    report = session.send(old[:300] + old[320:700] + old[720:] + editor.text(20), scr=fixed)
    # Nothing can follow the first two runs. The third needs its last window alone.
    (span,) = (span for span in report.spans if span.end > 300)
    assert (span.source, span.length) == (768, 2400 - 768)
    assert session.send(session.tokens + editor.text(20)).computed_tokens <= 36


@pytest.mark.parametrize("fields", [{}, {"session_id": "nearly"}], ids=["no id", "a session"])
def test_new_text_that_nearly_fills_the_window_pool(tight, editor, monkeypatch, fields):
    """It would fit the pool, but not beside its prefix's window. Stock waits for ever."""
    monkeypatch.setattr(tight.client.http, "timeout", 60)
    for length in (900, 1010):
        tight.client.flush()
        start = editor.text(200)
        tight.client.generate(start, **fields)
        reply = tight.assert_exact(start + editor.text(length), **fields)
        assert reply.report.prefix_tokens >= 192


@pytest.mark.release
@pytest.mark.parametrize(("held", "fits"), [(400, True), (560, True), (680, False), (840, False)])
def test_sources_that_nearly_fill_the_window_pool(tight, editor, monkeypatch, held, fits):
    """Between chunks the request also holds its own window, and the tree's before its spans."""
    monkeypatch.setattr(tight.client.http, "timeout", 60)
    tight.client.flush()
    session, old = tight.session(), editor.text(held)
    session.send(old, 1)
    new, before = editor.text(200), tight.server.output().count("Prefill batch")
    for start in range(0, held, 120):
        new += old[start : start + 120] + editor.text(10)
    report = session.send(new, 1, scr={"repair_tokens": 0, "mention_tokens": 0})
    assert report.reason == (None if fits else "allocation_failed")
    assert (report.reused_tokens >= held - 16) == fits
    assert tight.server.output().count("Prefill batch") - before <= len(new) // WINDOW + 2


@pytest.mark.release
def test_the_spare_goes_before_other_users_windows(tight, editor):
    tight.client.flush()
    others = [editor.text(200) for _ in range(2)]
    for prompt in others:
        tight.client.generate(prompt)
    session = tight.session()
    for _ in range(3):
        session.send(editor.text(270), 2)
    for prompt in others:
        assert tight.assert_exact([*prompt, 7]).report.prefix_tokens >= 192


def test_retraction_and_a_draft(lab, tmp_path):
    model, flags = drafts.build("EAGLE3", lab.model("gpt_oss"), tmp_path, llama=lab.model())
    with lab.serve(*flags, *TIGHT, model=model, env=POISON | RETRACT_OFTEN) as running:
        running.run_chains_until(retracted_with_spans, 3, 3, 400, new_tokens=16)


@pytest.mark.release
def test_window_entries_park_with_their_session(lab, editor):
    flags = ["--enable-hierarchical-cache", "--hicache-ratio", 8, "--max-total-tokens", 2048]
    with lab.serve(*flags, *FIXED_REPAIR, model=lab.model("gpt_oss"), env=POISON) as running:
        session, old = running.session(), editor.text(700)
        session.send(old)
        session.send(old[:50] + old[90:] + editor.text(20))
        for cut in (0, 30):
            for _ in range(8):
                running.client.generate(editor.text(500), 1)
            usage = running.client.usage()
            assert usage["parked_window_slots"] > 500 > WINDOW > usage["idle_window_slots"]
            prompt = session.tokens[:400] + session.tokens[400 + cut :] + editor.text(20)
            assert session.send(prompt).computed_tokens <= 21 + 48 * bool(cut)
        running.client.post("/close_session", session_id=session.id)
        assert not any(running.client.usage().values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_through_sglangs_triton_backend(lab, editor, monkeypatch, family):
    """That backend decodes with a window one key short of its prefill's. So does the oracle."""
    flags = ["--attention-backend", "triton", "--max-running-requests", 2, "--skip-server-warmup"]
    flags += ["--scr-repair-tokens", 4, "--scr-min-span-tokens", 8, "--scr-tail-tokens", 2]
    model = lab.model(family, sliding_window=16)
    with lab.serve(*flags, model=model, env=POISON, interpret=True) as running:
        assert "relocating with TritonRelocator" in running.server.output()
        prompt = editor.text(40)
        assert running.oracle.exact_error(prompt, running.client.generate(prompt, 2)) > 1e-3
        monkeypatch.setattr(running.oracle, "decoding_window", 15)
        running.run_chain(3, size=80, new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [0.8, 0.1])
def test_random_traffic_costs_no_more_than_stock(lab, ratio):
    flags = ["--max-total-tokens", 8192, "--swa-full-tokens-ratio", ratio]
    with lab.serve(*flags, "--max-running-requests", 2, model=lab.model("gpt_oss")) as running:
        assert max(traffic.compare(running.client, traffic.mixed, seed=1).values()) <= 1.05
