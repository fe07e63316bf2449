"""Pressure, cancellation and change under running sessions."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import RETRACT_OFTEN, evicted, retracted_with_spans, wait_for

from scrbench import tiny as checkpoints
from scrbench.client import Client, request_body

release = pytest.mark.release

POOL = 4096


@pytest.fixture(scope="module")
def cramped(lab):
    flags = ["--max-total-tokens", POOL, "--page-size", 16, "--chunked-prefill-size", 256]
    with lab.serve(*flags, "--enable-mixed-chunk", "--scr-pool-fraction", 1) as running:
        yield running


def edited_session(running, editor, size=600, **fields):
    session, old = running.session(**fields), editor.text(size)
    session.send(old)
    assert session.send(old[:50] + old[90:]).spans
    return session


def wait_until_idle(running):
    wait_for(lambda: not running.client.usage()["pinned_slots"])


@release
def test_twelve_sessions_that_need_twice_the_pool(cramped, editor):
    cramped.run_chains_until(evicted, 12, 5, POOL * 2 // 12)
    edited_session(cramped, editor)
    cramped.assert_exact(editor.text(POOL - 40))
    assert cramped.client.usage()["idle_slots"] == 0


def test_a_side_request_takes_only_the_room_that_it_lacks(cramped, editor):
    session = edited_session(cramped, editor, size=POOL * 3 // 4)
    main = session.tokens
    assert session.send(editor.text(20) + main[-POOL // 3 :]).reused_tokens > POOL // 4
    assert session.send(main + editor.text(10)).computed_tokens < POOL // 6


def test_an_evicted_session_starts_again(cramped, editor):
    session = edited_session(cramped, editor)
    cramped.client.generate(editor.text(POOL - 100))
    assert session.send(session.tokens[:20] + session.tokens[70:]).reason == "evicted"
    assert session.send(session.tokens[:200] + session.tokens[270:]).spans


def test_spans_in_a_batch_with_decoding_rows(cramped, editor):
    """SGLang mixes only batches that return no logprobs, so those are asked for afterwards."""
    cramped.client.flush()
    session, other = edited_session(cramped, editor), editor.text(50)
    with ThreadPoolExecutor(1) as pool:
        decoding = pool.submit(cramped.client.generate, other, 200, return_logprob=False)
        while not decoding.done():
            tokens = session.tokens
            assert session.send(tokens[:90] + tokens[100:] + [7] * 6, return_logprob=False).spans
    assert cramped.oracle.exact_error(other, decoding.result()) < cramped.lab.tolerance
    assert session.send([*session.tokens, 7]).spans


@release
def test_spans_do_not_make_a_second_unfinished_prefill(cramped, editor):
    """With a decoding row, the long prompt leaves 15 tokens of budget: enough to reach a span."""
    cramped.client.flush()
    session, old = cramped.session(), editor.text(300)
    session.send(old)
    body = request_body(editor.text(20), 500, stream=True)
    with cramped.client.http.stream("POST", "/generate", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        prompts = [editor.text(700), old[10:] + editor.text(100)]
        _, edit = session.send_together(prompts, scr={"repair_tokens": 4})
    assert edit.spans


@pytest.mark.parametrize(
    "overlap",
    [pytest.param([], marks=release), ["--disable-overlap-schedule"]],
    ids=["overlap", "serial"],
)
def test_retraction(lab, overlap):
    with lab.serve("--page-size", 4, *overlap, env=RETRACT_OFTEN) as running:
        running.run_chains_until(retracted_with_spans, 4, 3, 400, new_tokens=20)
        wait_until_idle(running)


@release
def test_parallel_requests_and_samples_of_one_session(tiny, editor):
    session = edited_session(tiny, editor)
    tokens = session.tokens
    prompts = [tokens + editor.text(9), tokens[:200] + tokens[260:], tokens[100:]]
    assert all(report.spans for report in session.send_together(prompts))

    prompt = prompts[1][:300] + prompts[1][330:]
    sampled = {"temperature": 1.0}
    replies = tiny.client.samples(prompt, 6, 5, session_id=session.id, sampling_params=sampled)
    assert len({tuple(reply.tokens) for reply in replies}) == 5
    assert all(session.check(prompt, reply).spans for reply in replies)
    assert session.send(prompt + replies[0].tokens + [7]).computed_tokens <= 8


@release
@pytest.mark.parametrize("when", ["prefill", "decode"])
def test_a_client_gives_up(cramped, editor, when):
    cramped.client.flush()
    session = edited_session(cramped, editor)
    tokens = session.tokens
    prompt = tokens[:100] + tokens[140:] + editor.text(2000 if when == "prefill" else 5)
    body = request_body(prompt, 500, session_id=session.id, stream=True, rid=session.id)
    with cramped.client.http.stream("POST", "/generate", json=body) as response:
        if when == "decode":
            next(response.iter_lines())
        else:
            wait_for(lambda: cramped.client.usage()["pinned_slots"], 0.002)
            cramped.client.post("/abort_request", rid=session.id)
            assert '"abort"' in response.read().decode()
    wait_until_idle(cramped)

    # The oracle never saw that request's answer, so it is told what the server kept.
    spans = cramped.client.generate(prompt[:520], 1, session_id=session.id).report.spans
    assert spans
    assert session.send(tokens[:30] + tokens[60:], scr={"exact": True}).reason == "exact"
    assert session.send(session.tokens[40:]).spans


def test_a_flush_ends_sessions(tiny, editor):
    session = edited_session(tiny, editor)
    tiny.client.flush()
    assert not any(tiny.client.usage().values())
    assert session.send(session.tokens[30:]).reason == "first_turn"


def test_a_request_older_than_exact_keeps_nothing(tiny, editor):
    session = edited_session(tiny, editor)
    prompt = session.tokens + editor.text(5)
    body = request_body(prompt, 250, session_id=session.id, stream=True)
    with tiny.client.http.stream("POST", "/generate", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        session.send(editor.text(20), scr={"exact": True})
        assert tiny.client.usage()["pinned_slots"]  # The older request is still running.
        list(lines)
    tiny.assert_exact(prompt, session_id=session.id)


def test_bounds_on_sessions(lab, editor):
    flags = ["--scr-max-sessions", 2, "--scr-session-ttl", 3, "--scr-pool-fraction", 0.05]
    with lab.serve(*flags) as running:
        first, second = edited_session(running, editor), edited_session(running, editor)
        assert running.client.usage()["idle_slots"] <= 0.05 * 16384
        running.session().send(editor.text(9))
        assert first.send(first.tokens[30:]).reason == "first_turn"
        assert running.client.usage()["sessions"] == 2
        time.sleep(3.1)
        second.send(editor.text(9))
        assert running.client.usage()["sessions"] == 1


@release
def test_a_weight_update_ends_sessions_even_without_a_flush(lab, editor):
    with lab.serve("--admin-api-key", "sesame") as running:
        session = edited_session(running, editor)
        running.model = lab.model(seed=1)
        Client(running.server.url, "sesame").post(
            "/update_weights_from_disk", model_path=str(running.model), flush_cache=False
        )
        # No common prefix: without a flush, SGLang's own tree still has the old entries.
        reply = running.assert_exact(session.tokens[30:], session_id=session.id)
        assert reply.report.reason == "first_turn"


def test_adapters_do_not_share_a_session(lab, editor, tmp_path):
    adapter, merged = checkpoints.build_adapter(lab.model(), tmp_path)
    flags = ["--lora-paths", f"tuned={adapter}", "--lora-backend", "torch_native"]
    with lab.serve(*flags, env={"TEST_PATCH": "support.faults:no_pinned_memory"}) as running:
        session = edited_session(running, editor)
        running.model = merged
        tuned = running.session(session_id=session.id, lora_path="tuned")
        assert tuned.send(session.tokens[30:]).reason == "first_turn"
        assert tuned.send(tuned.tokens[:100] + tuned.tokens[150:]).spans
        assert session.send(session.tokens[:200] + session.tokens[250:]).spans
