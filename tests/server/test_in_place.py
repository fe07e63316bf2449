"""Sessions whose edits have no room for a second copy."""

import pytest
from support.servers import FIXED_REPAIR

from scrbench import drafts

POOL = 2560
LONG = int(0.85 * POOL)
HICACHE = "--enable-hierarchical-cache --hicache-ratio 6"
CHUNKS = "--chunked-prefill-size 128"
slow, variant = pytest.mark.slow, pytest.mark.variant
SETUPS = [  # The model, a draft, and flags.
    pytest.param(("llama", "EAGLE3", f"--page-size 64 {CHUNKS} {HICACHE}")),
    pytest.param(("qwen3_5", "NEXTN", HICACHE)),
    pytest.param(("deepseek_v3", None, "--page-size 64"), marks=variant),
    pytest.param(("llama", None, CHUNKS), marks=variant),
    pytest.param(("gpt_oss", None, "--swa-full-tokens-ratio 1"), marks=slow),
    pytest.param(("qwen3_5", None, f"--page-size 64 {CHUNKS}"), marks=slow),
    pytest.param(("deepseek_v3", None, f"{HICACHE} --hicache-write-policy write_back"), marks=slow),
]

pytestmark = [pytest.mark.cpu_only, pytest.mark.release]


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: " ".join(map(str, setup)))
def started(request, lab, tmp_path_factory):
    family, draft, more = request.param
    model, flags = lab.model(family), []
    if draft:
        model, flags = drafts.build(draft, model, tmp_path_factory.mktemp("drafts"))
    flags += [*more.split(), *FIXED_REPAIR, "--max-total-tokens", POOL]
    flags += ["--max-running-requests", 2, "--max-mamba-cache-size", 24, "--enable-metrics"]
    with lab.serve(*flags, model=model) as running:
        running.has_host, running.has_windows = HICACHE in more, family == "gpt_oss"
        yield running


@pytest.fixture
def server(started):
    started.client.flush()
    return started


def test_a_session_that_fills_the_pool_is_reused_on_each_turn(server, editor):
    session, first = server.session(), editor.text(LONG)
    session.send(first)
    before = server.client.metrics()["in_place_requests_total"]
    for _ in range(3):
        report = session.send(session.tokens[:100] + session.tokens[300:] + editor.text(196))
        assert report.reused_tokens >= LONG - 100 - 200 - 48 - 16
    assert server.client.metrics()["in_place_requests_total"] == before + 3
    # The tree has given those slots up, and serves what it has left, from any tier.
    reply = server.assert_exact(first + editor.text(5))
    assert (reply.report.prefix_tokens > LONG // 2) == server.has_host


def test_spans_that_move_both_ways_over_several_chunks(server, editor):
    session = server.session()
    session.send(editor.text(LONG))
    # A full window pool keeps only the last window of a span, so the next may have to end early.
    for least in (1500, 1000 if server.has_windows else 1500):
        old = session.tokens
        prompt = old[:70] + old[1500:] + editor.text(150) + old[800:1400] + editor.text(150)
        report = session.send(prompt + old[300:800] + editor.text(20))
        assert sum(span.shift != 0 for span in report.spans) == 3
        assert report.reused_tokens > least


def test_a_compaction_of_text_that_has_branches_in_the_tree(server, editor):
    session, prompt = server.session(), editor.text(LONG - 600)
    for _ in range(4):  # No reply comes back.
        session.send(prompt, 8)
        prompt = prompt + editor.text(200)
    old = session.prompt
    report = session.send(old[:100] + editor.text(60) + old[-1000:] + editor.text(20))
    assert report.reused_tokens > 900


def test_sessions_need_no_more_room_than_their_own_tokens(server, editor):
    sessions = [server.session() for _ in range(3)]
    for session in sessions:
        session.send(editor.text(POOL // 4))
    for session in sessions * 2:
        report = session.send(session.tokens[:70] + session.tokens[110:] + editor.text(36))
        assert report.reused_tokens > 300


def test_an_edit_whose_source_is_older_than_all_else_in_the_pool(server, editor):
    """Making room evicts first what no active session has used, and there is only that record."""
    session, old = server.session(), editor.text(1100)
    session.send(old)
    session.send(editor.text(70))  # A side request, whose record is now the newest.
    server.session().send(editor.text(900))
    assert session.send(old[:100] + old[200:]).reused_tokens > 800


def test_sources_that_a_running_request_reads_stay(server, editor):
    session, old = server.session(), editor.text(LONG - 100)
    session.send(old)
    append, edit = session.send_together([old + editor.text(10), old[:100] + old[300:]])
    assert append.computed_tokens < 100
    assert edit.reused_tokens > 1500


def test_a_record_gains_pages_while_another_request_copies_from_it(server, editor):
    session, old = server.session(), editor.text(LONG - 300)
    session.send(old)
    short, long = session.send_together([old[:70] + old[150:400], old[:500] + old[600:]])
    assert short.reused_tokens > 150 or short.reason == "no_surviving_span"  # As on a hybrid.
    assert long.reused_tokens > 1000
