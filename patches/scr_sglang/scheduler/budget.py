"""Charge a batch's budgets for a request with spans.

SGLang charges memory for all positions, spans included, so nothing can fail after admission.
Its budgets of tokens to compute are lent the spans' length for the call, and then corrected.
"""

from collections.abc import Callable
from typing import Any

from scr.spans import NOWHERE, reach, spans_within, total_length
from scr_sglang.memory.cache import cache_of
from scr_sglang.request.reservation import Reservation
from scr_sglang.sglang_types import Adder, Req

Add = Callable[[], Any]  # SGLang's own admission of one request. It returns a verdict on the batch.


def charge_gaps(adder: Adder, reservation: Reservation, add: Add, *, lend: bool) -> Any:
    """Call SGLang's `add` for the next chunk, and charge the batch only for that chunk's gaps."""
    req, plan = reservation.req, reservation.plan
    if not (plan.spans or plan.stops):
        return add()
    start, end = req.prefix_len, len(req.full_untruncated_fill_ids)
    chunk, inputs, limit = adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit

    pause = reservation.next_pause()
    # SGLang itself cuts a later chunk to what is free.
    room = max(_room(adder, req), adder.ceil_paged_tokens(reservation.window or 1))
    stop = end if chunk is None else reach(plan.spans, start, end, min(chunk, limit or chunk))
    credit = total_length(spans_within(plan.spans, start, min(stop, pause))) if lend else 0
    credit = adder.ceil_paged_tokens(credit) if stop == end else credit - credit % adder.page_size
    adder.rem_input_tokens += credit
    adder.rem_chunk_tokens = None if chunk is None else min(chunk + credit, room)
    adder.chunked_req_limit = None if limit is None else limit + credit
    result = add()
    adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit = chunk, inputs, limit
    if not is_in(adder, req):
        return result

    if req.extend_end > pause:
        adder.log_input_tokens -= req.extend_end - pause
        req.extend_end = pause
    reused = total_length(spans_within(plan.spans, start, req.extend_end))
    # A forward pass needs a token from every request. With a window, `shrink` sees to that.
    if reused == req.extend_end - start and not reservation.window:
        reservation.compute(req.extend_end - 1)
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


def ends_in_this_batch(adder: Adder, reservation: Reservation) -> bool:
    """Return whether the whole prefill fits. SGLang cannot tell, since spans stretch budgets."""
    req = reservation.req
    gaps = len(req.full_untruncated_fill_ids) - req.prefix_len
    gaps -= total_length(spans_within(reservation.plan.spans, req.prefix_len, NOWHERE))
    budgets = [
        budget for budget in (adder.rem_chunk_tokens, adder.chunked_req_limit) if budget is not None
    ]
    fits = all(adder.ceil_paged_tokens(gaps) <= budget for budget in budgets)
    return fits and reservation.next_pause() == NOWHERE and _fits_whole(adder, req)


def _room(adder: Adder, req: Req) -> int:
    return min(pool.room(adder, req) for pool in cache_of(adder).pools)


def has_room(adder: Adder, req: Req) -> bool:
    """Return whether a chunk fits now, and so each later one once other requests have ended."""
    if _fits_whole(adder, req):
        return True
    pools = cache_of(adder).pools
    return adder.rem_chunk_tokens is not None and all(p.fits_in_chunks(adder, req) for p in pools)


def _fits_whole(adder: Adder, req: Req) -> bool:
    length = len(req.full_untruncated_fill_ids) - req.prefix_len
    return adder.ceil_paged_tokens(length) <= _room(adder, req)


def is_in(adder: Adder, req: Req) -> bool:
    return bool(adder.can_run_list) and adder.can_run_list[-1] is req


def cut_if_alone(adder: Adder, req: Req, add: Add) -> Any:
    """Try a shorter chunk if the window pool refuses a request that has no one to wait for.

    SGLang cuts only what exceeds the whole pool, though the request's prefix locks a part of it.
    """
    result, chunk = add(), adder.rem_chunk_tokens
    if result is not type(result).NO_TOKEN or adder.can_run_list or adder.running_batch.reqs:
        return result
    if 0 < (room := _room(adder, req)) < (chunk or 0):
        adder.rem_chunk_tokens = room
        result = add()
        if not is_in(adder, req):
            adder.rem_chunk_tokens = chunk
    return result
