"""Turn a plan into a reservation, whose sources are pinned on the device."""

from dataclasses import dataclass

from scr.planning.select import Choice
from scr.records.match import Match
from scr.sessions.request import SessionRequest
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.tree import load
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import RequestState
from scr_sglang.scheduler.planning import bounds_of, choice_for
from scr_sglang.sglang_types import Req


@dataclass(frozen=True, slots=True)
class Reserved:
    """The plan has spans, and all that they read is pinned."""

    reservation: Reservation


@dataclass(frozen=True, slots=True)
class Plain:
    """The request goes on without spans, for the reason in its plan."""

    choice: Choice


@dataclass(frozen=True, slots=True)
class NoRoom:
    """The plan has spans, but they do not fit now. Nothing is held."""

    match: Match | None = None


def reserve(cache: ScrCache, req: Req, state: RequestState, room: int) -> Reserved | Plain | NoRoom:
    """Pin what the plan reads, bringing up to `room` tokens back from the host.

    A plain request leaves its prefix to SGLang, which loads it while the first layers run.
    """
    while True:  # Each further round follows a load, or a plan that was out of date.
        choice = choice_for(cache, req, state)
        request, match, bounds = state.request, choice.match, choice.bounds
        if not (request and match and bounds and (choice.plan.spans or choice.plan.stops)):
            return Plain(choice)
        on_host = req.needs_host_load_back()
        parked = match.record.on_device < match.record.held
        if (on_host or parked) and bounds.prompt_len - req.prefix_len >= room:
            return NoRoom()
        if on_host:
            load(cache, req.best_match_node)
            req.init_next_round_input(cache)
            if req.needs_host_load_back():
                return NoRoom()
        elif bounds != bounds_of(cache, req, request.session.key, bounds.prompt_len, match):
            request.forget_plans()
        else:
            return _pin(cache, req, request, choice) if choice.plan.spans else Plain(choice)


def _pin(cache: ScrCache, req: Req, request: SessionRequest, choice: Choice) -> Reserved | NoRoom:
    reservation = Reservation(req, request, choice, cache.pools)
    lock = cache.lock(req.last_node)  # Loading evicts.
    pinned = reservation.pin()
    cache.unlock(lock)
    if pinned:
        return Reserved(reservation)
    reservation.cancel()
    return NoRoom()
