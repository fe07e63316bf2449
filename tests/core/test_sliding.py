"""Planning and ownership for a sliding-window pool."""

import random

import numpy as np
import pytest

from scr.config import Settings
from scr.pages.ledger import NO_PAGES, PageLedger
from scr.planning.plan import Bounds, shortest_run
from scr.planning.planner import make_plan, resume_plan
from scr.planning.sliding_window import cut_back
from scr.records.match import compare
from scr.records.record import Record
from scr.sessions.lease import Lease
from scr.sessions.registry import SessionKey
from scr.sessions.store import Remains, SessionStore
from scr.spans import Span, gaps_within
from scrbench.edits import Editor

OPTIONS = Settings(min_span_tokens=4, tail_tokens=2)


def planned(old, new, window, held, prefix_len=0):
    record = Record.fresh(np.array(old), len(old), len(old), NO_PAGES)
    match = compare(record, np.array(new), shortest_run(OPTIONS))
    bounds = Bounds(len(new), prefix_len, len(new) - 1, len(old), 9, window=window, windows=held)
    return match, make_plan(match, bounds, OPTIONS)


def test_every_computed_token_has_its_window():
    mentions = reused = 0
    for seed in range(300):
        editor = Editor(seed)
        pick, old = editor.random.randrange, editor.text(60) * 2 + editor.text(700)
        old[400::37] = old[:12]  # So that a change there is mentioned later.
        new, window = editor.edit(editor.edit(old, 800), 800), pick(1, 90)
        held = tuple((start, start + pick(1, 400)) for start in (pick(800) for _ in range(pick(6))))
        _, plan = planned(old, new, window, held)
        has = [True] * len(new)
        for span in plan.spans:
            for at in range(span.target, span.end):
                has[at] = any(start <= at - span.shift < end for start, end in held)
        for start, _ in gaps_within(plan.spans, 0, len(new)):
            assert all(has[max(start - window, 0) : start]), seed
        mentions, reused = mentions + bool(plan.mention_tokens), reused + bool(plan.spans)
    assert mentions > 10
    assert reused > 150


@pytest.mark.parametrize(
    ("held", "length"),
    [
        ([(190, 200)], 100),  # The last window is enough.
        ([(191, 200)], 0),
        ([(150, 160), (191, 200)], 60),
        ([(100, 106)], 6),  # The rest of that window lies before the span.
        ([(100, 103)], 0),  # Too short to be worth it.
    ],
)
def test_a_span_ends_at_its_last_whole_window(held, length):
    assert cut_back([Span(100, 50, 100)], held, 10, 4) == [Span(100, 50, length)] * bool(length)


def test_the_prefix_grows_up_to_the_window_that_is_copied():
    old = list(range(1000, 1500))
    match, plan = planned(old, [*old[:300], 7, 7, 7], 32, ((0, 500),))
    lease = Lease.take(PageLedger(0, print), match, plan, 0, 32)
    assert (plan.spans, lease.prefix_len, lease.borrowed_end) == ((Span(0, 0, 300),), 268, 268)


def test_a_retracted_request_does_not_compute_what_it_had_reused():
    tokens = np.arange(1000, 1500)
    record = Record.fresh(tokens, 500, 100, np.arange(400))
    record.exact_len, record.ages[100:400] = 100, 1
    match = compare(record, np.append(tokens, 7), 8)
    for end, spans in ((450, (Span(100, 100, 350),)), (350, ())):
        bounds = Bounds(501, 100, 500, 100, 9, window=32, windows=((0, end),))
        assert resume_plan(match, bounds, OPTIONS).spans == spans


@pytest.mark.parametrize("size", [1, 8])
def test_window_pages_stay_with_their_tokens_and_are_all_freed(size):
    rng, contents = random.Random(size), {}  # By page: the token that it starts with.
    ledger = PageLedger(10**5, lambda pages: [*map(contents.pop, pages.tolist())])
    store = SessionStore(Settings(), PageLedger(0, print), size, windows=ledger)
    keeper, inherited = store.windows, 0
    for turn in range(300):
        session = store.sessions.join(SessionKey(rng.choice("ab")), 0, fresh=rng.random() < 0.05)
        old = rng.choice([None, *session.records.recent(3)])
        same = rng.randrange(old.length // size + 1) * size if old else 0
        tokens = np.append(old.tokens[:same] if old else [], 1000 * turn + np.arange(160))
        own = keeper.inherit(old, same) if old else []
        inherited += len(own)
        for start in range(same, len(tokens), 40):
            pages = ledger.adopt(40 // size)
            contents |= dict(zip(pages.tolist(), tokens[start::size].tolist(), strict=False))
            keeper.append(own, start, pages, extra=rng.random() < 0.7)
            ledger.unpin(pages)
            keeper.order.evict(rng.choice([0] * 9 + [150]) // size)
        store.keep(session, tokens.astype(np.int64), len(tokens), Remains(len(tokens), windows=own))
        keeper.release(own)
        for record in session.records:
            for window in record.windows:
                found = [contents[page] for page in window.pages.tolist()]
                assert found == record.tokens[window.start : window.end : size].tolist()
    assert inherited > 30
    assert contents
    store.sessions.end_all()
    assert (contents, ledger.idle, ledger.pinned) == ({}, 0, 0)
