"""Runs that are shorter than a full repair window and a span."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scr.config import Settings
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation

TEXT = list(range(1000, 5000))  # No token recurs.
FRESH = list(range(9000, 12_000))


def second_turn(old, new, **options):
    options = Settings(reuse="all", **options)
    simulation = Simulation(Boundless(options), 16)
    first, second = (Request(SessionKey("a"), np.array(p), len(p), options) for p in (old, new))
    simulation.serve(first)
    return simulation.serve(second)


def replaced(period, removed=1, added=1):
    parts = [TEXT[start : start + period - removed] for start in range(0, len(TEXT), period)]
    return [token for n, part in enumerate(parts) for token in part + [7 + n] * added]


@pytest.mark.parametrize("period", [65, 64, 60, 50, 32])
def test_one_change_in_every_few_tokens(period):
    """Each change costs its token and a window of 12. The prompt's end is computed too."""
    assert second_turn(TEXT, replaced(period))[0].computed_tokens <= 13 * (4000 // period) + 44


@pytest.mark.parametrize(("removed", "added"), [(1, 0), (0, 1), (60, 8)])
def test_many_deletions_insertions_and_placeholders(removed, added):
    new = replaced(60 + removed, removed, added)
    assert second_turn(TEXT, new)[0].computed_tokens <= 0.35 * len(new)


def test_short_blocks_in_another_order():
    new = [token for start in range(2950, -1, -50) for token in TEXT[start : start + 50]]
    assert len(second_turn(TEXT[:3000], new)[0].spans) == 60


def test_new_text_that_repeats_a_little_of_the_old_takes_no_repair_from_the_edit():
    quotes = [t for n in range(20) for t in FRESH[n * 100 :][:100] + TEXT[100 + n * 50 :][:45]]
    report, match = second_turn(TEXT, TEXT[:100] + TEXT[2000:] + quotes, mention_tokens=0)
    assert len(match.runs) == 1
    assert report.spans[-1].target == 100 + 48


def test_a_fixed_window_leaves_nothing_of_them():
    assert not second_turn(TEXT, replaced(60), repair_tokens=48)[1].runs


@settings(max_examples=100)
@given(st.integers(0, 10**6))
def test_runs_hold_the_same_tokens_and_their_targets_do_not_overlap(seed):
    random = np.random.default_rng(seed)
    old = random.integers(0, random.choice([2, 50, 5000]), 1500).tolist()
    pieces = zip(random.integers(0, 1500, 30), random.integers(1, 90, 30), strict=True)
    new = [token for start, length in pieces for token in old[start : start + length]]
    _, match = second_turn(old, new)
    end = match.common
    for run in match.runs:
        assert end <= run.target
        assert old[run.source : run.source_end] == new[run.target : (end := run.end)]
