"""Choose the record to reuse: the one whose plan computes least."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scr.config import Settings
from scr.diff import common_prefix
from scr.edits.policy import Sources
from scr.edits.template import Template
from scr.images import Images
from scr.lookup import Records
from scr.plan import Bounds, Plan, make_plan, resume_plan
from scr.records import TAKEN_BACK_TOKENS, Match, Record
from scr.report import Reason
from scr.spans import NOWHERE, Tokens, total_length

_NEAR_TIE = 32  # Tokens that are worth computing to stay exact, and again to move nothing.
_LITTLE_TOKENS = 256
_MAX_TRAILER_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Choice:
    plan: Plan
    match: Match | None = None
    bounds: Bounds | None = None


class _Retry(NamedTuple):
    """A hybrid's first try has fed the last token to its state. So only the plan that it followed
    gives the same answer again."""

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
) -> Choice:
    """Of `records`, the first wins a tie. `known` caches this prompt's diffs.

    The `inherited` records are another session's, and give only the prefix that they share.
    """
    retry = None if resuming else _retry(records, prompt)
    if retry:
        records, inherited = [retry.source], [retry.first_try, *inherited]
    sources = Sources(records, prompt, images, settings, known, template, guarded=not resuming)
    best, score, matches = Choice(Plan(reason=Reason.FIRST_TURN)), (-NOWHERE, 0), []
    for record in (*records, *inherited):
        if record.length < score[0] or _good_enough(best, record, prompt):
            continue
        matches.append(match := sources.match(record))
        bounds = bounds_of(match)
        plan = (resume_plan if resuming else make_plan)(match, bounds, settings)
        if retry and record is retry.source and retry.prefix_len < bounds.prefix_len:
            as_before = dataclasses.replace(bounds, prefix_len=retry.prefix_len)
            same = make_plan(match, as_before, settings)
            plan = same if same.spans and bounds.prefix_len <= same.start else plan
        edited = bool(plan.spans) and plan.spans[-1].end > match.common
        gain = total_length(plan.spans) - _NEAR_TIE * (edited + (plan.exact_len < NOWHERE))
        # A plan without spans is an alternative only if the prompt continues that record.
        if not plan.spans and (not match.appends or record.exact_len < match.common):
            gain = -2 * _NEAR_TIE
        if (own := (gain, 0 if plan.spans else match.covered)) > score:
            best, score = Choice(plan, match, bounds), own
    if best.match is None or best.bounds is None or resuming:
        return best
    plan = dataclasses.replace(best.plan, edits=best.match.edits)
    if not plan.spans and sources.withholds(best.bounds.prefix_len):
        plan = dataclasses.replace(plan, reason=Reason.CORRECTION)
    if best.bounds.hybrid:
        plan = dataclasses.replace(plan, stops=_stops(matches, plan, best.bounds))
    return dataclasses.replace(best, plan=plan)


def with_cause(choice: Choice, records: Records, prompt: Tokens) -> Choice:
    """Give the reason `evicted` to a prompt that found nothing because its record was dropped."""
    found_nothing = choice.plan.reason in (Reason.FIRST_TURN, Reason.NO_SURVIVING_SPAN)
    if not (found_nothing and records.lost_the_source_of(prompt)):
        return choice
    return dataclasses.replace(choice, plan=dataclasses.replace(choice.plan, reason=Reason.EVICTED))


def _retry(records: Sequence[Record], prompt: Tokens) -> _Retry | None:
    for record in records:
        source = record.origin_of(prompt)
        if record.origin and source is not None and source in records:
            return _Retry(record, source, record.origin.prefix_len)
    return None


def _good_enough(best: Choice, other: Record, prompt: Tokens) -> bool:
    """Whether so little is left to compute that only a longer prefix is worth another diff."""
    if best.match is None or best.bounds is None or not best.plan.spans:
        return False
    left = len(prompt) - best.bounds.prefix_len - total_length(best.plan.spans)
    return left <= _LITTLE_TOKENS and common_prefix(other.tokens, prompt) <= best.match.common


def _stops(matches: Sequence[Match], plan: Plan, bounds: Bounds) -> tuple[int, ...]:
    """Where to take a hybrid's state, if this prompt has dropped the end of an earlier one.

    The next may branch at the same place, or drop as much of this one. Where the text is exact
    and unmoved, the tree's own checkpoints serve.
    """
    match = max(matches, key=lambda match: match.covered)
    dropped = match.record.prompt_len - match.reach.source_end
    if dropped <= TAKEN_BACK_TOKENS or not (plan.spans or match.runs):
        return ()
    wanted = [match.reach.end] if plan.spans else []
    if dropped <= _MAX_TRAILER_TOKENS:
        wanted.append(bounds.prompt_len - dropped - TAKEN_BACK_TOKENS)
    grid = 1 if plan.spans else bounds.checkpoint_grid
    stops = [plan.spans[-1].end if plan.spans else bounds.prefix_len]
    for stop in sorted(position // grid * grid for position in wanted):
        if stops[-1] + _NEAR_TIE <= stop < min(bounds.limit, bounds.prompt_len - TAKEN_BACK_TOKENS):
            stops.append(stop)
    return tuple(stops[1:])
