"""Sessions hold what stock SGLang would, and give it up in the same order."""

import re

import numpy as np
import pytest

from scr.config import Settings
from scr.naming.template import Template
from scr.pages.ledger import PageLedger
from scr.planning.plan import Bounds
from scr.records.match import compare
from scr.sessions.lease import Lease
from scr.sessions.lineage import Lineage
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains, SessionStore
from scr.simulation.memory import Boundless, Pooled
from scr.simulation.serving import Request, Simulation


class World:
    """A store whose tree holds nothing, so that every record is in pages."""

    def __init__(self, **settings):
        self.settings, self.ledger = (
            Settings(reuse="all", **settings),
            PageLedger(10**6, lambda _: None),
        )
        self.store = SessionStore(self.settings, self.ledger, 1)

    def join(self, name="a", now=0):
        return self.store.sessions.join(SessionKey(name), now)

    def returning(self, name):
        self.join(name)
        return self.join(name)

    def send(self, prompt, name="a"):
        """Returns the record and the tokens computed."""
        session, tokens = self.join(name), np.array(prompt, dtype=np.int64)
        request = SessionRequest(self.store, session, self.settings, Template())
        request.arrive(tokens)
        choice = request.plan(tokens, 0, lambda _: Bounds(len(tokens), 0, len(tokens) - 1, 0, 99))
        lease = Lease.take(self.ledger, choice.match, choice.plan, 0) if choice.plan.spans else None
        request.prefilled(lease and choice.match)
        own = self.ledger.adopt(len(tokens) - (lease.borrowed_end if lease else 0))
        pages = np.concatenate([lease.borrowed, own]) if lease else own
        lineage = lease and Lineage(choice.match, choice.plan, 0)
        request.keep(tokens, len(tokens), Remains(len(tokens), pages=pages), None, lineage)
        record = request.kept
        record.exact_len = 0
        self.ledger.unpin(own)
        if lease:
            lease.release()
        self.store.trim()
        return record, choice.plan.report(len(tokens), 0).computed_tokens


def text(number, length=1000):
    return list(range(number * 10**4, number * 10**4 + length))


def test_branches_share_their_trunk_and_each_is_found_among_hundreds():
    world = World()
    branches = [text(0) + text(n, 100) for n in range(1, 300)]
    for branch in branches:
        world.send(branch)
    assert world.ledger.idle == 1000 + 299 * 100
    assert {world.send([*branch, 7])[1] for branch in branches} == {1}
    assert len(world.join().records) == 299  # Each has merged into its own next turn.


def test_a_moved_source_is_found_among_many_records():
    world = World()
    for number in range(1, 60):
        world.send(text(0, 30) + text(number))
    assert {world.send([*text(0, 30), 5, *text(n)])[1] for n in range(1, 60)} == {1 + 25 + 16}


def test_eviction_takes_the_end_of_the_least_recent_record():
    world = World()
    old, young = world.send(text(1))[0], world.send(text(2), "b")[0]
    now = world.store.clock.tick()
    assert world.store.pages.evict(300) == 300
    assert (old.held, young.held) == (700, 1000)
    newest = world.send(text(3), "c")[0]
    assert world.store.pages.evict(5000, before=now) == 1700
    assert newest.held == 1000


@pytest.mark.parametrize("given", [0, 600])
def test_a_record_that_eviction_empties_can_still_be_given_pages(given):
    world = World()
    old, _ = world.send(text(1)), world.send(text(2))
    with world.store.remembering(record := old[0]):
        world.store.pages.evict(1000)
        assert record.held == 0
        if given:
            world.store.begin_at(record, 0, pages := world.ledger.adopt(given))
            world.ledger.unpin(pages)
    assert (record in world.join().records, world.ledger.idle) == (given > 0, 1000 + given)


def test_a_traceback_that_shows_a_record_or_a_session_has_none_of_their_tokens():
    world, prompt = World(), [0x41424344 + n for n in range(200)]
    record, _ = world.send(prompt)
    world.send(prompt[50:])
    shown = repr([record, world.join(), compare(record, record.tokens, 8)])
    assert world.join().replaced
    assert not re.search(f"CBA|{prompt[0]}", shown)


def test_a_superseded_record_stays_but_goes_first():
    world = World()
    other, old = world.send(text(1), "b")[0], world.send(text(2))[0]
    world.send(text(2)[100:])
    assert old.held == 1000
    world.store.pages.evict(1000)
    assert (other.held, old.held) == (1000, 0)


def test_a_session_that_returns_to_superseded_text_keeps_it_as_stock_would():
    """Five agents read one document. The pool is full, of others' older records."""
    world, agents = World(), [text(number, 20) + text(9) for number in range(5)]
    for number in range(20):
        world.send(text(20 + number), str(number))
    costs = []
    for _ in range(4):
        for agent in agents:
            agent += [len(agent)] * 10
            costs.append(world.send(agent)[1])
            world.store.pages.evict(500)
    assert costs[10:] == [10] * 10


def test_the_host_memory_of_records_is_bounded():
    world = World(max_record_tokens=3500)
    for number in range(9):
        world.send(text(number), str(number % 2))
    assert (world.store.tokens, world.ledger.idle) == (3000, 3000)


@pytest.mark.parametrize("live", [1, 6])
def test_a_stream_of_new_ids_pushes_out_its_own(live):
    world = World(max_sessions=8)
    sessions = [world.returning(f"live {number}") for number in range(live)]
    for number in range(100):
        world.join(str(number))
    assert not any(session.closed for session in sessions)
    assert len(world.store.sessions) == 8


def test_new_sessions_take_the_places_of_old_ones():
    world = World(max_sessions=8)
    sessions = [world.returning(str(number)) for number in range(20)]
    assert [session.closed for session in sessions] == [True] * 12 + [False] * 8


@pytest.mark.parametrize(
    ("turns", "reasons"),
    [
        ("a:1 a:1 a:2", ["first_turn", "evicted", "evicted"]),
        ("a:1 b:1 a:1", ["first_turn", "first_turn", "evicted"]),
        ("a:1 a:title a:1", ["first_turn", "evicted", "evicted"]),
        ("a:1 a:title a:2", ["first_turn", "evicted", "no_surviving_span"]),
    ],
)
def test_a_record_that_the_limit_on_tokens_dropped_counts_as_evicted(turns, reasons):
    settings, found = Settings(max_record_tokens=5000 if "b:" in turns else 3000), []
    simulation = Simulation(Boundless(settings), 16)
    for turn, (name, number) in enumerate(each.split(":") for each in turns.split()):
        prompt = np.array(text(9, 100) if number == "title" else text(int(number), 4000)[turn:])
        request = Request(SessionKey(name, cache_salt=name), prompt, len(prompt), settings)
        found.append(simulation.serve(request)[0].reason)
    assert found == reasons


@pytest.mark.parametrize(("sessions", "size"), [(1, 8500), (4, 2200)])
def test_a_modelled_pool_needs_no_room_for_second_copies(sessions, size):
    settings = Settings(reuse="all", mention_tokens=0)
    simulation = Simulation(Pooled(settings, False, 10_000), 16)
    for turn in range(5):
        for number in range(sessions):
            whole = text(number, size + 1000)
            prompt = np.array(whole[:100] + whole[100 + 200 * turn : size + 200 * turn])
            report, _ = simulation.serve(Request(SessionKey(number), prompt, size, settings))
            assert report.computed_tokens == (200 + 48 if turn else size)
