"""`--scr-infer-sessions`: clients that send no session id."""

import pytest
from support.servers import Conversation

from scrbench.edits import Editor

SAMPLED = {"sampling_params": {"temperature": 1.0}}  # A random model's greedy text is a loop.


@pytest.fixture(scope="module")
def inferring(lab):
    with lab.serve("--scr-infer-sessions") as running:
        yield running


def anonymous(running, **fields):
    return Conversation(running, {"session_id": None, **fields})


def test_interleaved_conversations_keep_their_reuse_and_their_entries(inferring):
    """All share a system prompt and a document. Each oracle knows only its own conversation."""
    shared, reused = Editor("shared"), []
    system, document = shared.text(100), shared.text(300)
    for start in (inferring.session, lambda: anonymous(inferring)):
        sessions, editor, total = [start() for _ in range(3)], Editor(len(reused)), 0
        for session in sessions:
            first = system + editor.text(30) + document + editor.text(20)
            assert not session.send(first, 64, **SAMPLED).spans
        for turn in range(2):
            for session in sessions:
                tokens, cut = session.tokens, 105 + 60 * (turn % 2)
                prompt = tokens[:cut] + editor.text(3) + tokens[cut + 10 :] + editor.text(20)
                total += session.send(prompt, 64, **SAMPLED).reused_tokens
        reused.append(total)
    print(f"{reused[1]} of {reused[0]} tokens reused")
    assert reused[1] >= 0.9 * reused[0] > 0


def test_a_reply_proves_nothing_under_another_owner(inferring, editor):
    mine = {"user": "a", "prompt_cache_key": "k"}
    session = anonymous(inferring, **mine)
    session.send(editor.text(300), 80, **SAMPLED)
    others = [{"user": "b"}, {"prompt_cache_key": None}, {"cache_salt": "s"}, {"session_id": "0"}]
    for cut, other in enumerate(others, start=1):
        inferring.assert_exact(session.tokens[cut:], **{**mine, **other})
    assert session.send(session.tokens[20:]).spans
    inferring.assert_exact(session.tokens[20:], scr={"exact": True}, **mine)


def test_a_request_that_nothing_could_continue_holds_no_session(inferring, editor):
    before = inferring.client.usage()["sessions"]
    inferring.assert_exact(editor.text(100))
    assert inferring.client.usage()["sessions"] == before
