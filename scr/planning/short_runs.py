"""Find the short runs that survive between many changes.

The diff looks for runs that outlast the longest head. But small and many changes get shorter
heads, so a shorter run can give a span too. Those are sought in a second diff, over the text
that the first one left. Short text also recurs by chance, and each run counts as one more change
to repair. So a short run is kept only where old text goes on, and only if it gives a span.
"""

import dataclasses

import numpy as np

from scr.config import MAX_SPANS, Settings
from scr.diff import Indices, find_runs
from scr.planning import repair
from scr.records.match import Match
from scr.spans import Gap, Span, Tokens

_NO_TOKEN = np.iinfo(np.int64).min
_ENOUGH_RUNS = 3 * MAX_SPANS  # No plan has more spans.


def with_short_runs(match: Match, settings: Settings) -> Match:
    """Return `match` with the short runs added."""
    if not settings.sizes_repair or len(match.runs) >= _ENOUGH_RUNS:
        return match
    least = settings.min_span_tokens + settings.span_end_tokens
    short = set(_find(match, least + repair.shortest_head(settings)))
    if not short:
        return match
    runs, end = [], match.common
    for run in sorted([*match.runs, *short], key=lambda run: run.target):
        if run not in short or run.target - end <= run.length:
            runs.append(run)
        end = run.end
    heads = repair.head_lengths(dataclasses.replace(match, runs=runs), settings)
    pairs = zip(runs, heads, strict=True)
    kept = [run for run, head in pairs if run not in short or run.length >= least + head]
    return dataclasses.replace(match, runs=kept)


def _find(match: Match, min_length: int) -> list[Span]:
    removed, added = (
        [(start, end) for start, end in gaps if end - start >= min_length]
        for gaps in (match.removed, match.added)
    )
    if not (removed and added):
        return []
    old, sources = _joined(match.record.tokens, removed, _NO_TOKEN)
    new, targets = _joined(match.prompt, added, _NO_TOKEN + 1)
    return [
        Span(int(sources[run.source]), int(targets[run.target]), run.length)
        for run in find_runs(old, new, min_length)
    ]


def _joined(tokens: Tokens, stretches: list[Gap], separator: int) -> tuple[Tokens, Indices]:
    """Return the stretches with `separator` after each, and where each token stood."""
    places = np.concatenate([np.arange(start, end + 1) for start, end in stretches])
    joined = tokens.take(places, mode="clip")
    joined[np.cumsum([end + 1 - start for start, end in stretches]) - 1] = separator
    return joined, places
