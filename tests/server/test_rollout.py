"""What is saved, by the metric, the shadow and replay, and how an operator gets to see it."""

import itertools
import json
import math
import shutil
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest
import yaml
from support import chats
from support.agents import clear, working
from support.servers import wait_for

from scr.identity.clients import in_shadow
from scr.report import Report
from scrbench import server as servers
from scrbench.workloads import from_trace

release, slow = pytest.mark.release, pytest.mark.slow
POOL = ["--max-total-tokens", 65536]
NO_BUFFER = "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"


def an_id(*, shadow):
    return next(
        each for each in iter(lambda: uuid.uuid4().hex, "") if in_shadow(each, 0.5) == shadow
    )


def scr(*words):
    done = subprocess.run(
        [sys.executable, "-m", "scr", *map(str, words)], capture_output=True, text=True
    )
    return done.stdout or done.stderr


@contextmanager
def growth(running):
    before, grown = running.client.metrics(), Counter()
    yield grown
    grown.update(
        {name: value - before.get(name, 0) for name, value in running.client.metrics().items()}
    )


@pytest.fixture(scope="module")
def half(lab):
    flags = [*POOL, "--scr-shadow", 0.5, "--scr-infer-sessions"]
    with lab.serve(*flags, model=lab.counting_model(), reuse=None) as running:
        yield running


def savings_on_the_trace(lab, patched, flags, traces):
    """Return the difference from a stock server, and what the metric and the shadow make of it."""
    (script,) = from_trace(str(traces / "swe-agent.jsonl"), str(patched.model))
    with lab.serve(*flags, "--scr-disable", model=patched.model) as running:
        stock = [running.client.timed(turn, 2) for turn in script.turns]
    replies = {}
    with growth(patched) as grown:
        for shadow in (False, True):
            fields = {"session_id": an_id(shadow=shadow), "cache_salt": uuid.uuid4().hex}
            replies[shadow] = [patched.client.timed(turn, 2, **fields) for turn in script.turns]
    for ours, theirs in zip(replies[True], stock, strict=True):
        assert ours.tokens == theirs.tokens
        assert (ours.report.computed_tokens, ours.report.reason) == (
            theirs.report.computed_tokens,
            "shadow",
        )
    assert grown["saved_tokens_total"] == sum(r.report.saved_tokens for r in replies[False])
    assert grown["shadow_saved_tokens_total"] == sum(
        r.meta["scr"]["shadow_saved_tokens"] for r in replies[True]
    )
    true = sum(
        a.report.computed_tokens - b.report.computed_tokens
        for a, b in zip(stock, replies[False], strict=True)
    )
    return true, grown["saved_tokens_total"], grown["shadow_saved_tokens_total"]


def test_the_metric_the_shadow_and_replay_agree_with_a_stock_server(lab, half, traces):
    true, *counted = savings_on_the_trace(lab, half, POOL, traces)
    tokens = json.loads(scr("replay", traces / "swe-agent.jsonl", "--json", "--model", half.model))[
        "computed_tokens"
    ]
    assert true > 15_000
    assert [*counted, tokens["prefix"] - tokens["scr"]] == pytest.approx([true] * 3, rel=0.02)


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param("qwen3_5", marks=release),
        pytest.param("qwen3_5 --chunked-prefill-size 1024", marks=slow),
        pytest.param(f"qwen3_5 {NO_BUFFER}", marks=slow),
        pytest.param("llama --page-size 64", marks=slow),
    ],
)
def test_they_agree_where_stock_caches_less(lab, traces, setup):
    family, *flags = *setup.split(), *POOL
    with lab.serve(
        *flags, "--scr-shadow", 0.5, model=lab.counting_model(family), reuse=None
    ) as ours:
        true, *counted = savings_on_the_trace(lab, ours, flags, traces)
    assert counted == pytest.approx([true] * 2, rel=0.02)


@pytest.mark.parametrize("shadow", [False, True])
def test_an_edit_saves_once_and_an_exact_prefill_gives_that_back(half, editor, shadow):
    session, old = half.session(session_id=an_id(shadow=shadow)), editor.text(900)
    prefix = "shadow_" * shadow
    with growth(half) as first:
        session.send(old)
        session.send(old[:100] + old[300:])
    saved = session.reply.meta["scr"][f"{prefix}saved_tokens"]
    assert first[f"{prefix}saved_tokens_total"] == saved > 400
    assert first[f"{prefix}edits_total:shrinking"] == 1
    assert first[f"{prefix}flops_saved_total"] > saved * half.client.flop_model().per_token
    with growth(half) as later:
        for _ in range(5):
            report = session.send(session.tokens + editor.text(30))
            assert (report.saving, report.shadow_saving, bool(report.spans)) == (0, 0, not shadow)
    assert later[f"{prefix}saved_tokens_total"] == later[f"{prefix}flops_saved_total"] == 0
    assert later[f"{prefix}approximate_requests_total"] == 5
    assert later[f"time_to_first_token_seconds_count:{'shadow' if shadow else 'scr'}"] == 5
    with growth(half) as last:
        session.send(session.tokens + editor.text(30), scr={"exact": True})
    assert (
        last[f"{prefix}extra_tokens_total"]
        == session.reply.meta["scr"][f"{prefix}extra_tokens"]
        > saved
    )
    assert last[f"{prefix}flops_extra_total"] > first[f"{prefix}flops_saved_total"]


def test_the_shadow_holds_no_slots_and_ends_like_any_session(half, editor):
    half.client.flush()
    session, old = half.session(session_id=an_id(shadow=True)), editor.text(600)
    session.send(old)
    assert session.send(old[:50] + old[150:]).shadow_saving
    usage = half.client.usage()
    assert (usage["sessions"], usage["idle_slots"], usage["record_tokens"] > 500) == (1, 0, True)
    half.client.post("/close_session", session_id=session.id)
    assert not any(half.client.usage().values())
    assert not session.send(old[:50] + old[250:]).shadow_saving


def test_the_shadow_saves_nothing_of_what_was_evicted(lab, editor):
    flags = ["--scr-shadow", 1, "--max-total-tokens", 2048]
    with lab.serve(*flags, model=lab.counting_model(), reuse=None) as running:
        session, old = running.session(), editor.text(600)
        session.send(old)
        assert session.send(new := old[:50] + old[150:]).shadow_saving > 300
        with growth(running) as grown:
            running.client.generate(editor.text(2000), 1)
            assert session.send(new[:50] + new[150:]).shadow_saving == 0
            session.send(long := editor.text(1400))
            assert (
                session.send(long[:50] + long[150:]).shadow_saving > 1000
            )  # It would move in place.
    assert grown["shadow_fallbacks_total:evicted"] == 1


def test_no_context_is_edited_in_the_shadow(half):
    def prompt_tokens(session, **fields):
        body = {"model": "any", "messages": working(6, lines=2), "max_tokens": 1, **fields}
        response = half.client.post("/v1/chat/completions", **body, session_id=session)
        return response.json()["usage"]["prompt_tokens"]

    whole, policy = prompt_tokens(None), {"context_edits": [clear()]}
    assert prompt_tokens(an_id(shadow=True), scr=policy) == prompt_tokens(None, scr=policy) == whole
    assert prompt_tokens(an_id(shadow=False), scr=policy) < whole


def test_an_inferred_session_stays_on_its_side(half, editor):
    sides, sampled = Counter(), {"sampling_params": {"temperature": 5}}
    while len(sides) < 2:
        old = editor.text(500)
        first = half.client.timed(old, 100, **sampled)
        second = half.client.timed(old[:50] + old[200:] + first.tokens + [9], 1).report
        side = first.report.reason == "shadow"
        assert (second.reason == "shadow", second.shadow_saving > 0, second.saving > 0) == (
            side,
            side,
            not side,
        )
        sides[side] += 1


@pytest.fixture(scope="module")
def audited(lab):
    with lab.serve("--scr-shadow", 0.5, "--scr-audit", 1, reuse=None) as running:
        yield running


def some_traffic(running):
    """Two sessions on each side make room, and one request has no session."""
    old, new, _ = chats.MAKING_ROOM["a user's output becomes a placeholder"]
    sessions, reports = [an_id(shadow=shadow) for shadow in (False, True) * 2], []
    for session, chat in [*itertools.product(sessions, (old, new)), (None, old)]:
        body = {
            **chat,
            "model": "any",
            "max_tokens": 4,
            "session_id": session,
            "cache_salt": session,
        }
        response = running.client.post("/v1/chat/completions", **body).json()
        reports.append(Report.from_json(response["sglext"]["scr"]))
    wait_for(lambda: not running.client.usage()["waiting_audits"], 0.1)
    return reports


def test_status_fits_one_screen(audited):
    reports = some_traffic(audited)
    assert audited.client.http.get("/health_generate").is_success
    lines = scr("status", audited.server.url).splitlines()
    rows = {line.split("  ")[0]: line.split() for line in lines}
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    shadow = [report for report in reports if report.reason == "shadow"]
    assert rows["shadow"][1:5] == [
        "4",
        "50%",
        f"{sum(report.computed_tokens for report in shadow):,}",
        f"{sum(report.shadow_saving for report in shadow):,}",
    ]
    assert f"{sum(report.saving for report in reports):,}" == rows["served"][4]
    assert (rows["tool_output"][1], rows["exact (the noise)"][3]) == ("2", "6")
    assert float(rows["tool_output"][2]) > 100 * float(rows["exact (the noise)"][4])
    assert rows["no_session"][1:5] == ["2", "Send", "a", "session"]  # One is SGLang's warm-up.
    assert "Edits: tool_output 4" in lines


def test_status_names_what_is_in_its_way(tiny):
    assert "start it with --enable-metrics" in scr("status", tiny.server.url)
    assert "answers /server_info with 404" in scr("status", f"{tiny.server.url}/elsewhere")
    assert "cannot reach" in scr("status", f"http://127.0.0.1:{servers.free_port()}")


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_every_query_of_the_dashboard_returns_data(audited, tmp_path):
    job = {"job_name": "scr", "static_configs": [{"targets": [audited.server.url.split("//")[1]]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    def spawn(flags, env, log):
        address = f"--web.listen-address=127.0.0.1:{flags[-1]}"
        own = [f"--config.file={tmp_path / 'config'}", f"--storage.tsdb.path={tmp_path}", address]
        return servers.command("prometheus")(own, env, log)

    with servers.running([], spawn=spawn, health="/-/ready") as prometheus:
        http = httpx.Client(base_url=prometheus.url, trust_env=False)

        def values(query):
            data = http.get("/api/v1/query", params={"query": query}).raise_for_status().json()
            return [float(each["value"][1]) for each in data["data"]["result"]]

        wait_for(lambda: values("up == 1"), 0.2)
        some_traffic(audited)
        wait_for(lambda: values("sum(delta(sglang:scr_audit_kl_count[5m])) >= 8"), 0.2)
        panels = json.loads(scr("status", "--dashboard"))["panels"]
        assert len(panels) == 12
        for panel in panels:
            found = [values(target["expr"]) for target in panel["targets"]]
            assert all(own and all(map(math.isfinite, own)) for own in found), panel["title"]
            assert any(value > 0 for own in found for value in own), panel["title"]
