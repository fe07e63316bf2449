"""Judge a plan by the time that its prefill takes, and not by its tokens.

Time is counted in FLOPs, as whole numbers that depend only on the model and the launch flags. So
all ranks make the same plan.
"""

from collections.abc import Sequence

from scr.flops import FlopModel
from scr.spans import Gap, Span, gaps_within

_CHUNK_TOKENS = 8192  # Of a longer gap, about so many share their pass with a span.
_UNMEASURABLE = 10**10  # FLOPs. One token of a small model takes as many.


def merge_gaps(spans: Sequence[Span], start: int, end: int, model: FlopModel) -> list[Span]:
    """Return `spans` without those that cost more than they save, by keeping two gaps apart.

    The prefill goes from `start` to `end`. The longest span stays.
    """
    kept, longest = [], max(spans, key=lambda span: span.length)
    for span, following in zip(spans, [*(span.target for span in spans[1:]), end], strict=True):
        apart = _gap((start, span.target), model) + _gap((span.end, following), model)
        if span is longest or apart < _gap((start, following), model):
            kept.append(span)
            start = span.end
    return kept


def pays(spans: Sequence[Span], start: int, end: int, model: FlopModel) -> bool:
    """Return whether `[start, end)` is prefilled with the spans as soon as stock would do it."""
    stock = model.per_token * (end - start) + model.per_pair * _pairs(start, end, model)
    if 0 < start < model.expands_from:
        stock += model.absorbed_extra * _pairs(start, min(start + _CHUNK_TOKENS, end), model)
    else:
        stock += model.per_expansion * start
    return sum(_gap(gap, model) for gap in gaps_within(spans, start, end)) < stock + _UNMEASURABLE


def _gap(gap: Gap, model: FlopModel) -> int:
    start, end = gap
    if start == end:
        return 0
    absorbed = _pairs(max(start, end - _CHUNK_TOKENS), end, model) * model.absorbed_extra
    return model.per_token * (end - start) + model.per_pair * _pairs(start, end, model) + absorbed


def _pairs(start: int, end: int, model: FlopModel) -> int:
    """A gap reads its whole prefix, however short it is."""
    return max(end - start, model.least_queries) * (start + end) // 2
