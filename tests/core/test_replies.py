import numpy as np
import pytest

from scr.config import Settings
from scr.identity.replies import ReplyIndex
from scr.pages.ledger import PageLedger
from scr.sessions.registry import SessionKey
from scr.sessions.store import Remains, SessionStore


class World:
    def __init__(self):
        self.store = SessionStore(Settings(), PageLedger(1, print), 1)
        self.index = ReplyIndex()

    def generate(self, number, prompt, reply, scope=b""):
        session, tokens = self.store.sessions.join(SessionKey(number), 0), np.int64(prompt + reply)
        self.store.keep(session, tokens, len(prompt), Remains(len(tokens)))
        self.index.add(session, scope, tokens, len(prompt))
        return session

    def find(self, prompt, scope=b""):
        return self.index.find(scope, np.int64(prompt))


@pytest.fixture
def world():
    return World()


def test_a_reply_finds_its_session_wherever_it_stands(world, editor):
    prompt, reply = editor.text(200), editor.text(60)
    session = world.generate(1, prompt, reply)
    assert world.find(editor.text(7) + reply + editor.text(9)) is session
    assert world.find(reply, b"another user") is None
    assert world.find(prompt + reply[:31]) is None
    assert world.find([]) is None


def test_a_quoted_document_proves_nothing(world, editor):
    document, lead = editor.text(200), editor.text(10)
    world.generate(1, document, lead + document[20:150])
    assert world.find(document + lead + document[20:150]) is None


def test_repetition_proves_nothing(world, editor):
    reply = editor.text(10) * 30
    world.generate(1, editor.text(50), reply)
    assert world.find(reply) is None


@pytest.mark.parametrize("first_has_ended", [False, True])
def test_a_reply_that_two_received_proves_nothing(world, editor, first_has_ended):
    reply = editor.text(80)
    first = world.generate(1, editor.text(50), reply)
    if first_has_ended:
        world.store.sessions.close(first)
    world.generate(2, editor.text(50), editor.text(3) + reply)
    assert world.find(reply) is None


def test_a_pasted_reply_does_not_outweigh_ones_own(world, editor):
    own, pasted = editor.text(60), editor.text(500)
    session = world.generate(1, editor.text(50), own)
    world.generate(2, editor.text(50), pasted)
    assert world.find(own + pasted) is session
