"""Compute an audited request again, exactly, and score its reply under that.

A chunk runs while the device is otherwise at rest, and leaves nothing in flight. So SGLang never
sees an audit among its requests, and a flush or a weight update need not wait for one.
"""

import secrets
import time
from functools import partial
from typing import Any

import numpy as np
import torch

from scr.audit.queue import Audit, Skip
from scr.audit.scoring import Rows
from scr.pages.loan import Loan
from scr.sessions.registry import SessionKey
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.workspace import Workspace
from scr_sglang.scheduler.audit.watching import served
from scr_sglang.scheduler.inline import chunk_tokens, prefill
from scr_sglang.sglang_types import Req

_ACTIVE_SECONDS = 300  # The audit takes no memory from a session that was used so recently.
_SCORED_AT_ONCE = 64  # Each of these tokens has logits over the whole vocabulary.
_AGREE_EVERY = 8  # Rounds of the scheduler, where ranks must agree.
_NOBODY = SessionKey("audit", cache_salt=secrets.token_hex())  # The tree has nothing of it.


def between_batches(scheduler: Any, *_: Any, **__: Any) -> None:
    cache = cache_of(scheduler)
    audits = cache.audits
    if not audits.waiting:
        return audits.pace.rest()
    if not _due(scheduler, cache):
        return
    scheduler.device_module.synchronize()
    started, audit = time.monotonic(), audits.waiting[0]
    if not _advance(scheduler, cache, audit):
        cache.observer.audit_skipped(Skip.NO_ROOM)
        audits.pop()
    elif audit.done > audit.served.positions[-1]:
        cache.observer.audited(audit)
        audits.pop()
    cache.usage_changed()
    audits.pace.ran(started, time.monotonic())


def _due(scheduler: Any, cache: ScrCache) -> bool:
    """Only the pace goes by a clock, and on that the ranks take a vote."""
    pace, group = cache.audits.pace, scheduler.tp_cpu_group
    due = pace.due(time.monotonic(), busy=not scheduler.is_fully_idle(for_health_check=True))
    prefills = scheduler.waiting_queue or scheduler.chunked_req is not None
    rows = scheduler.req_to_token_pool.available_size()
    if prefills or not rows or scheduler.weight_updater.offload_tags:
        return False
    if torch.distributed.get_world_size(group) == 1:
        return due
    if next(pace.rounds) % _AGREE_EVERY:
        return False
    vote = torch.tensor([due], dtype=torch.int32, device="cpu")
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
    return bool(vote)


def _advance(scheduler: Any, cache: ScrCache, audit: Audit) -> bool:
    """Compute the next chunk. Return False if there is no room, or a request has needed it."""
    rank = cache.store.sessions.first_use_within(_ACTIVE_SECONDS)
    if audit.loan is None:
        audit.loan, audit.served = Loan((pool.order for pool in cache.pools), rank), served(audit)
    loan, rows, start, page = audit.loan, audit.served, audit.done, cache.page_size
    loan.rank, workspace = rank, Workspace(cache, loan)
    size = min(chunk_tokens(scheduler), max(rows.positions[0] - start, 0) + _SCORED_AT_ONCE)
    end = int(min(start + max(size // page, 1) * page, rows.positions[-1] + 1))
    if loan.recalled or not workspace.make_room(end - start):
        return False

    scored = rows.take((start <= rows.positions) & (rows.positions < end))
    wanted, columns = np.unique(scored.ids, return_inverse=True)
    prepare = partial(_prepare, workspace, start, scored, wanted.tolist())
    with prefill(scheduler, audit.tokens[:end], owner=_NOBODY, prepare=prepare) as done:
        if loan.recalled:
            return False
        if end <= rows.positions[-1]:
            workspace.keep(done.req, end)
    if len(scored.positions):
        done.logits.finalize_input_logprobs()
        at = scored.positions - scored.positions[0]
        exact = np.asarray(done.logits.input_token_ids_logprobs_val[0])[at]
        best = np.asarray(done.logits.input_top_logprobs_val[0])[at, 0]
        audit.score.add(scored, np.take_along_axis(exact, columns, axis=1), best)
    audit.done = end
    return True


def _prepare(workspace: Workspace, start: int, scored: Rows, wanted: list[int], req: Req) -> None:
    workspace.resume(req, start)
    if wanted:
        req.return_logprob, req.logprob_start_len = True, int(scored.positions[0])
        req.logprob.top_logprobs_num, req.logprob.token_ids_logprob = 1, wanted
