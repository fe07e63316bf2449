"""What an operator sees and controls."""

import subprocess
import sys

import pytest
from support.agents import clear, working
from support.servers import ROOT

from scrbench.client import Client, RequestError


def test_metrics_and_log_lines_follow_the_reports(smol, editor):
    hostile = 'line\nbreak"}\x1b[31m'
    smol.client.generate(editor.text(5), 1)
    before, session, old = smol.client.metrics(), smol.session(session_id=hostile), editor.text(200)
    reports = [
        session.send(old, 1),
        session.send(old[:20] + old[50:], 1, scr={"mention_tokens": 0}),
    ]
    usage, after = smol.client.usage(), smol.client.metrics()

    def grew(name):
        return after[name] - before.get(name, 0)

    for kind in ("prefix", "reused", "computed"):
        counted = sum(getattr(report, f"{kind}_tokens") for report in reports)
        assert grew(f"prompt_tokens_total:{kind}") == counted
    assert grew("fallbacks_total:first_turn") == grew("reusing_requests_total") == 1
    assert grew("diff_seconds_count") == grew("sessions") == 1
    assert after["slots:idle"] == usage["idle_slots"] > 0
    # SmolLM2-135M has 106 million weights outside its embeddings.
    assert 2.12e8 < grew("flops_saved_total") / reports[1].reused_tokens < 2.3e8

    smol.client.post("/close_session", session_id=hostile)
    assert smol.client.usage()["sessions"] == usage["sessions"] - 1
    log = smol.server.output()
    assert f"reused={reports[1].reused_tokens} computed={reports[1].computed_tokens} spans=1" in log
    assert 'break"' not in log + smol.client.http.get("/metrics").text


def test_server_info_shows_the_settings(smol):
    settings = smol.client.info()["scr"]
    assert (settings["max_sessions"], settings["max_spans"]) == (500, 64)


def test_the_example_reuses(smol):
    command = [sys.executable, ROOT / "examples" / "client.py", f"{smol.server.url}/v1"]
    first, second = subprocess.check_output(command, text=True).strip().split("\n\n")
    assert "'first_turn'" in first
    assert "'reason': None" in second


@pytest.mark.release
def test_closing_a_session_needs_the_api_key_and_frees_it(lab, editor):
    with lab.serve("--api-key", "sesame") as running:
        stranger, running.client = running.client, Client(running.server.url, "sesame")
        session, old = running.session(), editor.text(400)
        session.send(old)
        session.send(old[50:])
        with pytest.raises(RequestError, match="401"):
            stranger.post("/close_session", session_id=session.id)
        assert running.client.usage()["idle_slots"] >= 350 - 48
        running.client.post("/close_session", session_id=session.id)
        assert not any(running.client.usage().values())
        assert session.send(old[90:]).reason == "first_turn"


def test_three_spans_run_in_one_forward_pass(smol, editor):
    a, b, c, d = (editor.text(120) for _ in range(4))
    session = smol.session()
    session.send(a + editor.text(50) + b + editor.text(40) + c + editor.text(30) + d)
    logged = len(smol.server.output())
    edited = a + editor.text(9) + b + c + editor.text(70) + d + editor.text(11)
    report = session.send(edited)

    assert [span.shift for span in report.spans] == [-41, -81, -41]
    passes = [line for line in smol.server.output()[logged:].splitlines() if "Prefill b" in line]
    assert len(passes) == 1
    assert f"#new-token: {report.computed_tokens}," in passes[0]
    assert f"#cached-token: {len(edited) - report.computed_tokens}," in passes[0]
    smol.assert_exact(edited)


def test_nothing_is_cleared_unless_asked_and_the_metric_counts_what_is(smol):
    body = {"model": "any", "messages": working(6, lines=2), "max_tokens": 1, "session_id": "edits"}
    plain = smol.client.post("/v1/chat/completions", **body).json()
    assert "context_edits" not in plain["sglext"]["scr"]
    edited = smol.client.post("/v1/chat/completions", **body, scr={"context_edits": [clear()]})
    removed = plain["usage"]["prompt_tokens"] - edited.json()["usage"]["prompt_tokens"]
    assert smol.client.metrics()["removed_tokens_total"] == removed > 50
