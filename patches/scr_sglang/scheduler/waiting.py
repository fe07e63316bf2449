"""Rank a waiting request by all that it will reuse, and keep that from ageing."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from scr.spans import total_length
from scr_sglang.memory.cache import cache_of
from scr_sglang.request.state import state_of
from scr_sglang.scheduler.planning import choice_for
from scr_sglang.sglang_types import Req

_KEPT_YOUNG = 128  # SGLang does the same for the tree prefixes of as many requests.


def count_spans(deferred: set[str], policy: object, queue: Iterable[Req], *_: Any) -> None:
    """Count spans as cached, or a policy such as `lpm` would see only the tree's short prefix.

    Each request that a session finishes outdates the plans of those that wait. So a request is
    ranked by the first plan that it gets from a record, and planned again only at admission.
    """
    for req in queue:
        if (state := state_of(req)) is None or (request := state.request) is None:
            continue
        if state.expected_hit is None:
            choice = choice_for(cache_of(policy), req, state)
            if choice.match is not None:
                reused = total_length(choice.plan.spans)
                state.expected_hit = reused and req.num_matched_prefix_tokens + reused
        if state.expected_hit and not request.session.closed:
            req.num_matched_prefix_tokens = max(req.num_matched_prefix_tokens, state.expected_hit)
            deferred.discard(req.rid)  # It does not wait for another request's prefix.


def keep_young(policy: object, queue: Iterable[Req], *_: Any, **__: Any) -> None:
    for req in reversed(list(islice(queue, _KEPT_YOUNG))):
        if (state := state_of(req)) is None:
            continue
        if state.has_waited and state.request and state.appends_to:
            state.request.wait_for(state.appends_to)
        state.has_waited = True
