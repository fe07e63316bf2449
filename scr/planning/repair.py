"""Choose the surviving tokens that are computed again after an edit.

Two kinds pay: a run's *head*, its first tokens after a change, and later *mentions* of the change.
A model draws conclusions as it prefills, and keeps them in the entries of the text that asks.
Where used-up text goes turn after turn, a full repair would add a fifth to the new text, so it is
*light*.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr import images
from scr.config import Settings
from scr.records.match import Match
from scr.report import Edit
from scr.spans import Span, Tokens, total_length

_FULL_HEADS = 6  # More changes than this share as many heads' tokens.
_MENTION_TOKENS = 24
_MENTIONS_TRIED = 256
_AROUND = 8  # Tokens on either side of a change, which may name its subject.
_FADING = 0.95  # Their weight, per token of distance.
_SMALL_CHANGE = 16  # Tokens. In a longer change, each says less about it.
_CHANGES_READ = 64  # The smallest.
_READ_TOKENS = 1024  # Of a change.
_COUNTED_TOKENS = 2048  # Recurrence is measured per so many.
_RECURRING = 2.5
_LEAST_SCORE = 5.5
_USED_UP = frozenset({Edit.TOOL_OUTPUT, Edit.REASONING})
_LIGHT_HEAD = 18
_SHORT_TEXT = 384  # Surviving tokens. A full repair reaches much of so short a text.


class _Change(NamedTuple):
    """A change is the text just before a run that no run covers."""

    run: Span
    old: Tokens
    new: Tokens


def head_lengths(match: Match, settings: Settings) -> list[int]:
    """Return, for each run, how many of its first tokens are computed again."""
    full = settings.repair_tokens
    if not settings.sizes_repair:
        return [full] * len(match.runs)
    full = _LIGHT_HEAD if _is_light(match) else full
    # Where nothing was removed or added, text has moved, and all that precedes the run is new.
    sizes = [len(old) + len(new) or full for _, old, new in _changes(match)]
    wanted = [min(full // 2 + size, full) for size in sizes]
    share = min(_FULL_HEADS * full / max(sum(wanted), 1), 1)
    return [max(int(share * tokens), shortest_head(settings)) for tokens in wanted]


def shortest_head(settings: Settings) -> int:
    """Return the fewest tokens that a head gets when it is sized by its change."""
    return settings.repair_tokens // 4


def without_mentions(
    match: Match,
    spans: Sequence[Span],
    splits: int,
    settings: Settings,
    starts: NDArray[np.bool_] | None = None,
) -> list[Span]:
    """Return `spans` with a gap at each of the likeliest mentions that the budget pays for.

    At most `splits` gaps may make two spans of one, and some span always remains. `starts`
    marks the positions at which a gap may start, if not all.
    """
    if settings.sizes_mentions and _is_light(match):
        return list(spans)
    reused = np.zeros(len(match.prompt) + _MENTION_TOKENS, dtype=np.bool_)
    for span in spans:
        reused[span.target : span.end] = True
    budget = min(settings.mention_tokens, total_length(spans) - settings.min_span_tokens)
    text = ~images.mask(match.images, len(reused))
    for place in _mentions(match) if budget > 0 else ():
        start, end = place, place + (_stub(text[place:], _MENTION_TOKENS) or _MENTION_TOKENS)
        if not reused[start:end].any():
            continue
        start -= _stub(reused[:start][::-1], settings.min_span_tokens)
        end += _stub(reused[end:], settings.min_span_tokens)
        cost = int(np.count_nonzero(reused[start:end]))
        split = bool(reused[start - 1] and reused[start : end + 1].all())
        if cost <= budget and split <= splits and (starts is None or starts[start]):
            reused[start:end], budget, splits = False, budget - cost, splits - split
    return [part for span in spans for part in span.where(reused[span.target : span.end])]


def _is_light(match: Match) -> bool:
    used_up = bool(match.edits) and _USED_UP.issuperset(match.edits)
    return used_up and match.record.edited and match.covered - match.common > _SHORT_TEXT


def _stub(reused: NDArray[np.bool_], shortest: int) -> int:
    """Return how many tokens are reused at the start, if they are too few for a span."""
    return 0 if reused[:shortest].all() else int(reused[:shortest].argmin())


def _mentions(match: Match) -> list[int]:
    """Return the positions in the runs that tell of an earlier change, the most telling first."""
    prompt = match.prompt
    ids, weights, since = (np.concatenate(column) for column in zip(*_cues(match), strict=True))
    possible = weights * _by_vocabulary(ids) >= _LEAST_SCORE
    if not possible.any():
        return []
    weights, since = weights[possible], since[possible]
    known, kinds = np.unique(ids[possible], return_inverse=True)  # An id may be any integer.
    places = np.flatnonzero(np.isin(prompt, known))
    found = np.searchsorted(known, prompt[places])
    # A chat template's tokens recur all through a prompt.
    others = (np.bincount(found, minlength=len(known)) - 1) * min(_COUNTED_TOKENS / len(prompt), 1)
    scores = weights * (_by_vocabulary(known) - _RECURRING * np.log(others.clip(min=1)))[kinds]
    telling = scores >= _LEAST_SCORE
    best, first = np.zeros(len(known)), np.full(len(known), len(prompt))
    np.maximum.at(best, kinds[telling], scores[telling])
    np.minimum.at(first, kinds[telling], since[telling])
    surviving = np.zeros(len(prompt), dtype=np.bool_)
    for run in match.runs:
        surviving[run.target : run.end] = True
    surviving &= ~images.mask(match.images, len(prompt))
    later = surviving[places] & (places >= first[found])
    ranked = places[later][np.argsort(-best[found[later]], kind="stable")]
    tried = list(ranked[:_MENTIONS_TRIED].tolist())
    if Edit.OLD_TURNS in match.edits and not match.summaries:
        # Text that only repeats a phrase of the dropped turns has drawn no conclusion from them.
        dropped = max((old for _, old, _ in _changes(match)), key=len)[:_READ_TOKENS].tolist()
        phrases = set(zip(dropped, dropped[1:], dropped[2:], strict=False))
        tried.sort(key=lambda place: tuple(prompt[place - 1 : place + 2].tolist()) in phrases)
    return tried


def _cues(match: Match) -> Iterator[tuple[Tokens, NDArray[np.float64], NDArray[np.int64]]]:
    """Yield, per change, the tokens that tell of it, their weights, and where they first count."""
    prompt, fading = match.prompt, _FADING ** np.arange(_AROUND)
    changes = sorted(_changes(match), key=lambda change: len(change.old) + len(change.new))
    for run, old, new in changes[:_CHANGES_READ]:
        start, end = run.target - len(new), run.target + _AROUND
        before, after = prompt[:start][::-1][:_AROUND], prompt[run.target : end]
        changed = np.union1d(old[:_READ_TOKENS], new[:_READ_TOKENS])
        weight = min((_SMALL_CHANGE / max(len(changed), 1)) ** 0.25, 1)
        weights = np.concatenate(
            [np.ones(len(changed)), fading[: len(before)], fading[: len(after)]]
        )
        tokens = np.concatenate([changed, before, after])
        yield tokens, weight * weights, np.full(len(tokens), end)
    # What a summary keeps of the turns that it replaces is what later text is likeliest to need.
    for start, end in match.summaries:
        kept = np.unique(prompt[start:end][:_READ_TOKENS])
        yield kept, np.ones(len(kept)), np.full(len(kept), end)


def _by_vocabulary(ids: Tokens) -> NDArray[np.float64]:
    """Return how rare the tokens are. By Zipf's law, a vocabulary lists the common ones first."""
    rarity: NDArray[np.float64] = np.log1p(ids.clip(min=0))
    return rarity


def _changes(match: Match) -> Iterator[_Change]:
    old, new = match.record.tokens, match.prompt
    removed = {end: start for start, end in match.removed}
    added = {end: start for start, end in match.added}
    for run in match.runs:
        gone = old[removed.pop(run.source, run.source) : run.source]
        yield _Change(run, gone, new[added.get(run.target, run.target) : run.target])
