"""Gather what the planner needs from the pools, and hold what a plan will read."""

import time
from functools import partial

from scr.choice import Choice, choose
from scr.plan import Bounds, Plan, shortest_run
from scr.records import Match
from scr.report import Reason
from scr.sessions import Session
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.turn import Admitted, Turn
from scr_sglang.seams import Req
from scr_sglang.support import can_reuse


def choice_for(cache: ScrCache, req: Req, turn: Turn) -> Choice:
    """The plan with the prefix that SGLang has matched. The tree may have lost its sources."""
    if turn.session is not None and not can_reuse(req):
        turn.session, turn.refusal = None, Reason.UNSUPPORTED_REQUEST
    if turn.session is None or turn.refusal is not None:
        return Choice(Plan(reason=turn.refusal))
    waiting, session = turn.waiting(req), turn.session
    if waiting.version != session.version or len(waiting.choices) > 2:
        waiting.version, waiting.choices = session.version, {}
        waiting.matches = {r: match for r, match in waiting.matches.items() if r in session.records}
    if req.prefix_len not in waiting.choices:
        started = time.perf_counter()
        if turn.report is None:
            records = session.records.candidates(waiting.prompt, shortest_run(turn.settings))
        else:  # It was retracted. Any source but its own work would contradict the report.
            records = [turn.kept] if turn.kept and turn.kept in session.records else []
        bounds = partial(_bounds, cache, req, session, len(waiting.prompt))
        waiting.choices[req.prefix_len] = choose(
            records, waiting.prompt, bounds, turn.settings, waiting.matches, resuming=turn.resuming
        )
        turn.diff_seconds += time.perf_counter() - started
    return waiting.choices[req.prefix_len]


def hold(cache: ScrCache, req: Req, turn: Turn) -> Admitted:
    """Admit the turn with its plan, and pin what that reads. `let_go` undoes it."""
    choice = choice_for(cache, req, turn)
    session, match, bounds = turn.session, choice.match, choice.bounds
    if not (session and match and bounds and choice.plan.spans):
        return turn.admit(choice, req.prefix_len)
    if bounds != _bounds(cache, req, session, bounds.prompt_len, match):
        turn.waiting(req).choices.clear()
        return hold(cache, req, turn)
    admitted = turn.admit(choice, req.prefix_len)
    for pool in cache.pools:
        pool.pin(req, admitted, session.key)
    return admitted


def let_go(cache: ScrCache, req: Req, turn: Turn, admitted: Admitted) -> None:
    if admitted.lease is not None:
        cache.let_go(admitted)
        req.prefix_len = req.kv.cache_protected_len = admitted.prefix_len
    turn.withdraw()


def _bounds(cache: ScrCache, req: Req, session: Session, length: int, match: Match) -> Bounds:
    bounds = Bounds(length, req.prefix_len, req._compute_max_prefix_len(length), 0, 0)
    for pool in cache.pools:
        bounds = pool.supply(bounds, match, session.key)
    return bounds
