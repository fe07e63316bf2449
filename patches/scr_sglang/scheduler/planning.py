"""Plan a waiting request within what the pools have at this moment."""

from functools import partial

from scr.planning.plan import Bounds, Plan
from scr.planning.select import Choice
from scr.records.match import Match
from scr.report import Reason
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr_sglang.media import images_of
from scr_sglang.memory.cache import ScrCache
from scr_sglang.request.state import RequestState, tokens_of
from scr_sglang.sglang_types import Req
from scr_sglang.support import can_reuse


def choice_for(cache: ScrCache, req: Req, state: RequestState) -> Choice:
    """Return the plan for the prefix that SGLang has matched. It may be from an earlier round."""
    if state.request and not may_reuse(cache, req, state.request):
        state.request, state.refusal = None, Reason.UNSUPPORTED_REQUEST
    if (request := state.request) and not request.images:
        request.images = images_of(req)  # SGLang may drop the request's own before its row.
    if request is None:
        return Choice(Plan(reason=state.refusal))
    if state.prompt is None:
        state.prompt = tokens_of(req)
    if state.refusal is not None:
        return Choice(Plan(reason=state.refusal))
    bounds = partial(bounds_of, cache, req, request.session.key, len(state.prompt))
    return request.plan(state.prompt, _prefix_len(req), bounds)


def bounds_of(cache: ScrCache, req: Req, owner: SessionKey, length: int, match: Match) -> Bounds:
    limit, max_moves = req._compute_max_prefix_len(length), cache.capabilities.max_moves
    if req.return_routed_experts and cache.entries.host:  # Entries return from there without them.
        limit = min(limit, req.routed_experts_start_len)
    bounds = Bounds(length, _prefix_len(req), limit, 0, max_moves, flops=cache.flops)
    for pool in cache.pools:
        bounds = pool.supply(bounds, match, owner)
    return bounds


def may_reuse(cache: ScrCache, req: Req, request: SessionRequest) -> bool:
    """Return whether the request can have spans, among its images too.

    Samples share a state by a token that `arrival` withholds, which it does for text alone. And
    where SGLang does not trust an image's tokens to identify it, it changes the salt.
    """
    alone, trusted = req.sampling_params.n == 1, req.cache_salt == request.session.key.cache_salt
    if cache.shared_later:
        return False
    return can_reuse(req, images=cache.capabilities.reuses_images and alone and trusted)


def _prefix_len(req: Req) -> int:
    return req.prefix_len + req.host_hit_length
