"""`--scr-audit`: its figures are the oracle's, and it disturbs nobody."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.servers import RETRACT_OFTEN, wait_for

from scr.audit.queue import MAX_WAITING
from scr.audit.scoring import TOP
from scrbench import drafts

release, slow = pytest.mark.release, pytest.mark.slow
PATCHES = {"TEST_PATCH": "support.faults:some_keys_are_not_rotated support.drafting:dictate"}
NOISE = 1e-6  # How well probabilities in float32 add up to 1.
DP_ATTENTION = "--tp-size 2 --attn-dp-size 2"
SETUPS = [  # The family, a draft's algorithm and branches, and flags.
    pytest.param(("qwen3_5", "NEXTN", 1, "--page-size 16"), marks=release),
    pytest.param(("gemma4", None, 0, "--page-size 16 --chunked-prefill-size 128"), marks=release),
    pytest.param(("llama", None, 0, "--tp-size 2"), marks=pytest.mark.ranks),
    pytest.param(("qwen3", None, 0, DP_ATTENTION), marks=pytest.mark.ranks),
    pytest.param(("llama", "EAGLE3", 2, ""), marks=slow),
    pytest.param(("llama", "NGRAM", 2, ""), marks=slow),
    pytest.param(("llama", None, 0, "--dp-size 2"), marks=[slow, pytest.mark.ranks]),
    pytest.param(("llama", None, 0, "--enable-hierarchical-cache --sleep-on-idle"), marks=slow),
    pytest.param(("qwen3_5", None, 0, "--enable-mixed-chunk"), marks=slow),
    pytest.param(
        ("qwen3_5", None, 0, "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"),
        marks=slow,
    ),
    pytest.param(("gpt_oss", None, 0, ""), marks=slow),
    pytest.param(("deepseek_v3", None, 0, ""), marks=slow),
]


@pytest.fixture(scope="module")
def dense(lab):
    flags = ["--scr-audit", 1, "--max-total-tokens", 6000]
    with lab.serve(*flags, env={"TEST_PATCH": PATCHES["TEST_PATCH"].split()[0]}) as running:
        yield running


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: " ".join(map(str, setup)))
def other(request, lab, tmp_path_factory):
    family, algorithm, branches, more = request.param
    model, flags = lab.model(family), []
    if algorithm:
        model, flags = drafts.build(algorithm, model, tmp_path_factory.mktemp("draft"), branches)
    flags += [*more.split(), "--scr-audit", 1, "--max-running-requests", 4]
    with lab.serve(*flags, model=model, env=PATCHES if algorithm else {}) as running:
        running.chain = branches == 1
        running.scores_all = branches < 2
        yield running


def findings(running):
    """Wait for all audits, and return what the metrics have gained since the last call."""
    wait_for(lambda: not running.client.usage()["waiting_audits"], 0.1)
    before, running.seen = getattr(running, "seen", {}), running.client.metrics()
    return Counter({name: value - before.get(name, 0) for name, value in running.seen.items()})


def by_the_oracle(session):
    """Return the last reply's mean divergence as the audit defines it, and its changed tokens."""
    served = session.oracle.history[-1].logprobs.double()
    exact = session.running.oracle.run(session.prompt, session.reply.tokens).logprobs.double()
    top = served.topk(TOP).indices
    p, q = (
        torch.cat(
            [each.gather(1, top), each.scatter(1, top, -torch.inf).logsumexp(1, True)], 1
        ).exp()
        for each in (exact, served)
    )
    return float((p * (p / q).log()).sum(1).mean()), int((exact.argmax(1) != top[:, 0]).sum())


def assert_agrees(session, kind):
    found, (kl, differing) = findings(session.running), by_the_oracle(session)
    assert found[f"audit_kl_count:{kind}"] == 1
    if getattr(session.running, "scores_all", True):
        assert found[f"audit_tokens_total:{kind}"] == len(session.reply.tokens)
        assert found[f"audit_kl_sum:{kind}"] == pytest.approx(kl, rel=0.01, abs=NOISE)
        assert found[f"audit_top_differs_total:{kind}"] == differing
    return found[f"audit_kl_sum:{kind}"]


def assert_an_edit_and_an_append_agree(running, editor, reply_tokens):
    session, old = running.session(), editor.text(700)
    findings(running)
    session.send(old, reply_tokens)
    assert assert_agrees(session, "exact") < NOISE
    assert session.send(old[:100] + old[300:] + editor.text(30), reply_tokens).spans
    assert assert_agrees(session, "shrinking") > 5 * NOISE
    assert session.send(session.tokens + editor.text(30), reply_tokens).approximate_tokens
    assert assert_agrees(session, "earlier_edit") > 5 * NOISE


@release
def test_the_figures_are_the_oracles(dense, editor):
    assert_an_edit_and_an_append_agree(dense, editor, 80)  # The reply takes two chunks.


def test_the_figures_are_the_oracles_in_other_setups(other, editor):
    assert_an_edit_and_an_append_agree(other, editor, 9)
    if other.chain:  # Now every draft is accepted.
        first, second, old = other.session(), other.session(), editor.text(400)
        for session, reply in ((first, lambda: [7]), (second, lambda: first.reply.tokens)):
            session.send(old, 1, cache_salt=session.id)
            findings(other)
            dictated = {"custom_params": {"reply": reply()}}
            session.send(old[:50] + old[200:], 11, cache_salt=session.id, sampling_params=dictated)
            assert_agrees(session, "shrinking")
        assert second.reply.meta["spec_verify_ct"] == 3


def test_sampling_options_are_not_taken_for_divergence(dense, editor):
    options = {"temperature": 0.5, "top_p": 0.8, "frequency_penalty": 1, "logit_bias": {"9": 5}}
    findings(dense)
    dense.client.timed(editor.text(200), 12, session_id="sampled", sampling_params=options)
    found = findings(dense)
    assert (found["audit_tokens_total:exact"], found["audit_top_differs_total:exact"]) == (12, 0)
    assert found["audit_kl_sum:exact"] < NOISE


def test_keys_that_are_not_rotated_stand_out(dense, editor):
    text, divergence = editor.text(700), {}
    for first in (776, 777):
        old = [first, *text]
        dense.client.timed(old, 1, session_id=str(first))
        findings(dense)
        dense.client.timed(old[:300] + old[350:], 16, session_id=str(first))
        divergence[first] = findings(dense)["audit_kl_sum:shrinking"]
    assert divergence[777] > 5 * divergence[776]


def test_a_busy_server_is_audited_between_its_steps(dense, editor):
    session, old = dense.session(), editor.text(200)
    session.send(old, 1)
    findings(dense)  # Now it knows how long a chunk takes.
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(dense.client.generate, prompt := editor.text(20), 4000, rid="busy")
        session.send(old[:20] + old[80:], 4)
        wait_for(lambda: not dense.client.usage()["waiting_audits"], 0.1)
        assert not busy.done()
        dense.client.post("/abort_request", rid="busy")
    assert_agrees(session, "shrinking")
    assert dense.oracle.exact_error(prompt, busy.result()) < dense.lab.tolerance


def test_it_takes_no_memory_from_sessions_but_takes_what_is_older(dense, editor):
    dense.client.flush()
    for _ in range(4):  # The pool is full of text that no session has.
        dense.client.generate(editor.text(1500), 1)
    session, old = dense.session(), editor.text(1900)
    findings(dense)
    session.send(old, 1)
    assert findings(dense)["audit_kl_count:exact"] == 1
    others = [dense.session() for _ in range(2)]
    for other in others:
        other.send(editor.text(1900), 1)
    assert findings(dense)["audit_skipped_total:no_room"] >= 1
    for each in (session, *others):
        assert each.send([*each.tokens, 9], 1).computed_tokens == 2
    dense.client.flush()


def test_the_queue_is_bounded_and_a_flush_empties_it(dense, editor):
    session, old = dense.session(), editor.text(300)
    session.send(old, 1)
    session.send(old[:20] + old[90:], 1)
    findings(dense)
    prompts = [[*session.tokens, token] for token in range(MAX_WAITING + 10)]
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
    dense.client.post("/generate", **body, session_id=session.id)
    assert dense.client.usage()["waiting_audits"] <= MAX_WAITING
    dense.client.flush()
    assert not any(dense.client.usage().values())
    assert findings(dense)["audit_skipped_total:queue_full"] >= 5


@slow
@pytest.mark.parametrize("setup", ["llama", "qwen3_5", "gemma4", f"qwen3 {DP_ATTENTION}"])
def test_audits_under_pressure_leak_nothing_and_change_no_answer(lab, setup):
    family, *flags = setup.split()
    flags += ["--scr-audit", 1, "--max-total-tokens", 4096, "--max-running-requests", 4]
    env = {**RETRACT_OFTEN, "TEST_PATCH": "support.faults:the_audit_never_waits"}
    with lab.serve(*flags, model=lab.model(family), env=env) as running:
        running.run_chains(3, 12, 600, 8)
        found = findings(running)
        assert sum(n for name, n in found.items() if name.startswith("audit_kl_count")) > 5
        assert found["audit_kl_sum:exact"] < 1e-5
