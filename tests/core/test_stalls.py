"""The scheduler's work comes in bounded pieces, and grows no faster than its input."""

from unittest import mock

import numpy as np

from scr.config import Settings
from scr.diff import find_runs
from scr.pages.ledger import PageLedger
from scr.planning.policy import Policy
from scr.sessions import request
from scr.sessions.registry import SessionKey
from scr.sessions.store import SessionStore
from scrbench import stalls


def test_a_waiting_request_is_planned_once_for_its_rank():
    with (
        mock.patch.object(request, "choose", wraps=request.choose) as choose,
        mock.patch.object(Policy, "match", autospec=True, side_effect=Policy.match) as match,
    ):
        rounds = stalls.waiting_edits(30, ranked=True)
        plans, diffs = np.array([(choose.call_count, match.call_count) for _ in rounds]).T
    assert plans[-1] == 1 + 2 * 30
    assert max(np.diff(plans, prepend=1)) <= 10
    assert max(np.diff(diffs, prepend=0)) <= 20


def test_sessions_expire_a_few_at_a_time():
    sessions = SessionStore(Settings(session_ttl=10), PageLedger(0, print), 1).sessions
    old = [sessions.join(SessionKey(number), 0) for number in range(1000)]
    young = sessions.join(SessionKey("young"), 8)
    assert sessions.join(SessionKey(999), 11) is not old[999]  # None is used past its time.
    assert [session.closed for session in old] == [False] * 999 + [True]
    sessions.expire()
    assert 0 < sum(session.closed for session in old[:999]) < 100
    while sessions.overdue:
        sessions.expire()
    assert (len(sessions), young.closed) == (2, False)


def test_a_subagent_inherits_nothing_from_an_expired_parent():
    sessions = SessionStore(Settings(session_ttl=10), PageLedger(0, print), 1).sessions
    sessions.join(SessionKey("a"), 0)
    assert sessions.parent(sessions.join(SessionKey("a", agent="b"), 9))
    assert not sessions.parent(sessions.join(SessionKey("a", agent="b"), 11))


def test_eviction_passes_each_pinned_record_a_few_times_at_most(monkeypatch):
    passed = []

    def islice(order, start, stop):
        passed.append(stop)
        return list(order)[start:stop]

    monkeypatch.setattr("scr.pages.eviction.islice", islice)
    next(stalls.eviction(400))
    assert 400 < sum(passed) < 5 * 400


def test_among_thousands_of_runs_the_longest_are_found():
    old = np.arange(300_000)
    new = np.where((old % 100 == 50) & (old < 250_000), -1, old)
    runs = find_runs(old, new, 64)
    assert len(runs) <= 256
    assert runs[-1].length > 50_000
