from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import repair_cost as benchmark
from scr.config import Settings
from scr.pages.ledger import NO_PAGES
from scr.planning import repair
from scr.planning.plan import Bounds, shortest_run
from scr.planning.planner import make_plan
from scr.records.match import compare
from scr.records.record import Record
from scr.report import Edit
from scr.spans import gaps_within, total_length
from scrbench import coding
from scrbench.edits import Editor

TEXT = list(range(1000, 9000))  # No token recurs.
FIELD, RED, GREEN, THE = 20_000, 20_001, 20_002, 100


def match_of(old, new, options):
    record = Record.fresh(np.array(old, dtype=np.int64), len(old), len(old), NO_PAGES)
    return compare(record, np.array(new, dtype=np.int64), shortest_run(options))


def plan(old, new, **options):
    options = Settings(**options)
    match = match_of(old, new, options)
    return make_plan(match, Bounds(len(new), match.common, len(new) - 1, len(old), 9), options)


def chat(value, **later):
    """A field has a value at 100. `later` puts tokens elsewhere, as in `at500=RED`."""
    tokens = [*TEXT[:98], FIELD, THE, value, *TEXT[101:1000]]
    for place, token in later.items():
        tokens[int(place[2:])] = token
    return tokens


def repaired(later, **options):
    """The gaps between the first head and the tail."""
    result = plan(chat(RED, **later), chat(GREEN, **later), **options)
    gaps = gaps_within(result.spans, result.start, result.spans[-1].end)
    assert result.mention_tokens == sum(end - start for start, end in gaps)
    return gaps


@pytest.mark.parametrize("token", [RED, GREEN, FIELD])
def test_a_later_mention_of_either_value_or_of_the_field(token):
    assert repaired({"at500": token}) == [(500, 524)]


def test_any_integer_may_be_a_token():
    assert plan(chat(-5, at500=2**31 - 1), chat(2**31 - 1, at500=2**31 - 1)).mention_tokens == 24


def test_neither_common_words_nor_earlier_mentions():
    assert repaired({"at500": THE, "at50": RED}) == []
    old = chat(RED, at300=GREEN, at700=FIELD + 9)
    assert plan(old, [*old[:50], 7, *old[51:700], GREEN, *old[701:]]).mention_tokens == 0


def test_what_recurs_all_through_the_prompt_is_no_mention():
    assert repaired({f"at{place}": FIELD for place in range(200, 900, 50)}) == []


def test_close_mentions_share_a_gap_and_leave_no_stub():
    assert repaired({"at500": RED, "at510": GREEN, "at540": FIELD}) == [(500, 564)]


def test_the_budget_goes_to_the_value_first():
    later = {"at300": FIELD, "at600": GREEN}
    assert repaired(later, mention_tokens=47) == [(600, 624)]
    assert repaired(later, mention_tokens=48) == [(300, 324), (600, 624)]
    assert repaired(later, mention_tokens=0) == repaired(later, max_spans=0) == []


def test_a_head_is_sized_by_its_change_unless_it_is_set():
    def heads(new, **options):
        return repair.head_lengths(match_of(TEXT, new, Settings(**options)), Settings(**options))

    small = [*TEXT[:100], 7, *TEXT[101:]]
    assert (heads(small), heads(small, repair_tokens=48)) == ([26], [48])
    assert heads(TEXT[:100] + TEXT[200:]) == [48]
    assert heads(TEXT[4000:] + TEXT[:4000]) == [48, 48]
    for count, each in ((6, 48), (16, 18), (50, 12)):
        step = len(TEXT) // count
        assert (
            heads([t for n, t in enumerate(TEXT[: step * count]) if n % step >= 50])
            == [each] * count
        )


@pytest.mark.parametrize(
    ("edits", "again", "end", "options", "head", "mentions"),
    [
        ("tool_output", True, 1000, {}, 18, 0),
        ("reasoning tool_output", True, 1000, {}, 18, 0),
        ("tool_output", False, 1000, {}, 48, 24),
        ("tool_output", True, 580, {}, 48, 24),
        ("tool_output old_turns", True, 1000, {}, 48, 24),
        ("tool_output correction", True, 1000, {}, 48, 24),
        ("", True, 1000, {}, 48, 24),
        ("tool_output", True, 1000, {"mention_tokens": 96, "repair_tokens": 48}, 48, 24),
    ],
)
def test_the_repair_is_light_where_used_up_text_goes_from_a_long_chat_again(
    edits, again, end, options, head, mentions
):
    old, options = chat(RED, at500=RED)[:end], Settings(**options)
    new = old[:100] + old[200:]
    match = replace(match_of(old, new, options), edits=tuple(map(Edit, edits.split())))
    match.record.edited = again
    result = make_plan(match, Bounds(len(new), 100, len(new) - 1, len(old), 9), options)
    assert (result.start - 100, result.mention_tokens) == (head, mentions)


def test_clearing_on_each_turn_of_real_sessions_computes_little_but_the_new_text(traces):
    shapes = coding.read_shapes(traces / "session-shapes.jsonl")
    appended, computed, _ = benchmark.measure(shapes, Settings(), words=False)
    assert appended < computed <= 1.07 * appended


@settings(max_examples=200)
@given(st.integers(0, 10**6))
def test_repair_only_takes_from_the_plan_and_within_its_bounds(seed):
    editor = Editor(seed, vocabulary=1500)  # So tokens recur.
    old = editor.text(600)
    new = editor.edit(editor.edit(old, 600), 600)
    budget, most = editor.random.choice([10, 96, 5000]), editor.random.choice([2, 64])
    without, result = (plan(old, new, mention_tokens=n, max_spans=most) for n in (0, budget))
    assert (
        total_length(without.spans) - total_length(result.spans) == result.mention_tokens <= budget
    )
    assert all(any(s.clip(r.target, r.end) == r for s in without.spans) for r in result.spans)
    assert all(span.length >= 16 for span in result.spans)
    assert sum(span.shift != 0 for span in result.spans) <= most
    assert (result.reason, result.exact_len) == (without.reason, result.start)
