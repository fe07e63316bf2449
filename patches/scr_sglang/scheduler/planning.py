"""Gather what the planner needs from the pools, and hold what a plan will read."""

import time
from functools import partial

from scr.choice import Choice, choose, with_cause
from scr.plan import Bounds, Plan, shortest_run
from scr.records import Match
from scr.report import Reason
from scr.sessions import Session
from scr_sglang.media import images_of
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.tree import load
from scr_sglang.memory.turn import Admitted, Turn
from scr_sglang.seams import Req
from scr_sglang.support import can_reuse


def choice_for(cache: ScrCache, req: Req, turn: Turn) -> Choice:
    """The plan with the prefix that SGLang has matched. The tree may have lost its sources."""
    if turn.session and not can_reuse(req, images=_reuses_images(cache, req, turn.session)):
        turn.session, turn.refusal = None, Reason.UNSUPPORTED_REQUEST
    if turn.session and turn.images is None:
        turn.images = images_of(req)
    if turn.session is None or turn.refusal is not None:
        return Choice(Plan(reason=turn.refusal))
    waiting, session = turn.waiting(req), turn.session
    parent = cache.store.sessions.parent(session)
    version = session.version, parent, parent and parent.version
    if waiting.version != version or len(waiting.choices) > 2:
        waiting.version, waiting.choices = version, {}
        waiting.matches = {r: match for r, match in waiting.matches.items() if r in session.records}
    if (prefix_len := _prefix_len(req)) not in waiting.choices:
        started = time.perf_counter()
        inherited = []
        if turn.report is None:
            records = session.records.candidates(waiting.prompt, shortest_run(turn.settings))
            inherited = cache.store.sessions.inheritance(session, waiting.prompt)
        else:  # It was retracted. Any source but its own work would contradict the report.
            records = [turn.kept] if turn.kept and turn.kept in session.records else []
        bounds = partial(_bounds, cache, req, session, len(waiting.prompt))
        choice = choose(
            records,
            waiting.prompt,
            bounds,
            turn.settings,
            waiting.matches,
            cache.template,
            inherited=inherited,
            resuming=turn.resuming,
            images=turn.images or (),
        )
        waiting.choices[prefix_len] = with_cause(choice, session.records, waiting.prompt)
        turn.diff_seconds += time.perf_counter() - started
    return waiting.choices[prefix_len]


def hold(cache: ScrCache, req: Req, turn: Turn, room: int) -> Admitted | None:
    """Admit the turn with its plan, and pin what that reads. `let_go` undoes it.

    `None` if that needs more from the host than the device has `room` for. A plan without spans
    leaves the prefix to SGLang, which loads it while the first layers run.
    """
    choice = choice_for(cache, req, turn)
    session, match, bounds = turn.session, choice.match, choice.bounds
    if not (session and match and bounds and (choice.plan.spans or choice.plan.stops)):
        return turn.admit(choice, req)
    on_host = req.needs_host_load_back()
    if (on_host or match.record.parked) and bounds.prompt_len - req.prefix_len >= room:
        return None
    if on_host:
        load(cache, req.best_match_node)
        req.init_next_round_input(cache)
        return None if req.needs_host_load_back() else hold(cache, req, turn, room)
    if bounds != _bounds(cache, req, session, bounds.prompt_len, match):
        turn.waiting(req).choices.clear()
        return hold(cache, req, turn, room)
    admitted = turn.admit(choice, req)
    if not choice.plan.spans:
        return admitted
    lock = cache.lock(req.last_node)  # Loading evicts.
    pinned = all(pool.pin(req, admitted, session.key) for pool in cache.pools)
    cache.unlock(lock)
    if pinned:
        return admitted
    let_go(cache, req, turn, admitted)
    return None


def let_go(cache: ScrCache, req: Req, turn: Turn, admitted: Admitted) -> None:
    cache.let_go(admitted)
    if admitted.lease is not None:
        req.prefix_len = req.kv.cache_protected_len = admitted.prefix_len
        req.last_node = admitted.last_node
    turn.release()


def _reuses_images(cache: ScrCache, req: Req, session: Session) -> bool:
    """Samples share a state by a token that `arrival` withholds, which it does for text alone.
    And where SGLang does not trust an image's tokens to identify it, it changes the salt.
    """
    alone = req.sampling_params.n == 1
    return cache.reuses_images and alone and req.cache_salt == session.key.cache_salt


def _prefix_len(req: Req) -> int:
    return req.prefix_len + req.host_hit_length


def _bounds(cache: ScrCache, req: Req, session: Session, length: int, match: Match) -> Bounds:
    bounds = Bounds(length, _prefix_len(req), req._compute_max_prefix_len(length), 0, 0)
    for pool in cache.pools:
        bounds = pool.supply(bounds, match, session.key)
    return bounds
