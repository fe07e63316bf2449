"""Estimate what waiting requests will reuse, so that a policy such as `lpm` can rank them.

Each request that a session finishes outdates the plans of those that wait. So a request is ranked
by the first plan that it gets from a record, and is planned again only when it is admitted.
"""

from collections.abc import Callable, Iterable

from scr.planning.select import Choice
from scr.sessions.request import SessionRequest
from scr.spans import total_length

_TOKENS_AT_ONCE = 1 << 18  # Of the prompts that are diffed in one of the scheduler's rounds,
_DIFF_TOKENS = 1 << 15  # where each diff counts as so many more.


def estimate_hits(waiting: Iterable[tuple[SessionRequest, Callable[[], Choice]]]) -> None:
    """Set `expected_hit` of the first few requests that lack it. Each comes with its planner."""
    budget = _TOKENS_AT_ONCE
    for request, plan in waiting:
        if budget <= 0:
            return
        if request.expected_hit is None and (choice := plan()).bounds:
            reused = total_length(choice.plan.spans)
            request.expected_hit = reused and choice.bounds.prefix_len + reused
            budget -= request.diffs * (_DIFF_TOKENS + choice.bounds.prompt_len)
