"""Compute an audited request again, exactly, and score its reply under that.

A chunk runs while the device is otherwise at rest, and leaves nothing in flight. So SGLang never
sees an audit among its requests, and a flush or a weight update need not wait for one.
"""

import secrets
import time
from functools import partial
from typing import Any

import numpy as np

from scr.audit.queue import Audit, Skip
from scr.audit.scoring import Rows
from scr.pages.loan import Loan
from scr.sessions.registry import SessionKey
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.workspace import Workspace
from scr_sglang.scheduler.audit.timing import is_due
from scr_sglang.scheduler.audit.watching import served
from scr_sglang.scheduler.inline import chunk_tokens, prefill, stand_by
from scr_sglang.sglang_types import Req

_SCORED_AT_ONCE = 64  # Each of these tokens has logits over the whole vocabulary.
_NOBODY = SessionKey("audit", cache_salt=secrets.token_hex())  # The tree has nothing of it.


def between_batches(scheduler: Any, *_: Any, **__: Any) -> None:
    cache = cache_of(scheduler)
    if not is_due(scheduler, cache.audits):
        return
    scheduler.device_module.synchronize()
    started, audit = time.monotonic(), next(iter(cache.audits.waiting), None)
    if audit and (end := _next_end(scheduler, cache, audit)):
        _compute(scheduler, cache, audit, end)
    else:
        stand_by(scheduler)
    cache.usage_changed()
    cache.audits.pace.ran(started, time.monotonic())


def _next_end(scheduler: Any, cache: ScrCache, audit: Audit) -> int:
    """Make room for the next chunk and return where it ends, or give the audit up and return 0."""
    rank = cache.store.sessions.first_active_use()
    if audit.loan is None:
        audit.loan, audit.served = Loan((pool.order for pool in cache.pools), rank), served(audit)
    positions, start, page = audit.served.positions, audit.done, cache.page_size
    if not len(positions):
        _give_up(cache, Skip.UNSUPPORTED)
        return 0
    size = min(chunk_tokens(scheduler), max(positions[0] - start, 0) + _SCORED_AT_ONCE)
    end = int(min(start + max(size // page, 1) * page, positions[-1] + 1))
    audit.loan.rank = rank
    if audit.loan.recalled or not Workspace(cache, audit.loan).make_room(end - start):
        _give_up(cache, Skip.NO_ROOM)
        return 0
    return end


def _give_up(cache: ScrCache, why: Skip) -> None:
    cache.observer.audit_skipped(why)
    cache.audits.pop()


def _compute(scheduler: Any, cache: ScrCache, audit: Audit, end: int) -> None:
    assert audit.loan is not None
    rows, start, workspace = audit.served, audit.done, Workspace(cache, audit.loan)
    scored = rows.take((start <= rows.positions) & (rows.positions < end))
    wanted, columns = np.unique(scored.ids, return_inverse=True)
    prepare = partial(_prepare, workspace, start, scored, wanted.tolist())
    with prefill(scheduler, audit.tokens[:end], owner=_NOBODY, prepare=prepare) as done:
        if audit.loan.recalled:  # SGLang has needed more room for the chunk than was made.
            return _give_up(cache, Skip.NO_ROOM)
        if end <= rows.positions[-1]:
            workspace.keep(done.req, end)
    if len(scored.positions):
        done.logits.finalize_input_logprobs()
        at = scored.positions - scored.positions[0]
        exact = np.asarray(done.logits.input_token_ids_logprobs_val[0])[at]
        best = np.asarray(done.logits.input_top_logprobs_val[0])[at, 0]
        audit.score.add(scored, np.take_along_axis(exact, columns, axis=1), best)
    audit.done = end
    if end > rows.positions[-1]:
        cache.observer.audited(audit)
        cache.audits.pop()


def _prepare(workspace: Workspace, start: int, scored: Rows, wanted: list[int], req: Req) -> None:
    workspace.resume(req, start)
    if wanted:
        req.return_logprob, req.logprob_start_len = True, int(scored.positions[0])
        req.logprob.top_logprobs_num, req.logprob.token_ids_logprob = 1, wanted
