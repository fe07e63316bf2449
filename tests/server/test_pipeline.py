"""Pipeline parallelism: each stage plans by itself, and all must come to the same plans."""

import re
import time

import pytest
from support.servers import evicted, wait_for

from scrbench.server import StartError

pytestmark = [pytest.mark.ranks, pytest.mark.cpu_only]
slow = pytest.mark.slow
FLAGS = ["--pp-size", 2, "--chunked-prefill-size", 128, "--max-running-requests", 4]
LOGGED = {"TEST_PATCH": "support.faults:log_plans support.faults:log_closed_sessions"}


@pytest.fixture(
    scope="module",
    params=[
        "llama",
        pytest.param("llama --tp-size 2 --page-size 16", marks=slow),
        pytest.param("qwen3_5 --max-mamba-cache-size 24", marks=pytest.mark.variant),
        pytest.param("gpt_oss", marks=slow),
        pytest.param("deepseek_v3", marks=slow),
    ],
)
def piped(request, lab):
    family, *flags = request.param.split()
    flags += [*FLAGS, "--max-total-tokens", 2048, "--enable-metrics"]
    with lab.serve(*flags, model=lab.model(family, layers=4), env=LOGGED) as running:
        yield running


@pytest.mark.release
def test_both_stages_make_the_same_plans_under_eviction(piped):
    piped.run_chain(10, size=500)
    piped.run_chains_until(evicted, 8, 3, 300, new_tokens=8)
    piped.client.flush()  # It has passed through all stages when it returns.
    plans = re.findall(r"rank (\d) plans (.*)\.\n", piped.server.output())
    by_rank = {rank: [plan for own, plan in plans if own == rank] for rank, _ in plans}
    assert len(by_rank) > 1
    assert all(own == by_rank["0"] for own in by_rank.values())
    assert sum("Span(" in plan for plan in by_rank["0"]) > 6
    assert piped.client.metrics()["fallbacks_total:evicted"] == sum(
        "EVICTED" in plan for plan in by_rank["0"]
    )


def test_a_session_is_closed_on_every_stage_and_only_by_its_owner(piped, editor):
    def ask(key, route, **body):
        headers = {"Authorization": f"Bearer {key}"}
        return piped.client.http.post(route, json=body, headers=headers).raise_for_status()

    def closed():
        return piped.server.output().count("closed ada's ")

    ask("ada", "/generate", input_ids=editor.text(50), session_id="ada's")
    ask("bob", "/close_session", session_id="ada's")
    piped.run_chain(2, size=300)
    assert not closed()
    ask("ada", "/close_session", session_id="ada's")
    wait_for(lambda: closed() >= 2)


@slow
def test_sessions_expire_by_the_next_request_on_both_stages(lab, editor):
    with lab.serve(*FLAGS, "--scr-session-ttl", 0.5, env=LOGGED) as running:
        running.session(session_id="old").send(editor.text(300))
        time.sleep(0.6)
        running.session().send(editor.text(300))
        wait_for(lambda: len(re.findall("closed old at", running.server.output())) == 2)
        assert len(set(re.findall(r"closed old at \S+", running.server.output()))) == 1


@slow
def test_the_self_check_covers_the_last_stage(lab):
    env = {"TEST_PATCH": "support.faults:the_second_stage_ignores_gaps"}
    with (
        pytest.raises(StartError, match=r"failed its gap self-check: layer [23]"),
        lab.serve(*FLAGS, model=lab.model(layers=4), env=env),
    ):
        pass


@slow
def test_the_shadow_on_two_stages(lab, editor):
    with lab.serve(*FLAGS, "--scr-shadow", 1) as running:
        old = editor.text(500)
        running.assert_exact(old, session_id="shadowed")
        report = running.assert_exact(old[:100] + old[200:], session_id="shadowed").report
        assert report.shadow_saving > 150
