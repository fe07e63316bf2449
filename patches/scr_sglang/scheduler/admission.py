"""Admit a request with its spans.

SGLang charges memory for all positions, spans included, so nothing can fail after admission.
Its budgets of tokens to compute are lent the spans' length for the call, and then corrected.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from scr.plan import Plan
from scr.report import Reason
from scr.spans import reach, spans_within, total_length, without_position
from scr_sglang.forward.gap_view import MAX_EXTRA_GAPS
from scr_sglang.memory.turn import REPORT_KEY, Turn, turn_of
from scr_sglang.scheduler.planning import let_go, plan_and_hold


def add_one_req(original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kw: Any) -> Any:
    add = partial(original, adder, req, *args, **kw)
    turn = turn_of(req)
    if turn is None:
        return add()
    plan_and_hold(adder.tree_cache, req, turn)
    if turn.lease is not None:
        result = _add_with_spans(adder, req, turn, add, kw["has_chunked_req"])
        if result is not None:
            return result
        turn.reason = Reason.ALLOCATION_FAILED
    result = add()
    if _admitted(adder, req):
        _after_chunk(adder, req, turn)
    return result


def add_chunked_req(
    original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kw: Any
) -> Any:
    add = partial(original, adder, req, *args, **kw)
    turn = turn_of(req)
    if turn is None:
        return add()
    # Out of memory, SGLang still admits a whole chunk, which must then not be a longer one.
    lend = turn.lease is not None and adder.rem_total_tokens > 0
    result = add() if turn.lease is None else _charge_gaps(adder, req, turn, add, lend=lend)
    if _admitted(adder, req):
        _after_chunk(adder, req, turn)
        return None if turn.prefilled else req
    return result


def _add_with_spans(
    adder: Any, req: Any, turn: Turn, add: Callable[[], Any], another_is_chunked: bool
) -> Any:
    """SGLang's verdict, or `None` if the request should try again without its spans."""
    assert turn.lease is not None
    next_batch = type(adder.budget_state()).OTHER
    others = [t for r in adder.can_run_list if (t := turn_of(r)) and t.lease]
    fits = sum(len(t.lease.plan.spans) for t in (*others, turn) if t.lease) <= MAX_EXTRA_GAPS
    if states := adder.tree_cache.states:
        fits &= states.table.ledger.pinned <= states.max_pinned
        fits &= not (_before_snapshot(req, turn) and (another_is_chunked or adder.new_chunked_req))
    result = _charge_gaps(adder, req, turn, add, lend=True) if fits else next_batch
    if _admitted(adder, req):
        _after_chunk(adder, req, turn)
        if not turn.prefilled:
            adder.new_chunked_req = req
        return adder.budget_state()
    let_go(adder.tree_cache, req, turn)
    # The sources of this batch are free again by the next one, so that wait is short.
    if result is next_batch or any(
        t.tree_lock or (t.lease and len(t.lease.sources)) for t in others
    ):
        return next_batch
    return None


def _charge_gaps(adder: Any, req: Any, turn: Turn, add: Callable[[], Any], *, lend: bool) -> Any:
    lease = turn.lease
    assert lease is not None
    start, end = req.prefix_len, len(req.full_untruncated_fill_ids)
    chunk, inputs, limit = adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit

    plan, exact_first = lease.plan, _before_snapshot(req, turn)
    stop = end if chunk is None else reach(plan.spans, start, end, min(chunk, limit or chunk))
    credit = total_length(spans_within(plan.spans, start, stop)) if lend and not exact_first else 0
    credit = adder.ceil_paged_tokens(credit) if stop == end else credit - credit % adder.page_size
    adder.rem_input_tokens += credit
    adder.rem_chunk_tokens = None if chunk is None else chunk + credit
    adder.chunked_req_limit = None if limit is None else limit + credit
    result = add()
    adder.rem_chunk_tokens, adder.rem_input_tokens, adder.chunked_req_limit = chunk, inputs, limit
    if not _admitted(adder, req):
        return result

    if exact_first and req.extend_end > plan.start:
        adder.log_input_tokens -= req.extend_end - plan.start
        req.extend_end = plan.start
    reused = total_length(spans_within(plan.spans, start, req.extend_end))
    if reused == req.extend_end - start:  # A forward pass needs a token from every request.
        last = req.extend_end - 1
        # A snapshot has seen that token already.
        exact_len = min(plan.exact_len, last) if plan.state else plan.exact_len
        spans = tuple(without_position(plan.spans, last))
        lease.plan = dataclasses.replace(plan, spans=spans, exact_len=exact_len)
        reused -= 1
    charge = adder.ceil_paged_tokens(req.extend_end - start - reused)
    adder.rem_input_tokens -= charge
    if chunk is not None:
        # The scheduler tracks one unfinished prefill, so nothing may be cut after this one.
        adder.rem_chunk_tokens = chunk - charge if req.extend_end == end else 0
    adder.log_input_tokens -= reused
    adder.log_hit_tokens += reused
    if req.retracted_stain:
        adder.reprocessed_log_input_tokens -= reused
        adder.reprocessed_log_hit_tokens += reused
    else:
        adder.log_device_hit_tokens += reused
    return result


def _before_snapshot(req: Any, turn: Turn) -> bool:
    """A hybrid's state is replaced at the first span, so a chunk must end there."""
    return bool(turn.lease and turn.lease.plan.state and req.prefix_len < turn.lease.plan.start)


def _admitted(adder: Any, req: Any) -> bool:
    return bool(adder.can_run_list) and adder.can_run_list[-1] is req


def _after_chunk(adder: Any, req: Any, turn: Turn) -> None:
    """With its last chunk admitted a request's spans are final, so write its report."""
    turn.prompt = None
    turn.matches.clear()
    turn.prefilled = req.extend_end == len(req.full_untruncated_fill_ids)
    turn.ran_plainly |= turn.lease is None
    plan = turn.lease.plan if turn.lease else Plan()
    if plan.state and not turn.state_loaded and req.extend_end > plan.start:
        adder.tree_cache.states.load(req, turn)
    if turn.prefilled and turn.report is None:
        reason = None if plan.spans else turn.reason or Reason.NO_SURVIVING_SPAN
        turn.report = plan.report(req.extend_end + turn.withheld, turn.prefix_len, reason)
        req.customized_info = {**(req.customized_info or {}), REPORT_KEY: [turn.report.to_json()]}
        adder.tree_cache.observer.admitted(turn)
