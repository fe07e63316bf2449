"""Choose which surviving runs to reuse."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scr.config import MAX_SPANS, Settings
from scr.records import Match
from scr.report import Reason
from scr.spans import Span

# Every move rounds the keys again. By KV dtype: the moves after which a token is recomputed.
MAX_MOVES = {"float32": 10_000, "float16": 128, "bfloat16": 16, "float8_e4m3fn": 2}


@dataclass(frozen=True, slots=True)
class Bounds:
    """What the server's state allows a plan, at the moment of admission."""

    prompt_len: int
    prefix_len: int  # The radix tree serves the prompt up to here.
    limit: int  # Everything from here on must be computed: its logits are wanted.
    tree_len: int  # The record's exact part is still in the tree up to here.
    max_moves: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Spans in target order, or the reason why there are none."""

    spans: tuple[Span, ...] = ()
    reason: Reason | None = None


def shortest_run(settings: Settings) -> int:
    """A surviving run shorter than this cannot give a span."""
    return settings.min_span_tokens + settings.repair_tokens + settings.span_end_tokens


def make_plan(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    record = match.record
    wanted = _candidates(match, bounds, settings, bounds.limit)
    if not wanted:
        if _candidates(match, bounds, settings, bounds.prompt_len - 1):
            return Plan(reason=Reason.UNSUPPORTED_REQUEST)
        return Plan(reason=_why_nothing_survives(match, bounds))

    present = np.ones(len(record.tokens), dtype=np.bool_)
    present[bounds.tree_len : record.base] = False
    present[record.base :] = not record.evicted
    spans = _split(wanted, present, settings)
    if not spans:
        return Plan(reason=Reason.EVICTED)

    moved = _split(
        [span for span in spans if span.shift], record.moves < bounds.max_moves, settings
    )
    unmoved = [span for span in spans if not span.shift]
    if not moved and not unmoved:
        return Plan(reason=Reason.MOVE_LIMIT)

    chosen = _longest(moved, settings.max_spans) + _longest(unmoved, MAX_SPANS)
    if not chosen:
        return Plan(reason=Reason.MAX_SPANS)
    return Plan(tuple(sorted(chosen, key=lambda span: span.target)))


def _candidates(match: Match, bounds: Bounds, settings: Settings, limit: int) -> list[Span]:
    # The common prefix follows no change, so it needs no repair. Its exact part is left to the
    # tree: reusing that as a span would make an exact request private for nothing.
    unchanged = Span(0, 0, match.common).clip(max(bounds.prefix_len, match.record.base), limit)
    end = min(limit, bounds.prompt_len - settings.tail_tokens)
    trimmed = [
        run.clip(
            max(run.target + settings.repair_tokens, bounds.prefix_len),
            min(run.end - settings.span_end_tokens, end),
        )
        for run in match.runs
    ]
    return [span for span in (unchanged, *trimmed) if span.length >= settings.min_span_tokens]


def _why_nothing_survives(match: Match, bounds: Bounds) -> Reason:
    if bounds.prefix_len >= bounds.prompt_len - 1:
        return Reason.PREFIX_COVERS
    if match.runs:
        covered = bounds.prefix_len >= match.runs[-1].end
        return Reason.PREFIX_COVERS if covered else Reason.NO_SURVIVING_SPAN
    if not match.continues:
        return Reason.NO_SURVIVING_SPAN
    return Reason.EVICTED if bounds.tree_len < match.record.base else Reason.PREFIX_COVERS


def _split(spans: list[Span], usable: NDArray[np.bool_], settings: Settings) -> list[Span]:
    """The long enough stretches of `spans` whose sources are `usable`."""
    return [
        part
        for span in spans
        for part in span.where(usable[span.source : span.source_end])
        if part.length >= settings.min_span_tokens
    ]


def _longest(spans: list[Span], count: int) -> list[Span]:
    return sorted(spans, key=lambda span: (-span.length, span.target))[:count]
