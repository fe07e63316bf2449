"""Make the plan for a prompt against one record."""

import dataclasses

from scr.config import Settings
from scr.planning import cost, recurrent, repair, sliding_window
from scr.planning.plan import Bounds, Plan
from scr.planning.trimming import trim
from scr.records.match import Match
from scr.report import Reason
from scr.spans import total_length


def make_plan(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    """Return the spans to reuse after trimming and repair, or the reason why there are none."""
    plan = trim(match, bounds, settings, match.record.length)
    if bounds.hybrid and plan.spans:
        plan = recurrent.with_state(match, bounds, settings)
    edited = list(filter(match.follows_edit, plan.spans))
    if not edited:
        return plan
    unchanged = plan.spans[: -len(edited)]
    splits = settings.max_spans - sum(map(match.moves, edited))
    starts = None
    if bounds.window:
        starts = sliding_window.gap_starts(edited, bounds.windows, bounds.window, len(match.prompt))
    kept = repair.without_mentions(match, edited, splits, settings, starts)
    repaired = total_length(edited) - total_length(kept)
    if bounds.flops:
        extent = unchanged[-1].end if unchanged else bounds.prefix_len, bounds.prompt_len
        kept = cost.merge_gaps(kept, *extent, bounds.flops)
        if not cost.pays(kept, *extent, bounds.flops):
            plan = make_plan(dataclasses.replace(match, runs=()), bounds, settings)
            return plan if plan.spans else Plan(reason=Reason.NO_GAIN)
    exact_len = plan.exact_len
    if exact_len == edited[0].target and not (plan.snapshot and unchanged):
        exact_len = kept[0].target
    spans = (*unchanged, *kept)
    return dataclasses.replace(plan, spans=spans, exact_len=exact_len, mention_tokens=repaired)


def resume_plan(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    """Return the plan of a request whose report describes an earlier prefill of the same prompt.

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
