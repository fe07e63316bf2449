"""Admit a request to the next prefill batch, with its spans if they fit and plainly if not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from scr.planning.plan import Plan
from scr.planning.select import Choice
from scr.report import Reason
from scr_sglang.forward.gap_view import MAX_EXTRA_GAPS
from scr_sglang.memory.cache import cache_of
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import RequestState, reservation_of, state_of
from scr_sglang.scheduler import budget, in_place
from scr_sglang.scheduler.budget import Add
from scr_sglang.scheduler.reporting import publish
from scr_sglang.scheduler.reserving import NoRoom, Plain, Reserved, reserve
from scr_sglang.sglang_types import Adder, Req

_MAX_INDICES = 1 << 24  # Backends keep a table of slots for each gap, as wide as the longest row.
_ABSORBED_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Tried:
    """SGLang has had the last word on the request, and this is its verdict on the batch."""

    verdict: Any


@dataclass(frozen=True, slots=True)
class Wait:
    """The request will fit with its spans in the next batch."""


def add_one_req(original: Callable[..., Any], adder: Adder, req: Req, *args: Any, **kw: Any) -> Any:
    add: Add = partial(original, adder, req, *args, **kw)
    if not kw["has_chunked_req"]:
        add = partial(budget.cut_if_alone, adder, req, add)
    # The scheduler tracks one unfinished prefill.
    may_pause = not (kw["has_chunked_req"] or adder.new_chunked_req)
    outcome = _admit(adder, req, add, may_pause)
    return outcome.verdict if isinstance(outcome, Tried) else _next_batch(adder)


def add_chunked_req(
    original: Callable[..., Any], adder: Adder, req: Req, *args: Any, **kw: Any
) -> Any:
    add = partial(original, adder, req, *args, **kw)
    state = state_of(req)
    if state is None or (reservation := state.reservation) is None:
        return add()
    hold = cache_of(adder).entries.hold_in(reservation) if reservation.spliced else None
    if hold:
        rest = len(req.full_untruncated_fill_ids) - req.prefix_len
        hold.lend(lacking=rest - adder.rem_total_tokens)
    # Out of memory, SGLang still admits a whole chunk, which must then not be a longer one.
    unfinished = budget.charge_gaps(adder, reservation, add, lend=adder.rem_total_tokens > 0)
    if not budget.is_in(adder, req):
        if hold:
            hold.stop_lending()
        return unfinished
    _chunk_admitted(adder, state, reservation)
    return None if reservation.prefilled else req


def _admit(adder: Adder, req: Req, add: Add, may_pause: bool) -> Tried | Wait:
    cache, state = cache_of(adder), state_of(req)
    others = list(filter(None, map(reservation_of, adder.can_run_list)))
    spliced = any(other.moves_spans for other in others)
    if _shuns_gaps(adder, req) and any(other.plan.spans for other in others):
        return Wait()
    if state is None:
        return Tried(add())

    outcome: Reserved | Plain | NoRoom | Tried | Wait
    outcome = reserve(cache, req, state, adder.rem_total_tokens)
    if isinstance(outcome, Reserved):
        outcome = in_place.if_needed(adder, state, outcome.reservation)
    if isinstance(outcome, Reserved):
        outcome = _with_spans(adder, state, outcome.reservation, others, add, may_pause)
    if isinstance(outcome, NoRoom):
        # The sources of this batch are free again by the next one, so that wait is short.
        if any(hold.frees_soon for other in others for hold in other.holds.values()):
            return Wait()
        if outcome.match and (cache.ongoing_write_through or cache.ongoing_load_back):
            return Wait()  # HiCache locks what it is copying, which may be the sources.
        outcome = Plain(Choice(Plan(reason=Reason.ALLOCATION_FAILED), outcome.match))
    if isinstance(outcome, Plain):
        if spliced and _is_slowed(adder, len(req.full_untruncated_fill_ids) - req.prefix_len):
            return Wait()
        reservation = Reservation(req, state.request, outcome.choice, cache.pools)
        if not may_pause:
            reservation.forgo_stops()
        return Tried(_first_chunk(adder, state, reservation, add))
    return outcome


def _with_spans(
    adder: Adder,
    state: RequestState,
    reservation: Reservation,
    others: Sequence[Reservation],
    add: Add,
    may_pause: bool,
) -> Tried | Wait | NoRoom:
    """Admit the request with its spans, or else cancel its reservation."""
    if not may_pause:
        reservation.forgo_stops()
    if not budget.has_room(adder, reservation.req):
        reservation.cancel()
        return NoRoom(reservation.match)
    if not _suits_the_batch(adder, reservation, others, may_pause):
        reservation.cancel()
        return Wait()
    verdict = _first_chunk(adder, state, reservation, add)
    if budget.is_in(adder, reservation.req) or verdict is _next_batch(adder):
        return Tried(verdict)
    return NoRoom(reservation.match)


def _suits_the_batch(
    adder: Adder, reservation: Reservation, others: Sequence[Reservation], may_pause: bool
) -> bool:
    gaps = sum(len(each.plan.spans) for each in (*others, reservation))
    longest = max(
        len(req.full_untruncated_fill_ids) for req in (*adder.can_run_list, reservation.req)
    )
    moving = {other.req for other in others if other.moves_spans}
    plain = sum(req.extend_end - req.prefix_len for req in adder.can_run_list if req not in moving)
    return (
        gaps <= MAX_EXTRA_GAPS
        and not (others and gaps * longest > _MAX_INDICES)
        and not (reservation.moves_spans and _is_slowed(adder, plain))
        and not any(pool.overdrawn() for pool in cache_of(adder).pools)
        and not any(_shuns_gaps(adder, other) for other in adder.can_run_list)
        and (may_pause or budget.ends_in_this_batch(adder, reservation))
    )


def _first_chunk(adder: Adder, state: RequestState, reservation: Reservation, add: Add) -> Any:
    """Return SGLang's verdict on the batch. If it refuses the request, cancel the reservation."""
    req, state.reservation = reservation.req, reservation  # SGLang's `add` may ask the cache.
    verdict = budget.charge_gaps(adder, reservation, add, lend=True)
    if not budget.is_in(adder, req):
        reservation.cancel()
        state.reservation = None
        return verdict
    if not reservation.spliced:
        reservation.prefix_len = req.prefix_len  # With what SGLang loads from the host.
    if state.request and state.prompt is not None:
        limit = req._compute_max_prefix_len(len(state.prompt))
        state.request.admitted(state.prompt, reservation.prefix_len, limit)
    _chunk_admitted(adder, state, reservation)
    if not (reservation.plan.spans or reservation.plan.stops):
        return verdict
    if not reservation.prefilled:
        adder.new_chunked_req = req
    return adder.budget_state()


def _chunk_admitted(adder: Adder, state: RequestState, reservation: Reservation) -> None:
    if (report := state.chunk_admitted(reservation)) is not None:
        publish(cache_of(adder), reservation.req, state, report, reservation.match is not None)


def _shuns_gaps(adder: Adder, req: Req) -> bool:
    """A model may build a mask for its images, as Gemma does, that knows nothing of gaps."""
    return req.multimodal_inputs is not None and not cache_of(adder).capabilities.reuses_images


def _is_slowed(adder: Adder, tokens: int) -> bool:
    """Return whether so long a plain prefill should not share latent attention's absorbed path."""
    flops = cache_of(adder).flops
    return tokens > _ABSORBED_TOKENS and flops is not None and flops.absorbed_extra > 0


def _next_batch(adder: Adder) -> Any:
    """Return the verdict that closes this batch without calling the pool full."""
    return type(adder.budget_state()).OTHER
