"""Idle refresh and the staleness bound keep the error from compounding."""

from itertools import pairwise

import pytest
from support.servers import wait_for

CHUNK = 64


@pytest.fixture(
    scope="module",
    params=[
        f"--page-size 16 --chunked-prefill-size {CHUNK}",
        pytest.param(
            f"--tp-size 2 --scr-refresh-chunk-tokens {CHUNK}",
            marks=[pytest.mark.ranks, pytest.mark.slow],
        ),
    ],
)
def refreshing(request, lab):
    flags = ["--scr-refresh", "idle", "--enable-metrics", *request.param.split()]
    env = {"TEST_PATCH": "support.faults:refresh_waits_for_a_request"}
    with lab.serve(*flags, env=env) as running:
        yield running


def pause(running):
    wait_for(lambda: not any(map(running.client.usage().get, ("idle_slots", "pinned_slots"))))


def test_the_turn_after_a_pause_is_exact_through_many_edits(refreshing, editor):
    session = refreshing.session(cache_salt="salt", extra_key="key")
    session.send(editor.text(400))
    for _ in range(20 if refreshing.client.info()["tp_size"] == 1 else 10):
        # The oracle holds this turn to a splice of exact entries: no error is handed on.
        tokens = session.tokens
        assert session.send(tokens[:100] + editor.text(5) + tokens[123:]).approximate_tokens
        pause(refreshing)
        report = session.send(session.tokens + editor.text(10))
        assert (report.approximate_tokens, report.spans) == (0, ())
        assert report.computed_tokens <= 10 + 16


@pytest.mark.cpu_only
def test_a_request_waits_for_one_chunk_and_the_refresh_goes_on(refreshing, editor):
    def counts():
        values = refreshing.client.metrics()
        return values.get("refresh_tokens_total", 0), values["prompt_tokens_total:computed"]

    old = editor.text(1200)
    refreshing.client.generate(old, 1, session_id="long")
    history = [counts()]
    edit = refreshing.client.generate(old[100:], 1, session_id="long").report
    for _ in range(10):
        refreshing.assert_exact(editor.text(8))
        history.append(counts())
    assert max(now[0] - then[0] for then, now in pairwise(history)) == CHUNK

    pause(refreshing)
    refreshed, computed = (now - then for now, then in zip(counts(), history[0], strict=True))
    assert computed == edit.computed_tokens + 10 * 8
    assert 1100 - edit.spans[0].target - 16 < refreshed <= 1100 - edit.spans[0].target


@pytest.mark.parametrize(
    ("setup", "states"),  # Without a buffer the tree takes more of them, and a refresh evicts none.
    [
        pytest.param("extra_buffer --page-size 16", 13, marks=pytest.mark.release),
        pytest.param("no_buffer --disable-overlap-schedule", 18, marks=pytest.mark.slow),
    ],
)
def test_a_hybrid_is_exact_after_a_pause_that_was_interrupted_at_every_chunk(
    lab, editor, setup, states
):
    flags = ["--scr-refresh", "idle", "--scr-refresh-chunk-tokens", CHUNK, "--enable-metrics"]
    flags += ["--max-running-requests", 1, "--mamba-radix-cache-strategy", *setup.split()]
    env = {"TEST_PATCH": "support.faults:refresh_waits_for_a_request"}
    with lab.serve(
        *flags, "--max-mamba-cache-size", states, model=lab.model("qwen3_5"), env=env
    ) as running:
        session, seen = running.session(cache_salt="salt"), [0]
        session.send(editor.text(900))  # More chunks than there are free states.
        for _ in range(2):
            # The oracle holds the second edit to a splice from an exact transcript.
            assert session.send(session.tokens[:70] + session.tokens[90:], 40).approximate_tokens
            while running.client.metrics()["slots:idle"] > 2 * CHUNK:
                assert len(seen) < 120
                running.client.generate([300, 301], 1)  # Always the same, so it takes one state.
                seen.append(running.client.metrics().get("refresh_tokens_total", 0))
            for text in (session.prompt[:-2], session.tokens):  # Without the reply, and with it.
                report = session.send(text + editor.text(10))
                assert (report.approximate_tokens, report.spans) == (0, ())
                assert report.computed_tokens <= 10 + 8 + CHUNK
        assert max(now - then for then, now in pairwise(seen)) == CHUNK


def test_a_refresh_in_a_full_pool_evicts_nobody(lab, editor):
    flags = ["--scr-refresh", "idle", "--max-total-tokens", 2048, "--scr-pool-fraction", 1]
    with lab.serve(*flags, "--skip-server-warmup", "--enable-metrics") as running:
        bystander, session, old = running.session(), running.session(), editor.text(800)
        bystander.send(editor.text(440), 1)
        session.send(old, 1)
        assert session.send(old[10:], 1).spans  # Now 18 slots are free.
        # The scheduler does not hear of these calls.
        wait_for(lambda: not running.client.metrics()["slots:idle"])
        assert bystander.send(bystander.tokens, 1).computed_tokens == 1
        assert session.send(session.tokens, 1).computed_tokens == 1


def test_the_staleness_bound(lab, editor):
    """With room for one record, so that it cannot go back to the first."""
    with lab.serve("--scr-max-staleness", 3, "--scr-max-record-tokens", 400) as running:
        session, text = running.session(), editor.text(300)
        reports = [session.send(editor.text(5) + text) for _ in range(9)]
        assert [report.reason for report in reports[1:]] == [None, None, None, "max_staleness"] * 2
        assert reports[1].approximate_tokens == 305 - reports[1].spans[0].target
        assert reports[4].approximate_tokens == 0
