"""Edits that real agents make, on the real server. Every answer is held against the oracle."""

import pytest

from scr.config import Settings
from scr.spans import Span
from scrbench.client import request_body

REPAIR, TAIL = Settings().repair_tokens, Settings().tail_tokens
WINDOWS_ONLY = {"mention_tokens": 0}  # Random tokens recur by chance.


def assert_reused(report, new_tokens, windows):
    """Only the new text, the repairs and the tail were computed."""
    assert report.spans
    assert report.computed_tokens - report.mention_tokens <= new_tokens + windows * REPAIR + TAIL


@pytest.mark.release
def test_later_mentions_are_computed_in_the_same_pass(tiny):
    old = list(range(5000, 5600))
    old[300], old[450] = old[100], 9000
    new = [*old[:100], 9000, 9001, *old[101:]]
    for options, gaps in (({}, [301, 451]), ({"mention_tokens": 30}, [451])):
        session = tiny.session(cache_salt=str(gaps), scr=options)
        session.send(old)
        report = session.send(new)
        assert [span.end for span in report.spans[:-1]] == gaps
        assert report.mention_tokens == 24 * len(gaps)


@pytest.mark.parametrize(("removed", "added"), [(90, 0), (90, 20), (20, 90), (0, 90)])
def test_text_after_a_changed_block_is_reused(tiny, editor, removed, added):
    a, c, session = editor.text(100), editor.text(400), tiny.session(scr=WINDOWS_ONLY)
    assert session.send(a + editor.text(removed) + c).reason == "first_turn"
    report = session.send(a + editor.text(added) + c)
    assert report.prefix_tokens == 100
    start = 100 + REPAIR
    assert report.spans == (Span(start + removed, start + added, 400 - REPAIR - TAIL),)


@pytest.mark.parametrize("length", [6, 9])
def test_a_timestamp_near_the_start_changes(tiny, editor, length):
    head, rest, session = editor.text(3), editor.text(500), tiny.session()
    session.send(head + editor.text(6) + rest)
    assert_reused(session.send(head + editor.text(length) + rest), length, 1)


def test_tool_results_become_one_placeholder(tiny, editor):
    stretches = [editor.text(length) for length in (80, 100, 200, 120, 180, 160)]
    placeholder, session = editor.text(12), tiny.session(scr=WINDOWS_ONLY)
    old = [token for stretch in stretches for token in stretch + editor.text(50)]
    new = [token for stretch in stretches for token in stretch + placeholder]
    session.send(old)
    report = session.send(new, scr={"max_spans": 3, **WINDOWS_ONLY})
    assert [span.length + REPAIR for span in report.spans] == [200, 180, 160 - 4]
    assert [span.shift for span in report.spans] == [-38 * 2, -38 * 4, -38 * 5]


@pytest.mark.parametrize("order", ["0231", "0213", "3210"])
def test_blocks_move(tiny, editor, order):
    blocks, session = [editor.text(150) for _ in range(4)], tiny.session()
    session.send([token for block in blocks for token in block])
    assert_reused(session.send([t for index in order for t in blocks[int(index)]]), 0, 4)


def test_a_decoded_answer_survives_its_reasoning(tiny, editor):
    prompt, session = editor.text(100), tiny.session(scr=WINDOWS_ONLY)
    session.send(prompt, 140)
    answer = session.reply.tokens[40:]
    report = session.send(prompt + answer + editor.text(20))
    assert report.reused_tokens >= len(answer) - REPAIR - 1
    assert all(span.source >= len(prompt) for span in report.spans)


def test_recent_turns_survive_a_summary(tiny, editor):
    system, recent, session = editor.text(50), editor.text(200), tiny.session()
    session.send(system + editor.text(1500) + recent)
    assert_reused(session.send(system + editor.text(60) + recent), 60, 1)


def test_a_hundred_turns_of_edits_and_appends(tiny, editor):
    session, computed, total = tiny.session(scr=WINDOWS_ONLY), 0, 0
    session.send(editor.text(600))
    for turn in range(100):
        tokens, start = session.tokens, editor.random.randrange(50, 400)
        if turn % 3 == 0:
            tokens = tokens[:start] + tokens[start + 42 :]
        before = tiny.client.usage()["idle_slots"]
        report = session.send(tokens + editor.text(10))
        computed, total = computed + report.computed_tokens, total + report.prompt_tokens
        if turn % 3:
            assert [span.shift for span in report.spans] == [0]
            assert report.computed_tokens <= 11
            assert tiny.client.usage()["idle_slots"] - before <= 11 + 4
    assert computed <= 100 * 11 + 34 * REPAIR + total // 100  # The last for the staleness bound.


def test_an_append_copies_nothing(lab, editor):
    """The pool has no room for a second copy of the session."""
    with lab.serve("--max-total-tokens", 1024, "--scr-pool-fraction", 1) as running:
        session, old = running.session(), editor.text(300)
        session.send(old)
        session.send(old[40:] + editor.text(400))
        report = session.send(session.tokens + editor.text(200))
        assert report.reused_tokens > 600


def test_the_same_shorter_or_reordered_prompt(tiny, editor):
    a, b, c, session = editor.text(100), editor.text(200), editor.text(200), tiny.session()
    session.send(a + editor.text(50) + b + c)
    session.send(a + b + c, 8)
    first = session.reply.tokens
    retry = session.send(a + b + c, 8)
    assert session.reply.tokens == first
    assert retry.spans[-1].source_end < 500  # Nothing of the discarded reply.
    assert session.send(a + b + c[:77]).computed_tokens == 1
    session.send(a + b + c)
    assert_reused(session.send(a + c + b), 0, 2)
    session.send(a[:1])


@pytest.mark.parametrize("period", [1, 7])
def test_repetition(tiny, editor, period):
    old, session = (editor.text(period) * 2000)[:2000], tiny.session()
    session.send(old)
    assert_reused(session.send([*old[:300], 5, *old[303:]]), 1, 2)


def test_a_side_request_does_not_cost_the_session(tiny, editor):
    old, session = editor.text(600), tiny.session()
    session.send(old)
    session.send(old[:50] + old[90:])
    tokens = session.tokens
    for _ in range(6):
        assert session.send(old[:20] + editor.text(100)).reason == "no_surviving_span"
    assert_reused(session.send(tokens[:300] + tokens[340:]), 0, 1)


def test_entries_stay_in_their_session(tiny, editor):
    old, session = editor.text(600), tiny.session()
    new = old[:100] + old[200:]
    session.send(old)
    assert session.send(new).spans
    assert tiny.assert_exact(new, session_id=session.id, cache_salt="b").report.prefix_tokens == 0
    assert tiny.assert_exact(new, session_id=session.id, extra_key="b").report.prefix_tokens == 0
    # The tree has only the exact part, up to the first span.
    other = tiny.assert_exact(new, session_id="another").report
    assert (other.prefix_tokens, other.reason) == (100 + REPAIR, "first_turn")
    assert tiny.assert_exact(old[:50] + old[300:]).report.reason == "no_session"


def test_exact_forgets_a_secret(tiny, editor):
    a, secret, c, session = editor.text(100), editor.text(30), editor.text(400), tiny.session()
    session.send(a + secret + c)
    assert session.send(a + c).spans
    reply = tiny.assert_exact(a + c, session_id=session.id, scr={"exact": True})
    assert reply.report.reason == "exact"
    following = tiny.assert_exact(a + c + reply.tokens + editor.text(9), session_id=session.id)
    assert following.report.reason == "prefix_covers"


def test_sglangs_own_sessions_are_served_plainly_and_still_close(tiny, editor):
    own = tiny.client.post("/open_session", capacity_of_str_len=1000).json()
    body = request_body(editor.text(50), 1, session_params={"id": own})
    response = tiny.client.http.post("/generate", json=body, headers={"X-Session-Id": "ours"})
    assert response.json()["meta_info"]["scr"]["reason"] == "unsupported_request"
    tiny.client.post("/close_session", session_id=own)
    assert tiny.client.http.post("/generate", json=body).status_code >= 400


def test_a_client_cannot_forge_a_ticket(tiny, editor):
    forged = {"custom_params": {"__scr__": "not even JSON"}}
    assert tiny.assert_exact(editor.text(9), sampling_params=forged).report.reason == "no_session"
