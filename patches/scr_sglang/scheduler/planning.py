"""Gather what the planner needs from the server, and hold what a plan will read."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from scr.plan import Bounds, Plan, make_plan, resume_plan, shortest_run
from scr.records import best_match
from scr.report import Reason
from scr.spans import Span
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.turn import Turn, tokens_of
from scr_sglang.support import can_reuse


def plan_and_hold(cache: ScrCache, req: Any, turn: Turn) -> None:
    """Give the turn a lease on its spans, or a reason. `let_go` undoes it."""
    turn.prefix_len = req.prefix_len
    turn.match = None
    if turn.session is not None and not can_reuse(req):
        turn.session, turn.reason = None, Reason.UNSUPPORTED_REQUEST
    if turn.session is None:
        return
    plan, node = _plan(cache, req, turn)
    turn.reason = plan.reason
    if not plan.spans:
        return
    assert turn.match is not None
    turn.lease = cache.store.lease(turn.match, plan, req.prefix_len)
    if any(span.source < turn.match.record.base for span in plan.spans):
        cache.lock_sources(turn, node)
    req.prefix_len = req.kv.cache_protected_len = turn.lease.borrowed_end
    if (req.mamba_branching_seqlen or 0) > plan.start:
        req.mamba_branching_seqlen = None  # SGLang might end a chunk there, for a checkpoint.


def let_go(cache: ScrCache, req: Any, turn: Turn) -> None:
    assert turn.lease is not None
    cache.store.release(turn.lease)
    cache.unlock_sources(turn)
    turn.lease = None
    req.prefix_len = req.kv.cache_protected_len = turn.prefix_len


def source_slots(cache: ScrCache, turn: Turn, spans: Sequence[Span]) -> list[torch.Tensor]:
    """The slots that `spans` are relocated from, end to end."""
    assert turn.lease is not None
    base, size = turn.lease.match.record.base, cache.page_size
    parts = []
    for span in spans:
        if span.source < base:
            assert turn.tree_slots is not None
            parts.append(turn.tree_slots[span.source : min(span.source_end, base)])
        if span.source_end > base:
            start, end = max(span.source - base, 0), span.source_end - base
            slots = cache.pages.slots(turn.lease.record_pages[start // size : -(-end // size)])
            parts.append(slots[start % size :][: end - start])
    return parts


def _plan(cache: ScrCache, req: Any, turn: Turn) -> tuple[Plan, Any]:
    """The plan, and the tree node under which the record's exact part was found."""
    assert turn.session is not None
    records = turn.session.records
    if turn.report is not None:
        # It was retracted. Any source but its own work would contradict the report.
        records = [record for record in records if record is turn.kept]
    if turn.prompt is None:
        turn.prompt = tokens_of(req)
    started = time.perf_counter()
    match = best_match(records, turn.prompt, shortest_run(turn.settings), turn.matches)
    turn.diff_seconds += time.perf_counter() - started
    turn.match = match
    if turn.exact:
        return Plan(reason=Reason.EXACT), None
    if match is None:
        return Plan(reason=Reason.FIRST_TURN), None
    if turn.ran_plainly:
        return Plan(reason=Reason.EVICTED), None

    record, node = match.record, None
    limit = req._compute_max_prefix_len(len(turn.prompt))
    hybrid = cache.states is not None
    if (match.runs or hybrid) and record.base:
        tree_len, node = cache.find_entries(record.tokens[: record.base], turn.session.key)
    else:  # The request's own look-up tells as much as matters.
        expected = min(match.common, record.base, limit) // cache.page_size * cache.page_size
        tree_len = record.base if req.prefix_len >= expected else req.prefix_len
    bounds = Bounds(len(turn.prompt), req.prefix_len, limit, tree_len, cache.max_moves, hybrid)
    choose = resume_plan if turn.report or turn.sample else make_plan
    return choose(match, bounds, turn.settings), node
