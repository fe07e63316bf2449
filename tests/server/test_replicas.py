"""A session's turns reach the replica that holds it."""

import importlib.util
import sys

import openai
import pytest
from support.servers import wait_for

from scrbench import server as servers
from scrbench.client import Client

pytestmark = pytest.mark.ranks


def test_data_parallel(lab, editor):
    with lab.serve("--dp-size", 2) as running:
        # An odd number, so that round robin would send each second turn astray.
        sessions = [running.session(session_id=f"user {index}") for index in range(5)]
        for session in sessions:
            session.send(editor.text(300))
        for session in sessions * 2:
            assert session.send(session.tokens[:40] + session.tokens[60:]).spans
        assert {session.reply.meta["dp_rank"] for session in sessions} == {0, 1}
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


@pytest.mark.skipif(not importlib.util.find_spec("sglang_router"), reason="needs sglang-router")
def test_sglangs_router(lab):
    """The set-up in docs/operations.md."""
    router = servers.command(sys.executable, "-m", "sglang_router.launch_router")
    header = ["--scr-session-header", "X-SMG-Routing-Key"]
    with lab.serve(*header) as one, lab.serve(*header) as two:
        flags = ["--worker-urls", one.server.url, two.server.url, "--policy", "manual"]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", servers.free_port()]
        with servers.running(flags, spawn=router, timeout=120) as front:
            get = Client(front.url).http.get
            wait_for(lambda: sum(w["is_healthy"] for w in get("/workers").json()["workers"]) == 2)
            client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
            text = " ".join(f"Line {number} says {number**2}." for number in range(30))
            for turn in range(3):
                for session in map(str, range(21)):
                    response = client.chat.completions.create(
                        model=str(lab.model()),
                        messages=[{"role": "user", "content": f"{session} {'ha' * turn} {text}"}],
                        max_tokens=1,
                        extra_headers={"X-SMG-Routing-Key": session},
                    )
                    assert response.sglext["scr"]["reason"] == (None if turn else "first_turn")
        counts = [running.client.usage()["sessions"] for running in (one, two)]
        assert sum(counts) == 21
        assert all(counts)
