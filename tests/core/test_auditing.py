"""The parts of the audit and the shadow that need no server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scr.audit.pacing import BUSY_SHARE, Pace
from scr.audit.queue import AuditQueue, kind_of
from scr.audit.scoring import Rows, Score, served_rows
from scr.identity.clients import in_shadow
from scr.pages.eviction import Clock, EvictionOrder
from scr.pages.ledger import PageLedger
from scr.pages.loan import Loan
from scr.records.record import Snapshot
from scr.report import Edit, Report


def rows(positions, inputs, mark=0):
    marks = np.full((len(positions), 1), mark)
    return Rows(np.array(positions), np.array(inputs), marks, marks.astype(float))


def test_only_rows_along_the_reply_are_scored():
    tokens = np.arange(100, 110)
    passes = [
        rows([2], [0]),  # A chunk of the prompt.
        rows([3], [0], mark=1),
        rows([4, 5, 6, 7], [104, 105, 999, 107], mark=2),  # The second draft is rejected.
        rows([6, 7, 7, 8], [106, 999, 107, 108], mark=3),  # A tree, whose second branch is right.
        rows([8, 9, 10], [108, 109, 110], mark=4),
    ]
    found = served_rows(passes, tokens, prompt_len=4)
    assert dict(zip(found.positions, found.ids[:, 0], strict=True)) == {
        3: 1,
        4: 2,
        5: 2,
        6: 3,
        8: 4,
    }


@given(st.integers(0, 1000), st.integers(1, 7))
def test_merging_the_unlikely_tokens_never_raises_the_divergence(seed, top):
    p, q = np.random.default_rng(seed).dirichlet(np.ones(8), 2)
    ids, score = np.argsort(-q)[None, :top], Score()
    score.add(Rows(ids, ids, ids, np.log(q[ids])), np.log(p[ids]), np.log(p.max(keepdims=True)))
    whole = (p * np.log(p / q)).sum()
    assert score.mean_kl == pytest.approx(whole) if top == 7 else score.mean_kl <= whole + 1e-12
    assert score.top_differs == (p.argmax() != q.argmax())


def test_logits_that_are_not_numbers_stand_out():
    ids, score = np.array([[0]]), Score()
    score.add(Rows(ids, ids, ids, np.array([[np.nan]])), np.log([[0.9]]), np.log([0.9]))
    assert (score.mean_kl > 100, score.top_differs) == (True, 1)


@pytest.mark.parametrize(
    ("edits", "safe", "unguarded"),
    [
        ((), "earlier_edit", "earlier_edit"),
        ((Edit.STAMP, Edit.REASONING), "several", "several"),
        ((Edit.STAMP, Edit.CORRECTION), "stamp", "correction"),
    ],
)
def test_an_audit_is_named_for_what_was_reused(edits, safe, unguarded):
    report = Report(9, 0, (), None, approximate_tokens=5, edits=edits)
    assert (kind_of(report, "safe"), kind_of(report, "all")) == (safe, unguarded)


def test_shares_are_kept_and_a_smaller_shadow_only_lets_sessions_out():
    ids = [f"user {number}" for number in range(5000)]
    none, most, whole = ({each for each in ids if in_shadow(each, s)} for s in (0, 0.9, 1))
    assert (len(none), len(whole)) == (0, 5000)
    assert len(most) == pytest.approx(4500, abs=80)
    assert {each for each in ids if in_shadow(each, 0.5)} < most
    queue = AuditQueue(0.02)
    assert sum(queue.chooses() for _ in ids) == pytest.approx(100, abs=30)


@pytest.mark.parametrize(("lull", "share"), [(0, BUSY_SHARE), (0.3, BUSY_SHARE), (1e9, 1)])
def test_the_audit_takes_its_share_of_a_busy_server_and_all_of_an_idle_one(lull, share):
    pace, now, spent, request_at = Pace(), 0, 0, 0
    while now < 2000:
        busy = now >= request_at
        request_at = now + lull if busy else request_at
        if pace.due(now, busy=busy):
            pace.ran(now, now + 0.2)
            now, spent = now + 0.2, spent + 0.2
        else:
            now += 0.01
    assert spent / now == pytest.approx(share, rel=0.05)


def test_a_loan_goes_after_what_is_older_and_before_all_else():
    clock, ledger = Clock(), PageLedger(30, lambda _: None)
    order = EvictionOrder(ledger, clock, lambda _: None)

    def holder():
        order.add(new := Snapshot("prompt", 0, ledger.adopt(10)))
        ledger.unpin(new.pages)
        return new

    old, loan, recent = holder(), Loan([order], clock.tick()), holder()
    loan.add(order, ledger.adopt(10))
    assert (order.evict(30, before=loan.rank), len(old.pages), loan.recalled) == (10, 0, False)
    assert (order.evict(1), loan.recalled, len(recent.pages), ledger.idle) == (10, True, 10, 10)
