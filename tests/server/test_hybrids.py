"""Qwen3.5 and Nemotron: most layers keep one recurrent state, which sessions snapshot."""

import numpy as np
import pytest
from support.servers import RETRACT_OFTEN, evicted, retracted_with_spans

from scr.diff import common_prefix
from scrbench.workloads import from_trace

slow, release = pytest.mark.slow, pytest.mark.release
# Between them, the first two have both policies and both main strategies.
SETUPS = {
    "recompute extra_buffer": ("--page-size 16 --chunked-prefill-size 256", ()),
    "reuse no_buffer": (
        "--disable-overlap-schedule --chunked-prefill-size 128",
        pytest.mark.variant,
    ),
    "reuse extra_buffer": ("--enable-mixed-chunk", slow),
    "recompute no_buffer": ("--disable-overlap-schedule", slow),
    "recompute extra_buffer_lazy": ("--mamba-track-interval 64", slow),
    "recompute extra_buffer nemotron_h": ("--chunked-prefill-size 256", pytest.mark.variant),
    "reuse no_buffer nemotron_h": ("--disable-overlap-schedule", slow),
    "recompute extra_buffer kimi_linear": ("", slow),
}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=SETUPS[n][1]) for n in SETUPS])
def hybrid(request, lab):
    policy, strategy, family, *_ = *request.param.split(), "qwen3_5"
    flags = ["--scr-hybrid-prefix", policy, "--mamba-radix-cache-strategy", strategy]
    flags += [*SETUPS[request.param][0].split(), "--max-total-tokens", 32768]
    env = {"SGLANG_TEST_MAMBA_LAZY_ALLOC_FAIL": "1"}  # It never gets a second tracking slot.
    with lab.serve(*flags, model=lab.model(family), env=env) as running:
        running.policy, running.grid = policy, 128 if family == "nemotron_h" else 64
        yield running


@release
def test_chain_of_thirty_edits(hybrid):
    assert {report.state for report in hybrid.run_chain(30)} >= {"reply"}


def test_appends_are_exact(hybrid, editor):
    session = hybrid.session()
    session.send(editor.text(300))
    # With the reply, without it, and with the end of the prompt rewritten.
    for keep in (lambda: session.tokens, lambda: session.prompt, lambda: session.prompt[:-2]) * 2:
        report = session.send(keep() + editor.text(70))
        assert report.approximate_tokens == 0
        assert hybrid.oracle.exact_error(session.prompt, session.reply) < hybrid.lab.tolerance


def test_no_approximate_state_reaches_others(hybrid, editor):
    hybrid.client.flush()
    session, old = hybrid.session(), editor.text(700)
    session.send(old)
    new = old[:200] + editor.text(150) + old[260:]
    report = session.send(new, 240)  # The reply passes a point at which SGLang tracks a state.
    assert report.state in ("prompt", "checkpoint")
    for length in (100, 256, 350, report.spans[-1].target, 399, 448, 640, len(new)):
        hybrid.assert_exact(new[:length] + editor.text(5), session_id=f"{session.id} {length}")
    hybrid.assert_exact(new, session_id="another")
    hybrid.assert_exact(session.tokens)
    hybrid.assert_exact(session.tokens[50:], session_id=session.id, scr={"exact": True})


@release
def test_all_before_the_first_span_is_checkpointed_or_reused(hybrid, editor):
    hybrid.client.flush()
    session, old = hybrid.session(), editor.text(900)
    session.send(old)
    new = old[:300] + old[400:]
    report = session.send(new)
    if hybrid.policy == "reuse":
        assert (report.spans[0].target, report.spans[0].end) == (report.prefix_tokens, 300)
    else:
        assert report.spans[0].target > 300
        other = hybrid.assert_exact(new[: report.spans[0].target] + editor.text(9))
        assert other.report.prefix_tokens >= 256


def test_a_retry_has_not_seen_the_discarded_reply(hybrid, editor):
    hybrid.client.flush()  # A reply's snapshot takes only a state that is free.
    session, old = hybrid.session(), editor.text(500)
    session.send(old)
    prompt = old[:50] + old[100:]
    session.send(prompt, 20)
    first = session.reply
    assert session.send(prompt, 20).state == "prompt"
    assert session.reply.tokens == first.tokens
    assert session.send(session.tokens + editor.text(3)).state == "reply"
    session.send(prompt, 20)
    assert session.reply.tokens == first.tokens


@pytest.mark.parametrize(("first_edit", "kept"), [(True, 0), (False, 20)])
def test_a_chat_that_was_dropped_leaves_no_trace(hybrid, editor, first_edit, kept):
    """A timestamp changes, and the chat after a document gives way to a new one."""
    head, stamps, document = editor.text(30), [editor.text(8) for _ in "abc"], editor.text(800)
    start, new, logprobs = editor.text(kept), editor.text(30), []
    for _ in range(2):
        session = hybrid.session(cache_salt=str(editor.text(3)))
        if not first_edit:
            session.send(head + stamps[0] + document)
        session.send(head + stamps[1] + document + start + editor.text(600))
        report = session.send(head + stamps[2] + document + start + new)
        logprobs.append([value for value, *_ in session.reply.meta["output_top_logprobs"][0]])
        assert first_edit or report.reused_tokens > 600
    assert logprobs[0] == pytest.approx(logprobs[1], abs=hybrid.lab.tolerance)


def test_an_approximate_session_rewinds_forks_and_drops_its_trailer(hybrid, editor):
    session, old = hybrid.session(), editor.text(700)
    session.send(old)
    turns = [old[:50] + old[120:]]
    for _ in range(4):
        session.send(turns[-1] + editor.text(40))
        turns.append(session.tokens)
    for turn in (turns[2], turns[1], turns[4]):
        assert session.send(turn + editor.text(40)).computed_tokens <= 40 + 4
    history = session.tokens
    for _ in range(3):
        history = history + editor.text(200)
        report = session.send(history + editor.text(60))
    assert report.state == "checkpoint"
    assert report.computed_tokens <= 200 + 60 + 8


@release
def test_an_edit_reuses_the_trees_checkpoint_when_no_state_is_free(hybrid, editor):
    hybrid.client.flush()
    for _ in range(64):
        hybrid.client.generate(editor.text(hybrid.grid + 6), 1)
    session, old = hybrid.session(), editor.text(500)
    session.send(old)
    for _ in range(3):
        hybrid.client.generate(editor.text(hybrid.grid + 6), 1)
    assert hybrid.client.usage()["snapshots"] == 0
    new = old[:50] + session.tokens[90:] + editor.text(20)
    report = session.send(new, scr={"mention_tokens": 0})
    assert report.state == "checkpoint"
    assert report.reused_tokens >= 512 - hybrid.grid - 90 - 48


def test_exact_samples_leave_a_session_that_goes_on(hybrid, editor):
    hybrid.client.flush()
    session, prompt = hybrid.session(), editor.text(400)
    fields = {"session_id": session.id, "scr": {"exact": True}}
    for reply in hybrid.client.samples(prompt, 2, 3, **fields):
        assert session.check(prompt, reply, one_of_many=True).reason == "exact"
    assert session.send(prompt[:50] + prompt[90:] + editor.text(20)).spans


@release
def test_all_samples_continue_from_the_reported_state(hybrid, editor):
    session, old = hybrid.session(), editor.text(400)
    session.send(old)
    prompt, sampled = old[:50] + old[100:], {"temperature": 1.0}
    # More than can run at once, so that some start after others have ended.
    replies = hybrid.client.samples(prompt, 2, 14, session_id=session.id, sampling_params=sampled)
    assert all(session.check(prompt, reply, one_of_many=True).spans for reply in replies)
    assert session.send(session.tokens + editor.text(5)).computed_tokens <= 8


@slow
@pytest.mark.parametrize("policy", ["recompute", "reuse"])
def test_a_real_trace(lab, traces, policy):
    flags = ["--scr-hybrid-prefix", policy, "--max-total-tokens", 32768]
    with lab.serve(*flags, model=lab.model("qwen3_5")) as hybrid:
        (script,) = from_trace(traces / "swe-agent.jsonl", hybrid.model)
        stock = [hybrid.client.timed(p, 1, cache_salt="stock").report for p in script.turns]
        ours = [hybrid.client.timed(p, 1, session_id="trace").report for p in script.turns]
    computed = [sum(report.computed_tokens for report in own) for own in (ours, stock)]
    print(f"{computed[0]} of {computed[1]} tokens computed")
    assert computed[0] <= 0.4 * computed[1]
    if policy == "reuse":
        for old, new, report in zip(script.turns, script.turns[1:], ours[1:], strict=False):
            first = report.spans[0] if report.spans else None
            known = first.end if first and first.target == report.prefix_tokens else 0
            assert max(known, report.prefix_tokens) >= common_prefix(np.int64(old), np.int64(new))


@pytest.mark.cpu_only
def test_a_wrong_state_is_found_by_the_self_check_and_by_the_oracle(lab, editor):
    failed = "failed its gap and state self-check: "
    expected = {
        "a_gap_is_one_position_off": failed + "layer 1's keys",
        "a_gap_sees_too_little": failed + "layer [13]",
        "snapshots_are_not_copied": failed,
    }
    env = {"TEST_PATCH": "support.faults:the_session_names_a_wrong_state"}
    with lab.serve(model=lab.model("qwen3_5"), env=env, faults=expected) as running:
        running.assert_findings(expected)

        def edit(name):
            session = running.session(session_id=name)
            session.send(editor.text(300), 30)
            return session.send(session.tokens[:50] + session.tokens[90:] + editor.text(20))

        assert edit("right").state == "reply"
        for name in ("zeroed", "wrong"):
            with pytest.raises(AssertionError, match="differs from the oracle"):
                edit(name)


@slow
def test_a_request_that_is_retracted_again_and_again(lab):
    """It may lose its entries, go on exactly, and then find them again."""
    flags = ["--max-mamba-cache-size", 21, "--max-running-requests", 3, "--scr-pool-fraction", 1]
    with lab.serve(*flags, model=lab.model("qwen3_5"), env=RETRACT_OFTEN) as running:
        running.run_chains_until(lambda reply: retracted_with_spans(reply, 2), 3, 12, 300, 8)


def test_an_exhausted_state_pool(lab):
    flags = ["--max-mamba-cache-size", 15, "--scr-pool-fraction", 1]
    with lab.serve(*flags, model=lab.model("qwen3_5"), env=RETRACT_OFTEN) as running:
        running.run_chains_until(evicted, 8, 3, 300, new_tokens=8)
        running.run_chain(4)
        running.client.flush()
        assert not any(running.client.usage().values())
