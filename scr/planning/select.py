"""Choose the record to reuse: the one whose plan computes least."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scr.config import Settings
from scr.diff import common_prefix
from scr.images import Images
from scr.naming.template import Template
from scr.planning import recurrent
from scr.planning.plan import Bounds, Plan
from scr.planning.planner import make_plan, resume_plan
from scr.planning.policy import Policy
from scr.receipt import Receipt
from scr.records.match import Match
from scr.records.record import Record
from scr.report import Reason
from scr.spans import NOWHERE, Tokens, total_length

_NEAR_TIE = 32  # Tokens that are worth computing to stay exact, and again to move nothing.
_LITTLE_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Choice:
    """A choice is a plan, with the match and the bounds from which it was made."""

    plan: Plan
    match: Match | None = None
    bounds: Bounds | None = None


class _Retry(NamedTuple):
    """A hybrid's retry repeats its first plan, whose pass has fed the last token to the state."""

    first_try: Record
    source: Record
    prefix_len: int


def choose(
    records: Sequence[Record],
    prompt: Tokens,
    bounds_of: Callable[[Match], Bounds],
    settings: Settings,
    known: dict[Record, Match],
    template: Template,
    *,
    inherited: Sequence[Record] = (),
    resuming: bool = False,
    images: Images = (),
    receipt: Receipt | None = None,
) -> Choice:
    """Return the best plan. The first of `records` wins a tie, and `known` caches their diffs.

    The `inherited` records are another session's, and give only the prefix that they share.
    """
    retry = None if resuming else _retry(records, prompt)
    if retry:
        records, inherited = [retry.source], [retry.first_try, *inherited]
    policy = Policy(
        records, prompt, images, settings, known, template, receipt, guarded=not resuming
    )
    best, score, matches = Choice(Plan(reason=Reason.FIRST_TURN)), (-NOWHERE, 0), []
    for record in (*records, *inherited):
        if record.length < score[0] or _good_enough(best, record, prompt):
            continue
        matches.append(match := policy.match(record))
        bounds = bounds_of(match)
        plan = (resume_plan if resuming else make_plan)(match, bounds, settings)
        if retry and record is retry.source and retry.prefix_len < bounds.prefix_len:
            as_before = dataclasses.replace(bounds, prefix_len=retry.prefix_len)
            same = make_plan(match, as_before, settings)
            plan = same if same.spans and bounds.prefix_len <= same.start else plan
        edited = plan.reuses_after_edit(match)
        gain = total_length(plan.spans) - _NEAR_TIE * (edited + (plan.exact_len < NOWHERE))
        # A plan without spans is an alternative only if the prompt continues that record.
        if not plan.spans and (not match.appends or record.exact_len < match.common):
            gain = -2 * _NEAR_TIE
        if (own := (gain, 0 if plan.spans else match.covered)) > score:
            best, score = Choice(plan, match, bounds), own
    if best.match is None or best.bounds is None or resuming:
        return best
    plan = dataclasses.replace(best.plan, edits=best.match.edits)
    if not plan.spans and policy.withholds(best.bounds.prefix_len):
        plan = dataclasses.replace(plan, reason=Reason.CORRECTION)
    if best.bounds.hybrid:
        plan = dataclasses.replace(plan, stops=recurrent.stops(matches, plan, best.bounds))
    return dataclasses.replace(best, plan=plan)


def _retry(records: Sequence[Record], prompt: Tokens) -> _Retry | None:
    for record in records:
        source = record.origin_of(prompt)
        if record.origin and source is not None and source in records:
            return _Retry(record, source, record.origin.prefix_len)
    return None


def _good_enough(best: Choice, other: Record, prompt: Tokens) -> bool:
    """Return whether so little is left to compute that only a longer prefix is worth a diff."""
    if best.match is None or best.bounds is None or not best.plan.spans:
        return False
    left = len(prompt) - best.bounds.prefix_len - total_length(best.plan.spans)
    return left <= _LITTLE_TOKENS and common_prefix(other.tokens, prompt) <= best.match.common
