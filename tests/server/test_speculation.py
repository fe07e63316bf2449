"""Speculation, under the overlap scheduler unless a set-up turns it off."""

import pytest

from scrbench import drafts

release, slow = pytest.mark.release, pytest.mark.slow
LAZY = "--mamba-radix-cache-strategy extra_buffer_lazy"
NO_BUFFER = "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule"
RING = "--enable-linear-replayssm-spec"  # Its kernels take long in the interpreter.
SETUPS = [  # The algorithm, the target, the branches of a draft, and flags.
    pytest.param(("NEXTN", "qwen3_5", 1, f"{LAZY} --chunked-prefill-size 128")),
    pytest.param(("NEXTN", "qwen3_5", 2, ""), marks=pytest.mark.variant),
    pytest.param(("NEXTN", "qwen3_5", 1, NO_BUFFER), marks=slow),
    pytest.param(("EAGLE3", "llama", 1, "--page-size 16 --chunked-prefill-size 128")),
    pytest.param(("EAGLE", "llama", 2, ""), marks=slow),
    pytest.param(("NGRAM", "llama", 2, ""), marks=slow),
    pytest.param(("NGRAM", "qwen3_5", 2, ""), marks=slow),
    pytest.param(("NEXTN", "qwen3_5", 1, RING), marks=slow),
]


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: " ".join(map(str, setup)))
def server(request, lab, tmp_path_factory):
    algorithm, family, branches, more = request.param
    folder = tmp_path_factory.mktemp("drafts")
    model, flags = drafts.build(algorithm, lab.model(family), folder, branches)
    flags += [*more.split(), "--mamba-track-interval", 64, "--max-running-requests", 4]
    ring = more == RING
    env = {"TEST_PATCH": "support.drafting:dictate" + " support.gpu_backends:replay_ring" * ring}
    with lab.serve(*flags, model=model, env=env, interpret=ring) as running:
        running.hybrid, running.tracks = family == "qwen3_5", "no_buffer" not in more
        running.branches = branches > 1
        yield running


def dictating(reply, **more):
    return {"sampling_params": {"custom_params": {"reply": reply}, **more}}


def test_drafts_that_are_all_rejected_and_all_accepted(server, editor):
    """Two sessions get the same prompts, and the second is told the first one's replies."""
    rejecting, accepting = (server.session(cache_salt=salt) for salt in ("no", "yes"))
    prompt, reused = editor.text(400), 0
    for length in (5, 6, 7, 8, 10, 11):  # All but the first end inside a step of four.
        report = rejecting.send(prompt, length, **dictating([7]))
        assert rejecting.reply.meta["spec_verify_ct"] == length - 1
        accepting.send(prompt, length, **dictating([*rejecting.reply.tokens, 1000]))
        steps = accepting.reply.meta["spec_verify_ct"]
        # A tree that branches may be only one draft deep.
        assert steps <= -(-(length - 1) // (2 if server.branches else 4))
        assert accepting.reply.tokens == rejecting.reply.tokens
        prompt, reused = (
            prompt[: 20 * length] + prompt[21 * length :] + editor.text(9),
            reused + bool(report.spans),
        )
    assert reused == 5


def test_a_stop_token_inside_an_accepted_step(server, editor):
    stop = None
    while stop is None:  # Some replies repeat one token.
        old = editor.text(300)
        new, first = old[:50] + old[90:], server.session(cache_salt="first")
        first.send(old, 1)
        first.send(new, 12)
        reply = first.reply.tokens
        stop = next((n for n in range(1, 12) if reply[n] not in reply[:n]), None)
    session = server.session(cache_salt="second")
    session.send(old, 1)
    session.send(new, 12, **dictating(reply, ignore_eos=False, stop_token_ids=[reply[stop]]))
    assert session.reply.tokens == reply[: stop + 1]
    assert session.send(session.tokens + editor.text(20)).reused_tokens > 100


@release
def test_a_long_reply_is_reused_as_far_as_stock_would(server, editor):
    session, old = server.session(), editor.text(300)
    session.send(old)
    session.send(old[:50] + old[90:], 70)
    assert 0 < session.reply.meta["spec_accept_length"] - 1 < 3  # Some drafts are right.
    report = session.send(session.tokens + editor.text(20))
    if not server.hybrid:
        assert report.computed_tokens <= 21
    elif server.tracks:
        assert (report.state, report.state_tokens) == ("checkpoint", 320)


@release
def test_appends_stay_with_the_tree_and_an_edit_gives_one_span(server, editor):
    session = server.session(scr={"mention_tokens": 0})
    session.send(editor.text(320))
    for _ in range(2):
        report = session.send(session.tokens + editor.text(28))
        assert report.approximate_tokens == 0
        assert server.hybrid or report.reason == "prefix_covers"
    for _ in range(2):  # The second has sources in the tree and in the session.
        report = session.send(session.tokens[:30] + session.tokens[50:] + editor.text(20))
        assert len(report.spans) == 1
    server.assert_exact(session.tokens)


@pytest.mark.cpu_only
def test_the_self_check_covers_the_draft(lab, tmp_path):
    expected = {
        "the_draft_rotates_as_the_target_does": "rotation self-check: the draft's layer 0's keys",
        "the_draft_reads_across_spans": "gap self-check: the draft's",
        "the_draft_ignores_gaps": "gap self-check: the draft's",
    }
    model, flags = drafts.build("EAGLE", lab.model(), tmp_path)
    with lab.serve(*flags, model=model, faults=expected) as running:
        running.assert_findings(expected)
        running.run_chain(4, size=300)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("algorithm", "family", "more"),
    [
        pytest.param("NEXTN", "qwen3_5", f"{RING} --mamba-track-interval 64", marks=release),
        ("ASSISTANT", "gemma4", "--chunked-prefill-size 128"),
        pytest.param("NGRAM", "nemotron_h", "", marks=slow),
        pytest.param("NGRAM", "kimi_linear", "", marks=slow),
    ],
)
def test_chains_on_further_targets(lab, tmp_path, algorithm, family, more):
    model, flags = drafts.build(algorithm, lab.model(family), tmp_path, 1 + (algorithm == "NGRAM"))
    flags += [*more.split(), "--max-running-requests", 2, "--skip-server-warmup"]
    ring = RING in more
    env = {"TEST_PATCH": "support.gpu_backends:replay_ring"} if ring else {}
    with lab.serve(*flags, model=model, env=env, interpret=ring) as running:
        running.run_chain(4 if ring else 8, seed=family, size=500, new_tokens=5)
