"""Admit a request with its spans.

SGLang charges memory for all positions, spans included, so nothing can fail after admission.
Its budgets of tokens to compute are lent the spans' length for the call, and then corrected.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from scr.choice import Choice
from scr.plan import Plan
from scr.report import Reason
from scr.spans import NOWHERE, reach, spans_within, total_length, without_position
from scr_sglang.forward.gap_view import MAX_EXTRA_GAPS
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.turn import Admitted, Turn, turn_of
from scr_sglang.scheduler.planning import hold, let_go
from scr_sglang.seams import Adder, Req
from scr_sglang.ticket import REPORT_KEY


def add_one_req(original: Callable[..., Any], adder: Adder, req: Req, *args: Any, **kw: Any) -> Any:
    add = partial(original, adder, req, *args, **kw)
    turn, cache = turn_of(req), cache_of(adder)
    if cache.windows is not None and not kw["has_chunked_req"]:
        add = partial(_cut_if_alone, adder, req, add)
    next_batch = type(adder.budget_state()).OTHER
    others = [t.admitted for r in adder.can_run_list if (t := turn_of(r)) and t.admitted]
    if _shuns_gaps(adder, req) and any(each.plan.spans for each in others):
        return next_batch
    if turn is None:
        return add()
    admitted = hold(cache, req, turn, adder.rem_total_tokens)
    # The scheduler tracks one unfinished prefill.
    may_pause = not (kw["has_chunked_req"] or adder.new_chunked_req)
    if admitted and not may_pause:
        admitted.replan(dataclasses.replace(admitted.plan, stops=()))
    if admitted is None or admitted.lease is not None:
        result = None
        if admitted is not None:
            fits = sum(len(each.plan.spans) for each in (*others, admitted)) <= MAX_EXTRA_GAPS
            fits &= not any(pool.overdrawn() for pool in cache.pools)
            fits &= not any(_shuns_gaps(adder, other) for other in adder.can_run_list)
            fits &= may_pause or _ends_in_this_batch(adder, req, admitted)
            if _has_room(adder, req):
                result = _add(adder, req, turn, admitted, add) if fits else next_batch
            if _is_in(adder, req):
                return result
            let_go(cache, req, turn, admitted)
        # The sources of this batch are free again by the next one, so that wait is short.
        if result is next_batch or any(map(cache.entries.pins_sources, others)):
            return next_batch
        plain = Choice(Plan(reason=Reason.ALLOCATION_FAILED), admitted.match if admitted else None)
        admitted = turn.admit(plain, req)
    result = _add(adder, req, turn, admitted, add)
    if not _is_in(adder, req):
        turn.release()
    return result


def add_chunked_req(
    original: Callable[..., Any], adder: Adder, req: Req, *args: Any, **kw: Any
) -> Any:
    add = partial(original, adder, req, *args, **kw)
    turn = turn_of(req)
    if turn is None or (admitted := turn.admitted) is None:
        return add()
    # Out of memory, SGLang still admits a whole chunk, which must then not be a longer one.
    result = _charge_gaps(adder, req, admitted, add, lend=adder.rem_total_tokens > 0)
    if not _is_in(adder, req):
        return result
    _after_chunk(adder, req, turn, admitted)
    return None if admitted.prefilled else req


def _add(adder: Adder, req: Req, turn: Turn, admitted: Admitted, add: Callable[[], Any]) -> Any:
    """Try a request's first chunk. Returns SGLang's verdict on the batch."""
    result = _charge_gaps(adder, req, admitted, add, lend=True)
    if not _is_in(adder, req):
        return result
    if admitted.lease is None:
        admitted.prefix_len = req.prefix_len  # With what SGLang loads from the host.
    _after_chunk(adder, req, turn, admitted)
    if not (admitted.plan.spans or admitted.plan.stops):
        return result
    if not admitted.prefilled:
        adder.new_chunked_req = req
    return adder.budget_state()


def _cut_if_alone(adder: Adder, req: Req, add: Callable[[], Any]) -> Any:
    """Try a shorter chunk if the window pool refuses a request that has no one to wait for.

    SGLang cuts only what exceeds the whole pool, though the request's prefix locks a part of it.
    """
    result, chunk = add(), adder.rem_chunk_tokens
    alone = not (adder.can_run_list or adder.running_batch.reqs)
    if alone and result is type(result).NO_TOKEN and 0 < (room := _room(adder, req)) < (chunk or 0):
        adder.rem_chunk_tokens = room
        result = add()
        if not _is_in(adder, req):
            adder.rem_chunk_tokens = chunk
    return result


def _charge_gaps(
    adder: Adder, req: Req, admitted: Admitted, add: Callable[[], Any], *, lend: bool
) -> Any:
    plan = admitted.plan
    if not (plan.spans or plan.stops):
        return add()
    start, end = req.prefix_len, len(req.full_untruncated_fill_ids)
    chunk, inputs, limit = adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit

    pause = _next_pause(adder, req, admitted)
    # SGLang itself cuts a later chunk to what is free.
    room = max(_room(adder, req), adder.ceil_paged_tokens(admitted.window or 1))
    stop = end if chunk is None else reach(plan.spans, start, end, min(chunk, limit or chunk))
    credit = total_length(spans_within(plan.spans, start, min(stop, pause))) if lend else 0
    credit = adder.ceil_paged_tokens(credit) if stop == end else credit - credit % adder.page_size
    adder.rem_input_tokens += credit
    adder.rem_chunk_tokens = None if chunk is None else min(chunk + credit, room)
    adder.chunked_req_limit = None if limit is None else limit + credit
    result = add()
    adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit = chunk, inputs, limit
    if not _is_in(adder, req):
        return result

    if req.extend_end > pause:
        adder.log_input_tokens -= req.extend_end - pause
        req.extend_end = pause
    reused = total_length(spans_within(plan.spans, start, req.extend_end))
    # A forward pass needs a token from every request. With a window, `shrink` sees to that.
    if reused == req.extend_end - start and not admitted.window:
        last = req.extend_end - 1
        # A snapshot has seen that token already.
        exact_len = min(plan.exact_len, last) if plan.snapshot else plan.exact_len
        spans = tuple(without_position(plan.spans, last))
        admitted.replan(dataclasses.replace(plan, spans=spans, exact_len=exact_len))
        reused -= 1
    charge = adder.ceil_paged_tokens(max(req.extend_end - start - reused, 1))
    adder.rem_input_tokens -= charge
    if chunk is not None:
        # Nothing may be cut after an unfinished prefill.
        adder.rem_chunk_tokens = chunk - charge if req.extend_end == end else 0
    adder.log_input_tokens -= reused
    adder.log_hit_tokens += reused
    if req.retracted_stain:
        adder.reprocessed_log_input_tokens -= reused
        adder.reprocessed_log_hit_tokens += reused
    else:
        adder.log_device_hit_tokens += reused
    return result


def _ends_in_this_batch(adder: Adder, req: Req, admitted: Admitted) -> bool:
    """SGLang relies on a cut request leaving less than a page of budget, which spans stretch."""
    gaps = len(req.full_untruncated_fill_ids) - req.prefix_len
    gaps -= total_length(spans_within(admitted.plan.spans, req.prefix_len, NOWHERE))
    budgets = [
        budget for budget in (adder.rem_chunk_tokens, adder.chunked_req_limit) if budget is not None
    ]
    fits = all(adder.ceil_paged_tokens(gaps) <= budget for budget in budgets)
    return fits and _next_pause(adder, req, admitted) == NOWHERE and _fits_whole(adder, req)


def _shuns_gaps(adder: Adder, req: Req) -> bool:
    """A model may build a mask for its images, as Gemma does, that knows nothing of gaps."""
    return req.multimodal_inputs is not None and not cache_of(adder).reuses_images


def _room(adder: Adder, req: Req) -> int:
    return min(pool.room(adder, req) for pool in cache_of(adder).pools)


def _has_room(adder: Adder, req: Req) -> bool:
    """For a chunk now, and so for each later one once other requests have ended."""
    if _fits_whole(adder, req):
        return True
    pools = cache_of(adder).pools
    return adder.rem_chunk_tokens is not None and all(p.fits_in_chunks(adder, req) for p in pools)


def _fits_whole(adder: Adder, req: Req) -> bool:
    length = len(req.full_untruncated_fill_ids) - req.prefix_len
    return adder.ceil_paged_tokens(length) <= _room(adder, req)


def _next_pause(adder: Adder, req: Req, admitted: Admitted) -> int:
    pauses = (pause for pool in cache_of(adder).pools for pause in pool.pauses(admitted))
    return min((pause for pause in pauses if pause > req.prefix_len), default=NOWHERE)


def _is_in(adder: Adder, req: Req) -> bool:
    return bool(adder.can_run_list) and adder.can_run_list[-1] is req


def _after_chunk(adder: Adder, req: Req, turn: Turn, admitted: Admitted) -> None:
    cache = cache_of(adder)
    for pool in cache.pools:
        pool.chunk_admitted(req, admitted)
    if (report := turn.chunk_admitted(req)) is not None:
        req.customized_info = {**(req.customized_info or {}), REPORT_KEY: [report.to_json()]}
        cache.observer.admitted(turn, report)
