"""Every page has one owner and holds the right tokens, whatever the order of events."""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from scr.config import Settings
from scr.plan import Bounds, make_plan
from scr.records import best_match
from scr.sessions import MAX_RECORDS, SessionKey, SessionStore
from scr.slots import PageLedger
from scr.spans import spans_within
from scrbench.edits import Editor

CAPACITY = 4000


@dataclass(eq=False)
class Request:
    session: object
    tokens: np.ndarray
    match: object
    lease: object
    relocated: bool = False


class Ownership(RuleBasedStateMachine):
    @initialize(size=st.sampled_from([1, 4, 16]), fraction=st.sampled_from([0, 0.02, 1]))
    def start(self, size, fraction):
        self.size, self.now = size, 0
        self.settings = Settings(
            min_span_tokens=4,
            repair_tokens=2,
            tail_tokens=1,
            max_sessions=3,
            session_ttl=50,
            pool_fraction=fraction,
        )
        self.contents = {}  # Page number: its session and its tokens.
        self.ledger = PageLedger(CAPACITY, self.free)
        self.store = SessionStore(self.settings, self.ledger, size)
        self.running, self.sessions = [], []

    def free(self, pages):
        for page in pages.tolist():
            del self.contents[page]

    def read(self, session, pages):
        assert all(self.contents[page][0] is session for page in pages.tolist())
        return [token for page in pages.tolist() for token in self.contents[page][1]]

    @rule(name=st.sampled_from("aaaabcd"), seed=st.integers(0, 999), fresh=st.integers(0, 9))
    def admit(self, name, seed, fresh):
        self.now += 1
        session = self.store.join(SessionKey(name), self.now, fresh=fresh == 9)
        self.sessions += [session] * (session not in self.sessions)
        editor = Editor(seed)
        last = session.records[-1].tokens.tolist() if session.records else editor.text(120)
        tokens = np.array(editor.edit(last, 120), dtype=np.int32)
        match, lease = best_match(session.records, tokens, 6, {}), None
        if match:
            prefix = min(match.common, match.record.base) // self.size * self.size
            bounds = Bounds(len(tokens), prefix, len(tokens) - 1, match.record.base, 5)
            if (plan := make_plan(match, bounds, self.settings)).spans:
                lease = self.store.lease(match, plan, prefix)
        self.running.append(Request(session, tokens, match, lease))

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9))
    def relocate(self, pick):
        request = self.running[pick % len(self.running)]
        if request.lease and not request.relocated:
            self.store.release_sources(request.lease)
            request.relocated = True

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9), admitted=st.integers(0, 5))
    def finish(self, pick, admitted):
        request = self.running.pop(pick % len(self.running))
        lease, tokens, size = request.lease, request.tokens, self.size
        if lease and not admitted:
            return self.store.release(lease)
        start = len(tokens) // size * size
        if lease:
            start = max(lease.plan.spans[0].target // size * size, lease.borrowed_end)
        else:
            tokens = tokens[:start]
        own = self.ledger.adopt(math.ceil((len(tokens) - start) / size))
        for index, page in enumerate(own.tolist()):
            assert page not in self.contents
            self.contents[page] = request.session, tokens[start + index * size :][:size].tolist()
        replaces = request.match.record if request.match and request.match.continues else None
        self.store.keep(
            request.session, tokens, len(tokens), lease=lease, own=own, replaces=replaces
        )
        assert self.ledger.idle <= self.settings.pool_fraction * CAPACITY

    @rule(pages=st.integers(1, 200))
    def evict(self, pages):
        idle = self.ledger.idle
        assert self.store.pages.evict(pages) == idle - self.ledger.idle >= min(pages, idle)

    @precondition(lambda self: not self.running and self.store.approximate)
    @rule(pages=st.integers(1, 40))
    def heal(self, pages):
        record = next(iter(self.store.approximate))
        if not record.evicted:
            whole = len(record.tokens) // self.size * self.size
            self.store.heal(record, min(record.base + pages * self.size, whole))

    @rule(event=st.sampled_from(["a", "b", "flush", "pause"]))
    def interfere(self, event):
        self.now += 60 * (event == "pause")
        self.store.end_all() if event == "flush" else self.store.end(event)

    @invariant()
    def pages_are_counted_and_intact(self):
        pinned, listed = set(), set()
        for request in self.running:
            if lease := request.lease:
                pinned |= {*lease.borrowed.tolist(), *lease.sources.tolist()}
                expected = request.tokens[lease.prefix_len : lease.borrowed_end].tolist()
                assert self.read(request.session, lease.borrowed) == expected
                self.check_sources(request)
        for session in self.sessions:
            assert len(session.records) <= (0 if session.closed else MAX_RECORDS)
            for record in session.records:
                listed |= set(record.pages.tolist())
                if not record.evicted:
                    assert self.read(session, record.pages) == record.tokens[record.base :].tolist()
        assert set(self.contents) == pinned | listed
        assert (self.ledger.pinned, self.ledger.idle) == (len(pinned), len(listed - pinned))
        assert len(self.store) == sum(not session.closed for session in self.sessions) <= 3

    def check_sources(self, request):
        lease = request.lease
        spans = (
            [] if request.relocated else spans_within(lease.plan.spans, lease.borrowed_end, 10**6)
        )
        for span in spans:
            for source in range(max(span.source, lease.match.record.base), span.source_end):
                index, offset = divmod(source - lease.match.record.base, self.size)
                owner, tokens = self.contents[int(lease.record_pages[index])]
                assert (owner, tokens[offset]) == (
                    request.session,
                    request.tokens[source + span.shift],
                )


TestOwnership = Ownership.TestCase
TestOwnership.settings = settings(max_examples=80, stateful_step_count=60)


def test_sessions_expire_by_the_time_that_requests_carry():
    store = SessionStore(Settings(session_ttl=10), PageLedger(1, print), 1)
    old, young = store.join(SessionKey("old"), 0), store.join(SessionKey("young"), 8)
    store.join(SessionKey("other"), 11)
    assert (old.closed, young.closed) == (True, False)
