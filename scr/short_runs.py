"""Find the short runs that survive between many changes.

The diff looks for runs that outlast a full repair window. But small and many changes get shorter
windows, so a shorter run can give a span too. Those are sought in a second diff, over the text
that the first one left. Short text also recurs by chance, and each run counts as one more change
to repair. So a short run is kept only where old text goes on, and only if it gives a span.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from scr import repair
from scr.config import Settings
from scr.diff import Indices, find_runs
from scr.records import Match
from scr.spans import Gap, Span, Tokens

_NO_TOKEN = np.iinfo(np.int64).min


def with_short_runs(match: Match, settings: Settings) -> Match:
    """Return `match` with the short runs added."""
    if not settings.sizes_repair:
        return match
    least = settings.min_span_tokens + settings.span_end_tokens
    short = set(_find(match, least + repair.shortest_window(settings)))
    if not short:
        return match
    runs, end = [], match.common
    for run in sorted([*match.runs, *short], key=lambda run: run.target):
        if run not in short or run.target - end <= run.length:
            runs.append(run)
        end = run.end
    windows = repair.windows(dataclasses.replace(match, runs=runs), settings)
    pairs = zip(runs, windows, strict=True)
    kept = [run for run, window in pairs if run not in short or run.length >= least + window]
    return dataclasses.replace(match, runs=kept)


def _find(match: Match, min_length: int) -> list[Span]:
    prefix = (0, match.common)
    sources = [prefix, *((run.source, run.source_end) for run in match.runs)]
    targets = [prefix, *((run.target, run.end) for run in match.runs)]
    old, old_places = _without(match.record.tokens, sources, _NO_TOKEN)
    new, new_places = _without(match.prompt, targets, _NO_TOKEN + 1)
    return [
        Span(int(old_places[run.source]), int(new_places[run.target]), run.length)
        for run in find_runs(old, new, min_length)
    ]


def _without(tokens: Tokens, stretches: Iterable[Gap], separator: int) -> tuple[Tokens, Indices]:
    """Return the tokens with a `separator` in place of each stretch, and where each one stood."""
    free = np.ones(len(tokens), dtype=np.bool_)
    for start, end in stretches:
        free[start:end] = False
    places = np.flatnonzero(free | np.roll(free, 1))
    return np.where(free[places], tokens[places], separator), places
