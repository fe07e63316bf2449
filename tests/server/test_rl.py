"""What a trainer asks for: each token's experts, and the version of the weights behind it."""

import base64

import numpy as np
import pytest
from support.servers import wait_for

from scr.spans import gaps_within
from scr_sglang.releases import release
from scrbench import drafts
from scrbench.client import Client

pytestmark = pytest.mark.cpu_only
slow, FAMILY = pytest.mark.slow, "qwen3_moe"
HAS_VERSIONS = release.hands_over_reports  # Both came with SGLang 1.0.
FLAGS = ["--enable-return-routed-experts", "--chunked-prefill-size", 128, "--page-size", 4]
FLAGS += ["--max-total-tokens", 1024, "--enable-metrics", "--admin-api-key", "admin"]


@pytest.fixture(scope="module", params=["", pytest.param("--disable-overlap-schedule", marks=slow)])
def trained(request, lab):
    flags = [*FLAGS, *request.param.split(), *["--enable-prefill-weight-versions"] * HAS_VERSIONS]
    with lab.serve(*flags, model=lab.model(FAMILY)) as running:
        yield running


def experts_of(session):
    """Return `[tokens, layers, experts]`, sorted, for all tokens but the reply's last."""
    flat = np.frombuffer(base64.b64decode(session.reply.meta["routed_experts"]), np.int32)
    return np.sort(flat.reshape(-1, 3, 2))


def routed(oracle, *run):
    """Return the experts of the tokens that the oracle computes in that run."""
    found = {layer.mlp.gate: [] for layer in oracle.model.model.layers}
    hooks = [
        gate.register_forward_hook(lambda g, _, out: found[g].append(out[-1])) for gate in found
    ]
    oracle.run(*run)
    for hook in hooks:
        hook.remove()
    return np.sort(np.stack([np.concatenate(own) for own in found.values()], axis=1))


def follow(running, editor, turns, size):
    """Each span must have its source's experts, and each gap those of the oracle's router."""
    session = running.session(return_routed_experts=True)
    session.send(editor.text(size))
    expected = routed(running.oracle, session.prompt, session.reply.tokens)
    for _ in range(turns):
        # A span can end with the reply's last token, for which no experts were returned.
        old = np.concatenate([experts_of(session), expected[-1:]])
        source = session.oracle.history[-1]
        cut = editor.random.randrange(20, size // 3)
        report = session.send(session.tokens[:cut] + session.tokens[cut + 34 :] + editor.text(30))
        new = experts_of(session)
        assert report.reused_tokens > size // 3
        for span in report.spans:
            assert (new[span.target : span.end] == old[span.source : span.source_end]).all()
        computed = np.concatenate([new[a:b] for a, b in gaps_within(report.spans, 0, len(new))])
        run = session.prompt, session.reply.tokens, report.spans, source
        expected = routed(running.oracle, *run)
        assert (computed == expected[:-1]).all()
    return session


@pytest.mark.release
def test_spans_keep_the_experts_that_their_entries_were_computed_with(trained, editor):
    session = follow(trained, editor, 5, 300)
    exact = routed(trained.oracle, session.prompt, session.reply.tokens)[:-1]
    assert (exact != experts_of(session)).any()  # So a fresh routing would not pass.


def test_the_same_where_targets_take_the_slots_of_sources(trained, editor):
    before = trained.client.metrics().get("in_place_requests_total", 0)
    follow(trained, editor, 3, 800)
    assert trained.client.metrics()["in_place_requests_total"] > before


@pytest.mark.release
@pytest.mark.skipif(not HAS_VERSIONS, reason="needs SGLang 1.0.1")
def test_a_span_has_the_weight_version_of_its_source(trained, editor):
    admin = Client(trained.server.url, "admin")
    admin.flush()
    session, old = trained.session(), editor.text(300)
    admin.post("/update_weight_version", new_version="one", abort_all_requests=False)
    session.send(old)
    admin.post("/update_weight_version", new_version="two", abort_all_requests=False)
    report = session.send(old[:40] + old[80:] + editor.text(30))
    expected = np.full(report.prompt_tokens, "two")
    expected[: report.prefix_tokens] = "one"
    for span in report.spans:
        expected[span.target : span.end] = "one"
    runs = session.reply.meta["prefill_weight_versions"]
    assert report.spans
    assert [r["version"] for r in runs for _ in range(r["start"], r["end"])] == expected.tolist()


@slow
def test_refreshed_entries_have_their_own_experts(lab, editor):
    with lab.serve(*FLAGS, "--scr-refresh", "idle", model=lab.model(FAMILY)) as running:
        session, old = running.session(return_routed_experts=True), editor.text(300)
        session.send(old)
        assert session.send(old[:40] + old[80:]).spans
        wait_for(lambda: not any(map(running.client.usage().get, ("idle_slots", "pinned_slots"))))
        assert session.send(session.tokens + editor.text(9)).prefix_tokens > 250
        exact = routed(running.oracle, session.prompt, session.reply.tokens)[:-1]
        assert (experts_of(session) == exact).all()


@slow
def test_with_a_host_tier_spans_end_where_the_wanted_experts_begin(lab, editor):
    with lab.serve(*FLAGS, "--enable-hierarchical-cache", model=lab.model(FAMILY)) as running:
        session, old = running.session(return_routed_experts=True), editor.text(400)
        session.send(old)
        report = session.send(old[:40] + old[80:], routed_experts_start_len=300)
        assert 200 < report.spans[-1].end <= 300
        assert session.send(old[:40] + old[120:]).reason == "unsupported_request"


@slow
def test_experts_under_speculation(lab, editor, tmp_path):
    model, flags = drafts.build("EAGLE3", lab.model(FAMILY), tmp_path, llama=lab.model())
    with lab.serve(*FLAGS, *flags, "--max-running-requests", 2, model=model) as running:
        follow(running, editor, 4, 300)
