"""A session's turns reach the replica that holds it."""

import re
from functools import partial

import pytest
from support.servers import wait_for

from scrbench.client import Client

pytestmark = pytest.mark.ranks


def assert_one_prompt_cache_key_idles_no_rank(running):
    def ranks(send):
        logged = len(running.server.output())
        for _ in range(6):
            send(prompt_cache_key="app")
        running.client.usage()  # By now both ranks have logged.
        return set(re.findall(r"DP(\d)[^\n]*Prefill", running.server.output()[logged:]))

    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
    assert ranks(partial(running.client.post, "/v1/chat/completions", **chat)) == {"0", "1"}
    assert ranks(partial(running.client.generate, [500] * 9, 1)) == {"0", "1"}


def test_data_parallel(lab, editor):
    with lab.serve("--dp-size", 2, "--scr-infer-sessions") as running:
        # An odd number, so that round robin would send each second turn astray.
        sessions = [running.session(session_id=f"user {index}") for index in range(5)]
        for session in sessions:
            session.send(editor.text(300))
        for session in sessions * 2:
            assert session.send(session.tokens[:40] + session.tokens[60:]).spans
        assert {session.reply.meta["dp_rank"] for session in sessions} == {0, 1}
        assert_one_prompt_cache_key_idles_no_rank(running)
        for session in sessions:
            running.client.post("/close_session", session_id=session.id)
        assert running.client.usage()["sessions"] == 0


def test_dp_attention(lab):
    """One rank splices while the other idles, decodes or splices too."""
    with lab.serve("--tp-size", 2, "--attn-dp-size", 2, model=lab.model("qwen3")) as running:
        running.run_chain(3, size=300)
        replies = running.run_chains(6, 3, 300, new_tokens=6, name="user")  # Ids pick the ranks.
        assert {reply.meta["dp_rank"] for reply in replies if reply.report.spans} == {0, 1}


@pytest.mark.slow
def test_several_tokenizer_workers(lab, editor):
    env = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}  # Other tests keep the cores busy.
    with lab.serve("--tokenizer-worker-num", 2, env=env) as running:
        text = editor.text(300)
        for turn in range(12):
            body = {"model": "default", "prompt": text, "max_tokens": 1}
            # A new connection each time, which either worker may accept.
            response = Client(running.server.url).http.post(
                "/v1/completions", json=body, headers={"X-Session-Id": "one"}
            )
            assert bool(response.json()["sglext"]["scr"]["spans"]) == bool(turn)
            text = text[:20] + text[25:] + editor.text(5)
        running.run_chains(8, 2, 300)


@pytest.mark.release
def test_an_idle_server_drops_expired_sessions_on_all_ranks_alike(lab, editor):
    flags = ["--tp-size", 2, "--scr-session-ttl", 2, "--sleep-on-idle", "--max-total-tokens", 1024]
    with lab.serve(*flags, env={"TEST_PATCH": "support.faults:log_closed_sessions"}) as running:
        old = editor.text(850)
        for prompt in (old, old[:50] + old[250:]):
            reply = running.client.generate(prompt, 1, session_id="idle")
        assert reply.report.reused_tokens > 500  # In place.
        wait_for(lambda: running.server.output().count("closed idle") == 2)
        assert len(set(re.findall(r"closed idle at [\d.]+", running.server.output()))) == 1
        assert not any(running.client.usage().values())
