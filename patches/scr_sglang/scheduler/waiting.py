"""Rank a waiting request by all that it will reuse, and keep that from ageing."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

from scr.sessions.ranking import estimate_hits
from scr_sglang.memory.cache import cache_of
from scr_sglang.request.state import state_of
from scr_sglang.scheduler.planning import choice_for
from scr_sglang.sglang_types import Req

_KEPT_YOUNG = 128  # SGLang does the same for the tree prefixes of as many requests.


def count_spans(deferred: set[str], policy: object, queue: Iterable[Req], *_: Any) -> None:
    """Count spans as cached, or a policy such as `lpm` would see only the tree's short prefix."""
    waiting = [
        (req, state.request, partial(choice_for, cache_of(policy), req, state))
        for req in queue
        if (state := state_of(req)) and state.request
    ]
    estimate_hits((request, plan) for _, request, plan in waiting)
    for req, request, _plan in waiting:
        if request.expected_hit and not request.session.closed:
            req.num_matched_prefix_tokens = max(req.num_matched_prefix_tokens, request.expected_hit)
            deferred.discard(req.rid)  # It does not wait for another request's prefix.


def keep_young(policy: object, queue: Iterable[Req], *_: Any, **__: Any) -> None:
    for req in reversed(list(islice(queue, _KEPT_YOUNG))):
        if (state := state_of(req)) is None:
            continue
        if state.has_waited and state.request and state.appends_to:
            state.request.wait_for(state.appends_to)
        state.has_waited = True
