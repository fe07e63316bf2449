from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scr.config import Settings
from scr.naming.template import Template
from scr.pages.ledger import NO_PAGES
from scr.planning.plan import Bounds, shortest_run
from scr.planning.planner import make_plan, resume_plan
from scr.planning.select import choose
from scr.records.match import compare
from scr.records.record import Record, Snapshot
from scr.spans import Span, gaps_within, reach, spans_within, total_length, without_position
from scrbench.edits import Editor


def record_of(tokens, base=None, evicted=False, prompt_len=None):
    base = len(tokens) if base is None else base
    pages = NO_PAGES if evicted else np.arange(len(tokens) - base)
    return Record.fresh(np.array(tokens, dtype=np.int64), prompt_len or len(tokens), base, pages)


def plan(record, prompt, prefix_len, tree_len=None, limit=None, **options):
    options = Settings(**options)
    match = compare(record, np.array(prompt, dtype=np.int64), shortest_run(options))
    tree_len = record.base if tree_len is None else tree_len
    limit = len(prompt) - 1 if limit is None else limit
    return make_plan(match, Bounds(len(prompt), prefix_len, limit, tree_len, 3), options)


def token_by_token(match, bounds, options):
    """The planner's rules, applied to each token on its own."""
    record, tags = match.record, {}
    for number, run in enumerate([Span(0, 0, match.common), *match.runs]):
        for target in range(run.target, run.end):
            source = target - run.shift
            if number:
                trimmed = target < run.target + options.repair_tokens
                trimmed |= target >= bounds.prompt_len - options.tail_tokens
                trimmed |= target >= run.end - options.span_end_tokens
            else:
                trimmed = source < record.base
            gone = bounds.tree_len <= source if source < record.base else record.evicted
            worn = run.shift and record.moves[source] >= bounds.max_moves
            worn = worn or (number and record.ages[source] >= options.max_staleness)
            if bounds.prefix_len <= target < bounds.limit and not (trimmed or gone or worn):
                tags[target] = number, run.shift
    spans = []
    for tag, group in groupby(range(bounds.prompt_len), key=tags.get):
        targets = list(group)
        if tag and len(targets) >= options.min_span_tokens:
            spans.append(Span(targets[0] - tag[1], targets[0], len(targets)))
    moved = sorted((span for span in spans if span.shift), key=lambda span: -span.length)
    return tuple(span for span in spans if span not in moved[options.max_spans :])


@settings(max_examples=300)
@given(st.integers(0, 10**6))
def test_equals_the_token_by_token_reference(seed):
    editor = Editor(seed)
    pick = editor.random.randrange
    old = editor.text(400)
    prompt = np.array(editor.edit(editor.edit(old, 400), 400), dtype=np.int64)
    record = record_of(old, base=pick(401), evicted=pick(5) == 0)
    record.moves[pick(400) :][: pick(100)] = pick(2, 5)
    record.ages[pick(400) :][: pick(100)] = pick(2, 5)
    options = Settings(
        max_staleness=3,
        max_spans=pick(5),
        min_span_tokens=pick(2, 30),
        repair_tokens=pick(20),
        mention_tokens=0,
        tail_tokens=pick(1, 40),
        span_end_tokens=pick(10),
    )
    match = compare(record, prompt, shortest_run(options))
    limit = len(prompt) - 1 if pick(4) else pick(len(prompt))
    tree_len = record.base if pick(4) else pick(record.base + 1)
    bounds = Bounds(len(prompt), pick(min(match.common + 50, limit) + 1), limit, tree_len, 3)

    result = make_plan(match, bounds, options)
    assert result.spans == token_by_token(match, bounds, options)
    assert (result.reason is None) == bool(result.spans)


OLD = list(range(1000, 1500))
CUT = OLD[:100] + OLD[200:]


def test_repair_window_and_tail():
    assert plan(record_of(OLD), CUT, 100).spans == (Span(248, 148, 236),)


def test_text_that_stays_in_place_does_not_count_against_k():
    same_length = [*OLD[:100], 7, *OLD[101:]]
    assert plan(record_of(OLD), same_length, 100, max_spans=0).spans == (Span(127, 127, 357),)


def test_an_append_needs_no_repair_or_tail():
    assert plan(record_of(OLD, base=100), [*OLD, 7], 100).spans == (Span(100, 100, 400),)


@pytest.mark.parametrize(
    ("reason", "record", "prompt", "arguments"),
    [
        ("prefix_covers", record_of(OLD), [*OLD, 7, 8], {"prefix_len": 500}),
        ("no_surviving_span", record_of(OLD), list(range(300)), {"prefix_len": 0}),
        ("evicted", record_of(OLD), CUT, {"prefix_len": 100, "tree_len": 150}),
        ("evicted", record_of(OLD, 100, evicted=True), CUT, {"prefix_len": 100}),
        ("max_spans", record_of(OLD), CUT, {"prefix_len": 100, "max_spans": 0}),
        ("unsupported_request", record_of(OLD), CUT, {"prefix_len": 0, "limit": 0}),
    ],
)
def test_reasons(reason, record, prompt, arguments):
    assert plan(record, prompt, **arguments).reason == reason


def test_worn_tokens_are_recomputed():
    record = record_of(OLD)
    record.moves[:] = 3
    assert plan(record, CUT, 100).reason == "move_limit"


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_retracted_request_resumes_from_all_its_approximate_entries_or_none(hybrid):
    record = record_of(OLD[:275], base=128)
    record.exact_len = 190
    record.snapshots.append(Snapshot("prompt", 275, np.arange(1)))
    match = compare(record, np.array(OLD[:276], dtype=np.int64), 64)

    def resume(prefix_len):
        return resume_plan(match, Bounds(276, prefix_len, 275, 128, 3, hybrid), Settings())

    assert resume(0).spans == resume(128).spans == (Span(128, 128, 147),)
    assert resume(190).spans == (Span(190, 190, 85),)
    assert resume(191).reason == "evicted"


def test_a_sample_does_not_splice_another_record():
    match = compare(record_of(OLD), np.array(CUT, dtype=np.int64), 64)
    bounds = Bounds(len(CUT), 100, len(CUT) - 1, len(OLD), 3)
    assert make_plan(match, bounds, Settings()).spans
    assert resume_plan(match, bounds, Settings()).reason == "evicted"


def chosen(records, prompt, prefix_len=0, hybrid=False):
    def bounds(match):
        return Bounds(len(prompt), prefix_len, len(prompt) - 1, match.record.base, 3, hybrid)

    return choose(
        records, np.array(prompt, dtype=np.int64), bounds, Settings(reuse="all"), {}, Template()
    )


def test_the_first_record_wins_a_tie():
    side, first, twin = record_of(OLD[:50]), record_of(OLD), record_of(OLD)
    assert chosen([side, first, twin], CUT).match.record is first


def test_the_source_is_the_record_whose_plan_computes_least():
    """All of the first survives, but in runs that each need a repair window."""
    prompt = list(range(2000))
    chopped = record_of([t for start in range(0, 2000, 80) for t in (2001, *prompt[start:][:80])])
    whole = record_of([2001, *prompt[:1800]])
    assert chosen([chopped, whole], prompt).match.record is whole


def test_on_a_near_tie_an_append_beats_a_move_and_exact_beats_approximate():
    prompt = list(range(1000))
    moved, private = record_of([-1, *prompt[:577]]), record_of(prompt[:540], base=0)
    private.exact_len = 0
    assert chosen([moved, private], prompt).match.record is private
    assert not chosen([private, record_of(prompt[:520])], prompt, 520).plan.spans


def with_states(tokens, **positions):
    record = record_of(tokens, base=0, prompt_len=positions["prompt"])
    record.snapshots += [Snapshot(kind, at, np.arange(1)) for kind, at in positions.items()]
    return record


@pytest.mark.parametrize("dropped", [9, 120, 600])
def test_no_state_is_used_that_has_seen_what_the_prompt_drops_after_its_last_run(dropped):
    document, new = list(range(800)), [-2, *range(800), *range(5000, 5030)]
    old = [-1, *document, *range(2000, 2000 + dropped)]
    assert not chosen([with_states(old, prompt=len(old))], new, hybrid=True).plan.spans
    plan = chosen([with_states(old, checkpoint=700, prompt=len(old))], new, hybrid=True).plan
    assert plan.snapshot.position == plan.spans[-1].source_end == 700


def test_a_dropped_tail_makes_the_prefill_pause_where_the_next_prompt_may_branch():
    old = list(range(1000))
    record = with_states(old, checkpoint=500, prompt=1000)
    record.exact_len = 0
    plan = chosen([record], [*old[:900], *range(2000, 2300)], hybrid=True).plan
    assert plan.stops == (900, 1200 - 100 - 8)


@given(st.lists(st.integers(0, 60), unique=True, max_size=10), st.integers(0, 60), st.data())
def test_spans_and_gaps_tile_a_range(edges, start, data):
    edges = sorted(edges)
    spans = [Span(a + 5, a, b - a) for a, b in zip(edges[::2], edges[1::2], strict=False)]
    reused = {t for span in spans for t in range(span.target, span.end)}
    computed = [t for t in range(start, 61) if t not in reused]
    assert [t for gap in gaps_within(spans, start, 61) for t in range(*gap)] == computed
    assert total_length(spans_within(spans, start, 61)) == 61 - start - len(computed)
    budget = data.draw(st.integers(0, 70))
    assert reach(spans, start, 61, budget) == [*computed, 61][min(budget, len(computed))]
    assert total_length(without_position(spans, start)) == len(reused - {start})
