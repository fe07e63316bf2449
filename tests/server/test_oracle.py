"""Given its reported spans, every answer equals Transformers'."""

import pytest

from scrbench.oracle import token_errors


def test_chain_of_sixty_edits(tiny):
    reports = tiny.run_chain(60)
    assert max(len(report.spans) for report in reports) >= 4


def test_the_comparison_can_fail(tiny, editor):
    """Neither an exact prefill nor keys left unrotated would pass for a spliced answer."""
    session, old = tiny.session(), editor.text(500)
    session.send(old)
    source = session.oracle.history[-1]
    report = session.send(old[:100] + old[200:])
    assert tiny.oracle.exact_error(session.prompt, session.reply) > 2 * tiny.lab.tolerance
    unrotated = tiny.oracle.run(session.prompt, session.reply.tokens, report.spans, source, False)
    assert max(token_errors(unrotated, session.reply)) > 2 * tiny.lab.tolerance


@pytest.mark.slow
@pytest.mark.cpu_only
def test_chain_through_sglangs_triton_backend(lab):
    flags = ["--attention-backend", "triton", "--max-running-requests", 2, "--skip-server-warmup"]
    flags += ["--scr-repair-tokens", 4, "--scr-min-span-tokens", 8, "--scr-tail-tokens", 2]
    with lab.serve(*flags, interpret=True) as running:
        reports = running.run_chain(8, size=160, new_tokens=2)
    # More gaps than the backend's own buffers have rows.
    assert max(len(report.spans) for report in reports) >= 3


@pytest.mark.release
def test_prompt_logprobs_are_computed_and_only_earlier_text_is_reused(tiny, editor):
    session, old = tiny.session(), editor.text(600)
    session.send(old)
    source = session.oracle.history[-1]
    new = old[:50] + old[120:]
    report = session.send(new, logprob_start_len=400)
    assert report.spans[-1].end == 400
    expected = tiny.oracle.run(new[:401], new[401:], report.spans, source).logprobs
    given = session.reply.meta["input_token_logprobs"][1:]
    assert [token for _, token, _ in given] == new[401:]
    errors = [
        abs(row[token] - value) for row, (value, token, _) in zip(expected, given, strict=True)
    ]
    assert max(errors) < tiny.lab.tolerance

    assert session.send(new[:20] + new[60:], logprob_start_len=0).reason == "unsupported_request"
