import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scr import diff
from scr.diff import common_prefix, find_runs
from scr.spans import Span, total_length
from scrbench.edits import Editor


def array(tokens):
    return np.array(tokens, dtype=np.int64)


def brute_force(old, new, min_length):
    """Take the longest common run among the targets left, again and again."""
    equal, runs = old[:, None] == new[None, :], []
    while True:
        lengths = np.zeros((len(old) + 1, len(new) + 1), dtype=int)
        for i in reversed(range(len(old))):
            lengths[i, :-1] = (lengths[i + 1, 1:] + 1) * equal[i]
        if lengths.max() < min_length:
            return sorted(runs, key=lambda run: run.target)
        longest = np.argwhere(lengths == lengths.max()).tolist()
        source, target = min(longest, key=lambda at: (abs(at[0] - at[1]), at[1], at[0]))
        runs.append(Span(source, target, int(lengths.max())))
        equal[:, target : runs[-1].end] = False


def assert_sound(runs, old, new, min_length):
    end = 0
    for run in runs:
        assert run.length >= min_length
        assert run.target >= end
        assert run.end <= len(new)
        assert np.array_equal(old[run.source : run.source_end], new[run.target : run.end])
        end = run.end


@given(st.integers(0, 10**6), st.integers(3, 40))
def test_equals_brute_force_on_edited_text(seed, min_length):
    editor = Editor(seed)
    old = editor.text(300)
    old, new = array(old), array(editor.edit(editor.edit(old, 300), 300))
    assert find_runs(old, new, min_length) == brute_force(old, new, min_length)


@given(st.lists(st.integers(0, 2), max_size=150), st.data(), st.integers(1, 20))
def test_runs_are_real_on_any_input(old, data, min_length):
    old, new = array(old), array(data.draw(st.lists(st.integers(0, 2), max_size=150)))
    assert_sound(find_runs(old, new, min_length), old, new, min_length)


@given(st.lists(st.integers(0, 1), max_size=600), st.lists(st.integers(0, 1), max_size=9))
def test_common_prefix(shared, ending):
    assert common_prefix(array([*shared, 7]), array(shared + ending)) == len(shared)


def test_a_hash_hit_is_not_trusted(monkeypatch):
    monkeypatch.setattr(diff, "_MULTIPLIER", 0)  # Everything collides.
    editor = Editor(0)
    assert find_runs(array(editor.text(500)), array(editor.text(500)), 16) == []


@pytest.mark.parametrize("period", [1, 2, 7, 32, 100])
def test_repetition_costs_linear_work_and_is_still_found(period, monkeypatch):
    compared = []

    def counting(a, b):
        compared.append(common_prefix(a, b))
        return compared[-1]

    monkeypatch.setattr(diff, "common_prefix", counting)
    old = np.resize(np.arange(period, dtype=np.int64), 200_000)
    new = old.copy()
    new[random.Random(period).sample(range(len(new)), 5)] = -1
    runs = find_runs(old, new, 64)
    assert_sound(runs, old, new, 64)
    assert total_length(runs) >= len(new) - 5 * 65
    assert sum(compared) <= 10 * len(new)


def test_a_repeated_stretch_follows_the_copy_whose_surroundings_survive():
    editor = Editor(1)
    twice, a, b = editor.text(100), editor.text(100), editor.text(100)
    runs = find_runs(array(twice + a + twice + b), array(editor.text(7) + twice + b), 32)
    assert runs == [Span(200, 7, 200)]
