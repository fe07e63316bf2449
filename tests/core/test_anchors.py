"""However keys move, each is rotated to its position and rounded a bounded number of times."""

import numpy as np
import pytest

from scr.config import Settings
from scr.records.match import Match
from scr.records.record import Record
from scr.sessions.anchors import Anchoring, AnchorRing
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation
from scr.spans import Span
from scrbench.edits import Editor

SETTINGS = Settings(reuse="all", repair_tokens=4, mention_tokens=0, max_staleness=1000)


class Pool:
    """A key is its token, the position that it is rotated to, and how often it was rounded."""

    def __init__(self, anchors, max_moves=2):
        self.simulation = Simulation(Boundless(SETTINGS), max_moves)
        self.simulation.memory.store.anchors = AnchorRing(anchors)
        self.ring, self.keys = np.zeros((max(anchors, 1), 3), dtype=np.int64), {}

    def send(self, name, prompt):
        prompt, sessions = np.array(prompt), self.simulation.memory.store.sessions
        request = Request(SessionKey(name, cache_salt=name), prompt, len(prompt), SETTINGS)
        admitted = self.simulation.admit(request, sessions.join(request.key, 0))
        keys = np.stack([prompt, np.arange(len(prompt)), np.ones_like(prompt)], axis=1)
        for span in admitted.report.spans:
            for part, rotation, row, saves in admitted.anchoring.moves(span):
                source = self.keys[admitted.choice.match.record][part.source : part.source_end]
                if row is not None:
                    rows = (row + np.arange(part.length)) % len(self.ring)
                    self.ring[rows] = source = source if saves else self.ring[rows]
                keys[part.target : part.end] = source + np.array([0, rotation, rotation != 0])
        self.simulation.keep(request, admitted)
        self.keys[admitted.own.kept] = keys
        assert (keys[:, 0] == prompt).all()
        assert (keys[:, 1] == np.arange(len(prompt))).all()
        assert keys[:, 2].max() <= 1 + self.simulation.max_moves
        return admitted.report


@pytest.mark.parametrize("anchors", [0, 100, 1000, 100_000])
@pytest.mark.parametrize("max_moves", [2, 5])
def test_random_edits_of_two_sessions(anchors, max_moves):
    pool, editor = Pool(anchors, max_moves), Editor(anchors)
    texts = {name: editor.text(600) for name in "ab"}
    for _ in range(150):
        name = editor.random.choice("aab")
        texts[name] = editor.edit(texts[name], 600)
        pool.send(name, texts[name])


def rolling(pool):
    text = Editor(0).text(10_000)
    turns = (text[:50] + text[60 + 60 * turn :][:3000] for turn in range(101))
    return [pool.send("a", prompt).computed_tokens for prompt in turns][1:]


def test_a_rolling_window_computes_what_it_would_without_a_limit():
    unlimited = rolling(Pool(0, max_moves=10_000))
    assert rolling(Pool(4000)) == unlimited
    assert sum(rolling(Pool(0))) > 10 * sum(unlimited)


def test_no_anchor_is_overwritten_before_its_request_has_moved():
    ring, tokens, spans = AnchorRing(100), np.arange(200), [Span(10, 0, 80)]
    record = Record.fresh(tokens, 200, 200, tokens[:0])
    record.moves[:] = 1
    first, second = (Anchoring(ring, Match(record, 0, spans, tokens), spans, 2) for _ in range(2))
    assert [(move.span.length, move.row) for move in second.moves(spans[0])] == [
        (20, 80),
        (60, None),
    ]
    first.release()
    assert len(ring.take(500)) == 80
