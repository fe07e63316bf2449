"""Every page has one owner and holds the right tokens, whatever the order of events."""

import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from scr.config import Settings
from scr.naming.template import Template
from scr.pages.ledger import PageLedger
from scr.planning.plan import Bounds
from scr.sessions.handover import Handover
from scr.sessions.lease import Lease
from scr.sessions.lineage import Lineage
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains, SessionStore
from scr.spans import spans_within, total_length
from scrbench.edits import Editor

CAPACITY = 8000


@dataclass(eq=False)
class Request:
    session: object
    own: object
    tokens: np.ndarray
    match: object
    plan: object
    lease: object
    relocated: bool = False


def copy(pages, source, target, ledger):
    new = ledger.adopt(len(pages))
    target |= {to: source[page] for page, to in zip(pages.tolist(), new.tolist(), strict=True)}
    return new


class Ownership(RuleBasedStateMachine):
    @initialize(
        size=st.sampled_from([1, 4, 16]),
        fraction=st.sampled_from([0, 0.02, 1]),
        host_tokens=st.sampled_from([0, 160, 3200]),
        early=st.booleans(),
    )
    def start(self, size, fraction, host_tokens, early):
        self.size, self.now = size, 0
        self.settings = Settings(
            min_span_tokens=4,
            repair_tokens=2,
            tail_tokens=1,
            max_sessions=3,
            session_ttl=50,
            pool_fraction=fraction,
            max_record_tokens=1500,
        )
        self.contents = {}  # Page number: its session and its tokens.
        self.ledger = PageLedger(CAPACITY, self.free)
        self.store = SessionStore(self.settings, self.ledger, size)
        self.running, self.sessions = [], []
        self.parked, self.device_is_full = {}, False  # As `contents`, on the host.
        self.host = PageLedger(host_tokens // size, lambda gone: [*map(self.parked.pop, gone)])
        if host_tokens:
            self.parking = self.store.tiers.add_host(self.store.pages, self.host, self, early)

    def to_host(self, pages, *, spare):
        def short():
            return len(pages) - self.host.capacity + len(self.parked)

        self.parking.copies.evict(short(), before=0 if spare else math.inf)
        return None if short() > 0 else copy(pages, self.contents, self.parked, self.host)

    def to_device(self, pages):
        self.store.pages.evict(len(pages))
        return None if self.device_is_full else copy(pages, self.parked, self.contents, self.ledger)

    def free(self, pages):
        for page in pages.tolist():
            del self.contents[page]

    def read(self, session, pages, tier=None):
        found = [(tier or self.contents)[page] for page in pages.tolist()]
        assert all(owner is session for owner, _ in found)
        return [token for _, tokens in found for token in tokens]

    @rule(name=st.sampled_from("aaaabcd"), seed=st.integers(0, 999), fresh=st.integers(0, 9))
    def admit(self, name, seed, fresh):
        self.now += 1
        session = self.store.sessions.join(SessionKey(name), self.now, fresh=fresh == 9)
        assert fresh < 9 or session not in self.sessions
        self.sessions += [session] * (session not in self.sessions)
        editor = Editor(seed)
        recent = [record.tokens.tolist() for record in session.records.recent(3) if record.length]
        last = editor.random.choice(recent) if recent else editor.text(120)
        tokens = np.array(editor.edit(last, 120), dtype=np.int64)
        own = SessionRequest(self.store, session, self.settings, Template())
        own.arrive(tokens)

        def bounds(match):
            prefix = min(match.common, match.record.base) // self.size * self.size
            return Bounds(len(tokens), prefix, len(tokens) - 1, match.record.base, 5)

        choice = own.plan(tokens, 0, bounds)
        lease, self.device_is_full = None, seed % 7 == 0
        if choice.plan.spans and self.store.tiers.restore(choice.match.record):
            lease = Lease.take(self.ledger, choice.match, choice.plan, choice.bounds.prefix_len)
        self.running.append(Request(session, own, tokens, choice.match, choice.plan, lease))

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9))
    def relocate(self, pick):
        request = self.running[pick % len(self.running)]
        if request.lease and not request.relocated:
            if pick % 3 == 0 and request.own.replaces(request.match.record):
                self.move_in_place(request, 30 if pick else 10**6)
            request.lease.release_sources()
            request.own.prefilled(request.match)
            request.relocated = True

    def move_in_place(self, request, most):
        """Each chunk frees what it was promised, but for the tokens that later chunks bring."""
        lease, spans, record = request.lease, request.plan.spans, request.match.record
        if not np.array_equal(record.pages, lease.record_pages[: len(record.pages)]):
            return  # It was parked and restored, which a real admission leaves no time for.
        handover = Handover(request.own, record, lease, spans, most)
        credit, freed = handover.credit(spans, lease.borrowed_end), 0
        handover.commit()
        for end in range(lease.borrowed_end, len(request.tokens) + 48, 48):
            held = len(self.contents)
            handover.free_before(spans, end)
            freed += (held - len(self.contents)) * self.size
            assert freed >= credit - total_length(spans_within(spans, end, 10**6))
            self.check_sources(request, end)
        handover.finish()

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9), admitted=st.integers(0, 5))
    def finish(self, pick, admitted):
        request = self.running.pop(pick % len(self.running))
        lease, tokens, size = request.lease, request.tokens, self.size
        if lease and not admitted:
            return lease.release()
        start = len(tokens) // size * size
        if lease:
            start = max(request.plan.spans[0].target // size * size, lease.borrowed_end)
        else:
            tokens = tokens[:start]
        own = self.ledger.adopt(math.ceil((len(tokens) - start) / size))
        for index, page in enumerate(own.tolist()):
            assert page not in self.contents
            self.contents[page] = request.session, tokens[start + index * size :][:size].tolist()
        pages = np.concatenate([lease.borrowed, own]) if lease else own
        lineage = lease and Lineage(request.match, request.plan, lease.prefix_len)
        remains = Remains(len(tokens), pages=pages)
        request.own.keep(tokens, len(tokens), remains, request.match, lineage)
        self.ledger.unpin(own)
        if lease:
            lease.release()
        self.store.trim()
        assert self.store.tokens <= 1500
        assert self.ledger.idle <= self.settings.pool_fraction * CAPACITY

    @rule(pages=st.integers(1, 200))
    def evict(self, pages):
        idle = self.ledger.idle
        assert self.store.pages.evict(pages) == idle - self.ledger.idle >= min(pages, idle)

    @precondition(lambda self: not self.running and self.store.approximate)
    @rule(pages=st.integers(1, 40))
    def heal(self, pages):
        record = next(iter(self.store.approximate))
        if record.on_device == record.length:
            whole = len(record.tokens) // self.size * self.size
            end = min(record.base + pages * self.size, whole)
            (self.store.heal if end < whole else self.store.healed)(record, end)

    @rule(event=st.sampled_from(["a", "b", "flush", "pause"]))
    def interfere(self, event):
        self.now += 60 * (event == "pause")
        self.store.sessions.end_all() if event == "flush" else self.store.sessions.end(event)

    @invariant()
    def pages_are_counted_and_intact(self):
        pinned, listed, parked = set(), set(), set()
        for request in self.running:
            if lease := request.lease:
                pinned |= {*lease.borrowed.tolist(), *lease.sources.tolist()}
                expected = request.tokens[lease.prefix_len : lease.borrowed_end].tolist()
                assert self.read(request.session, lease.borrowed) == expected
                self.check_sources(request)
        for session in self.sessions:
            assert not (session.closed and session.records)
            for record in session.records:
                listed |= set(record.pages.tolist())
                held = record.tokens[record.base : record.on_device].tolist()
                assert self.read(session, record.pages) == held
                if record.parked:
                    parked |= set(record.parked.pages.tolist())
                    held = record.tokens[record.base : record.held].tolist()
                    assert self.read(session, record.parked.pages, self.parked) == held
        assert set(self.parked) == parked
        assert (self.host.pinned, self.host.idle) == (0, len(parked))
        copies = self.host.contents[self.host.contents > 0].tolist()
        assert len(set(copies)) == len(copies)  # What records share is parked once.
        assert self.store.tokens == sum(r.length for s in self.sessions for r in s.records)
        assert set(self.contents) == pinned | listed
        assert (self.ledger.pinned, self.ledger.idle) == (len(pinned), len(listed - pinned))
        assert len(self.store.sessions) == sum(not session.closed for session in self.sessions) <= 3

    def check_sources(self, request, start=0):
        lease = request.lease
        start = max(start, lease.borrowed_end)
        spans = [] if request.relocated else spans_within(request.plan.spans, start, 10**6)
        for span in spans:
            for source in range(max(span.source, request.match.record.base), span.source_end):
                index, offset = divmod(source - request.match.record.base, self.size)
                owner, tokens = self.contents[int(lease.record_pages[index])]
                assert (owner, tokens[offset]) == (
                    request.session,
                    request.tokens[source + span.shift],
                )


TestOwnership = Ownership.TestCase
TestOwnership.settings = settings(max_examples=80, stateful_step_count=60)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(("size", "host_tokens"), [(1, 0), (1, 3200), (4, 400), (16, 1600)])
def test_a_long_life(size, host_tokens, early):
    """Hypothesis favours short sessions, which seldom share, park and come back."""
    machine, rng = Ownership(), random.Random(size)
    machine.start(size, 1, host_tokens, early)
    for _ in range(700):
        if rng.random() < 0.25:
            machine.evict(rng.randrange(1, 200))
        elif len(machine.running) < rng.randrange(1, 4):
            machine.admit(rng.choice("aab"), rng.randrange(1000), 9 * (rng.random() < 0.03))
        elif rng.random() < 0.3:
            machine.relocate(rng.randrange(9))
        else:
            machine.finish(rng.randrange(9), rng.randrange(6))
        machine.pages_are_counted_and_intact()
