"""Trim the runs that survive an edit to the spans that can and should be reused."""

import numpy as np
from numpy.typing import NDArray

from scr import images
from scr.config import MAX_SPANS, Settings
from scr.planning import repair, sliding_window
from scr.planning.plan import Bounds, Plan
from scr.records.match import Match
from scr.report import Reason
from scr.spans import NOWHERE, Span

# Spans that stay in place. With those that move or split, a request's gaps still fit in one batch.
_MAX_UNMOVED = 2 * MAX_SPANS


def trim(match: Match, bounds: Bounds, settings: Settings, source_limit: int) -> Plan:
    """Return the plan that reuses only the record's tokens before `source_limit`."""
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
    unchanged = [span for span in wanted if not match.follows_edit(span)]
    unchanged = _split(unchanged, present, _shortest_unchanged(bounds, settings))
    changed = _split(list(filter(match.follows_edit, wanted)), present, shortest)
    if not unchanged and not changed:
        return Plan(reason=Reason.EVICTED)

    changed = _split(changed, record.ages < settings.max_staleness, shortest)
    if not unchanged and not changed:
        return Plan(reason=Reason.MAX_STALENESS)

    movable = record.moves < bounds.max_moves
    for serials, _ in record.live_anchors(bounds.oldest_anchor):
        movable[serials.target : serials.end] = True
    moved = _split(list(filter(match.moves, changed)), movable, shortest)
    unmoved = [span for span in changed if not match.moves(span)]
    if match.images:
        moved, unmoved = (
            [span for span in images.whole(spans, match.images) if span.length >= shortest]
            for spans in (moved, unmoved)
        )
    unmoved = unchanged + unmoved
    if not moved and not unmoved:
        return Plan(reason=Reason.NO_SURVIVING_SPAN if movable.all() else Reason.MOVE_LIMIT)

    if bounds.window:
        moved, unmoved = (
            sliding_window.cut_back(spans, bounds.windows, bounds.window, shortest)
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
            max(images.nearer_edge(match.images, run.target + head), bounds.prefix_len),
            min(run.end - settings.span_end_tokens, end),
        )
        for run, head in zip(match.runs, repair.head_lengths(match, settings), strict=True)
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
    """Return the long enough stretches of `spans` whose sources are `usable`."""
    return [
        part
        for span in spans
        for part in span.where(usable[span.source : span.source_end])
        if part.length >= shortest
    ]


def _longest(spans: list[Span], count: int) -> list[Span]:
    return sorted(spans, key=lambda span: (-span.length, span.target))[:count]
