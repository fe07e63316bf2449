"""Plan for a hybrid model, whose linear layers must continue from a stored state."""

import dataclasses
from collections.abc import Sequence
from itertools import islice

from scr.config import Settings
from scr.pages.ledger import NO_PAGES
from scr.planning.plan import Bounds, Plan
from scr.planning.trimming import trim
from scr.records.match import TAKEN_BACK_TOKENS, Match
from scr.records.record import Snapshot
from scr.report import Reason

_STATES_TRIED = 4
_LEAST_STRIDE = 32  # Tokens from the last span or stop that make another stop worth a pass.
_MAX_TRAILER_TOKENS = 2048


def with_state(match: Match, bounds: Bounds, settings: Settings) -> Plan:
    """Return the plan that continues from the latest suitable state, or the reason for none."""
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
        if state.age < settings.max_staleness or not continued.reuses_after_edit(match):
            return continued
        return Plan(reason=Reason.MAX_STALENESS)
    return Plan(reason=reason)


def _survives(state: Snapshot, match: Match, source_end: int) -> bool:
    """Return whether the state has seen at most a chat template's tail after `source_end`."""
    return state.position - source_end <= (match.taken_back if state.kind == "prompt" else 0)


def _continue_from(
    state: Snapshot, match: Match, bounds: Bounds, settings: Settings
) -> Plan | None:
    """Return the plan that reuses only text that the state has seen, if the state suits.

    On a dense model, text after the last run that is reused cannot reach the answer. So the
    state must not know such text either, be it a discarded reply or a chat that was dropped.
    """
    seen = state.position
    plan = trim(match, bounds, settings, seen)
    if not plan.spans:
        return None
    surplus = seen - plan.spans[-1].source_end
    if not plan.reuses_after_edit(match):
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


def stops(matches: Sequence[Match], plan: Plan, bounds: Bounds) -> tuple[int, ...]:
    """Return where to take a hybrid's state, if this prompt has dropped the end of an earlier one.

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
    found = [plan.spans[-1].end if plan.spans else bounds.prefix_len]
    for stop in sorted(position // grid * grid for position in wanted):
        if (
            found[-1] + _LEAST_STRIDE
            <= stop
            < min(bounds.limit, bounds.prompt_len - TAKEN_BACK_TOKENS)
        ):
            found.append(stop)
    return tuple(found[1:])
