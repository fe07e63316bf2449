"""Choose which surviving runs to reuse."""

import dataclasses
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from scr import images, repair, sliding
from scr.config import MAX_SPANS, Settings
from scr.profile import CHECKPOINT_GRID
from scr.records import Match, Snapshot
from scr.report import Edit, Reason, Report
from scr.slots import NO_PAGES
from scr.spans import NOWHERE, Gap, Span, total_length

# Every move rounds the keys again. By KV dtype: the moves after which a token is recomputed.
MAX_MOVES = {"float32": 10_000, "float16": 128, "bfloat16": 16, "float8_e4m3fn": 2}
_STATES_TRIED = 4
# Spans that stay in place. With those that move or split, a request's gaps still fit in one batch.
_MAX_UNMOVED = 2 * MAX_SPANS


@dataclass(frozen=True, slots=True)
class Bounds:
    """What the server's state allows a plan, at the moment of admission."""

    prompt_len: int
    prefix_len: int  # The radix tree serves the prompt up to here.
    limit: int  # Everything from here on must be computed: its logits are wanted.
    tree_len: int  # The record's exact part is still in the tree up to here.
    max_moves: int
    hybrid: bool = False
    checkpoints: tuple[int, ...] = ()  # Where the tree has a state of the record's exact part.
    window: int = 0  # Of sliding-window layers that have their own pool.
    windows: tuple[Gap, ...] = ()  # The stretches of the record that this pool has.
    checkpoint_grid: int = CHECKPOINT_GRID  # The tree takes a state only at a multiple of this.


@dataclass(frozen=True, slots=True)
class Plan:
    """Spans in target order, or the reason why there are none."""

    spans: tuple[Span, ...] = ()
    reason: Reason | None = None
    exact_len: int = NOWHERE  # The request's entries from here on will be approximate.
    snapshot: Snapshot | None = None  # The state that a hybrid continues from, at `start`.
    stops: tuple[int, ...] = ()  # Where a hybrid's prefill pauses for a snapshot.
    mention_tokens: int = 0
    edits: tuple[Edit, ...] = ()

    @property
    def start(self) -> int:
        return self.spans[0].target if self.spans else NOWHERE

    def state_age(self, match: Match | None) -> int:
        """How many edits the request's state will have outlived."""
        if self.snapshot is None or match is None:
            return 0
        return self.snapshot.age + (self.spans[-1].end > match.common)

    def report(self, prompt_len: int, prefix_len: int) -> Report:
        approximate = max(prompt_len - self.exact_len, 0)
        report = Report(prompt_len, prefix_len, self.spans, self.reason, approximate)
        report = dataclasses.replace(report, mention_tokens=self.mention_tokens, edits=self.edits)
        if (state := self.snapshot) is None:
            return report
        seen = state.position if state.kind == "checkpoint" else None
        return dataclasses.replace(report, state=state.kind, state_tokens=seen)


def shortest_run(settings: Settings) -> int:
    """A surviving run of this many tokens gives a span even after a full repair window."""
    return settings.min_span_tokens + settings.repair_tokens + settings.span_end_tokens


def make_plan(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    plan = _plan_spans(match, bounds, settings)
    edited = [span for span in plan.spans if span.end > match.common]
    if not edited:
        return plan
    unchanged = plan.spans[: -len(edited)]
    splits = settings.max_spans - sum(map(match.moves, edited))
    starts = None
    if bounds.window:
        starts = sliding.gap_starts(edited, bounds.windows, bounds.window, len(match.prompt))
    kept = repair.without_mentions(match, edited, splits, settings, starts)
    exact_len = plan.exact_len
    if exact_len == edited[0].target and not (plan.snapshot and unchanged):
        exact_len = kept[0].target
    repaired = total_length(edited) - total_length(kept)
    spans = (*unchanged, *kept)
    return dataclasses.replace(plan, spans=spans, exact_len=exact_len, mention_tokens=repaired)


def _plan_spans(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    plan = _choose(match, bounds, settings, len(match.record.tokens))
    if not bounds.hybrid or not plan.spans:
        return plan
    in_tree = [Snapshot("checkpoint", position, NO_PAGES) for position in bounds.checkpoints]
    states = sorted((*match.record.snapshots, *in_tree), key=lambda state: -state.position)
    # Without a state that has seen all of its prompt, the record has lost one.
    complete = states and states[0].position >= match.record.prompt_len
    reason = Reason.NO_SURVIVING_SPAN if complete else Reason.EVICTED
    suitable = (state for state in states if _survives(state, match, match.reach.source_end))
    for state in islice(suitable, _STATES_TRIED):
        continued = _continue_from(state, match, bounds, settings)
        if continued is None:
            continue
        if state.age < settings.max_staleness or continued.spans[-1].end <= match.common:
            return continued
        return Plan(reason=Reason.MAX_STALENESS)
    return Plan(reason=reason)


def resume_plan(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    """The plan of a request whose report describes an earlier prefill of the same prompt.

    That is a retracted request, or one of several samples. It goes on from all of that prefill's
    approximate entries or from none. A mixture with exact ones, which the tree may have gained
    meanwhile, would not be what the report says.
    """
    plan, record = make_plan(match, bounds, settings), match.record
    if not plan.spans:
        return plan
    whole = len(plan.spans) == 1 and not match.runs and plan.start <= record.exact_len
    whole &= not record.ages[plan.spans[0].end :].any()  # Or it would compute what it had reused.
    if plan.snapshot:
        whole &= plan.spans[0].end == plan.snapshot.position
    return plan if whole else Plan(reason=Reason.EVICTED)


def _survives(state: Snapshot, match: Match, source_end: int) -> bool:
    """Whether the state has seen nothing after `source_end`, but for a chat template's tail."""
    return state.position - source_end <= (match.taken_back if state.kind == "prompt" else 0)


def _continue_from(
    state: Snapshot, match: Match, bounds: Bounds, settings: Settings
) -> Plan | None:
    """The plan that reuses only text that the state has seen, if the state suits.

    On a dense model, text after the last run that is reused cannot reach the answer. So the
    state must not know such text either, be it a discarded reply or a chat that was dropped.
    """
    seen = state.position
    plan = _choose(match, bounds, settings, seen)
    if not plan.spans:
        return None
    surplus = seen - plan.spans[-1].source_end
    if plan.spans[-1].end <= match.common:
        # No edit, so an exact conversation stays exact, and a retry feeds no token twice.
        lenient = max(match.record.exact_len, match.common) < seen <= bounds.prompt_len
        if surplus and not (lenient and _survives(state, match, plan.spans[-1].source_end)):
            return None
    else:
        last = max(plan.spans, key=lambda span: span.source_end)
        runs = (run.source_end for run in match.runs if run.target <= last.target < run.end)
        if not _survives(state, match, next(runs, match.common)):
            return None
    exact_len = plan.exact_len
    if surplus or len(plan.spans) > 1:
        exact_len = min(exact_len, plan.spans[0].end)
    return dataclasses.replace(plan, exact_len=exact_len, snapshot=state)


def _choose(match: Match, bounds: Bounds, settings: Settings, source_limit: int) -> Plan:
    record = match.record
    wanted = _candidates(match, bounds, settings, bounds.limit)
    if not wanted:
        if _candidates(match, bounds, settings, bounds.prompt_len - 1):
            return Plan(reason=Reason.UNSUPPORTED_REQUEST)
        return Plan(reason=_why_nothing_survives(match, bounds))

    present = np.ones(len(record.tokens), dtype=np.bool_)
    present[bounds.tree_len : record.base] = False
    present[record.held :] = False
    present[source_limit:] = False
    shortest = settings.min_span_tokens
    unchanged = [span for span in wanted if span.end <= match.common]
    unchanged = _split(unchanged, present, _shortest_unchanged(bounds, settings))
    changed = _split([span for span in wanted if span.end > match.common], present, shortest)
    if not unchanged and not changed:
        return Plan(reason=Reason.EVICTED)

    changed = _split(changed, record.ages < settings.max_staleness, shortest)
    if not unchanged and not changed:
        return Plan(reason=Reason.MAX_STALENESS)

    moved = _split(list(filter(match.moves, changed)), record.moves < bounds.max_moves, shortest)
    unmoved = [span for span in changed if not match.moves(span)]
    if match.images:
        moved, unmoved = (
            [span for span in images.whole(spans, match.images) if span.length >= shortest]
            for spans in (moved, unmoved)
        )
    unmoved = unchanged + unmoved
    if not moved and not unmoved:
        worn = (record.moves >= bounds.max_moves).any()
        return Plan(reason=Reason.MOVE_LIMIT if worn else Reason.NO_SURVIVING_SPAN)

    if bounds.window:
        moved, unmoved = (
            sliding.cut_back(spans, bounds.windows, bounds.window, shortest)
            for spans in (moved, unmoved)
        )
        if not moved and not unmoved:
            return Plan(reason=Reason.EVICTED)

    chosen = _longest(moved, settings.max_spans) + _longest(unmoved, _MAX_UNMOVED)
    if not chosen:
        return Plan(reason=Reason.MAX_SPANS)
    chosen.sort(key=lambda span: span.target)
    exact = min(match.common, record.exact_len)
    approximate = (max(span.target, exact) for span in chosen if span.end > exact)
    return Plan(tuple(chosen), exact_len=next(approximate, NOWHERE))


def _reuses_prefix(bounds: Bounds, settings: Settings) -> bool:
    return bounds.hybrid and settings.hybrid_prefix == "reuse"


def _shortest_unchanged(bounds: Bounds, settings: Settings) -> int:
    return 1 if _reuses_prefix(bounds, settings) else settings.min_span_tokens


def _candidates(match: Match, bounds: Bounds, settings: Settings, limit: int) -> list[Span]:
    # The common prefix follows no change, so it needs no repair. Its exact part is left to the
    # tree: reusing that as a span would make an exact request private for nothing.
    start = max(bounds.prefix_len, match.record.base)
    if _reuses_prefix(bounds, settings) or bounds.window:
        start = bounds.prefix_len
    elif bounds.hybrid and match.common <= match.record.exact_len:
        start = match.common
    unchanged = Span(0, 0, match.common).clip(start, limit)
    end = min(limit, bounds.prompt_len - settings.tail_tokens)
    trimmed = [
        run.clip(
            max(images.nearer_edge(match.images, run.target + window), bounds.prefix_len),
            min(run.end - settings.span_end_tokens, end),
        )
        for run, window in zip(match.runs, repair.windows(match, settings), strict=True)
    ]
    spans = [unchanged] if unchanged.length >= _shortest_unchanged(bounds, settings) else []
    return spans + [span for span in trimmed if span.length >= settings.min_span_tokens]


def _why_nothing_survives(match: Match, bounds: Bounds) -> Reason:
    if bounds.prefix_len >= bounds.prompt_len - 1:
        return Reason.PREFIX_COVERS
    if match.runs:
        covered = bounds.prefix_len >= match.runs[-1].end
        return Reason.PREFIX_COVERS if covered else Reason.NO_SURVIVING_SPAN
    if not match.continues:
        return Reason.NO_SURVIVING_SPAN
    return Reason.EVICTED if bounds.tree_len < match.record.base else Reason.PREFIX_COVERS


def _split(spans: list[Span], usable: NDArray[np.bool_], shortest: int) -> list[Span]:
    """The long enough stretches of `spans` whose sources are `usable`."""
    return [
        part
        for span in spans
        for part in span.where(usable[span.source : span.source_end])
        if part.length >= shortest
    ]


def _longest(spans: list[Span], count: int) -> list[Span]:
    return sorted(spans, key=lambda span: (-span.length, span.target))[:count]
