"""Drop expired sessions, a few in each of the scheduler's rounds, whether it is busy or idle."""

from typing import Any

import torch

from scr_sglang.memory.cache import cache_of
from scr_sglang.request.state import state_of
from scr_sglang.scheduler import stages

_VOTE_EVERY = 64  # Rounds of the scheduler, while it has batches.


def each_round(scheduler: Any, *_: Any, **__: Any) -> None:
    cache = cache_of(scheduler)
    sessions = cache.store.sessions
    if not len(sessions):
        return
    piped = stages.are_several(scheduler)
    if not piped:  # Stages cannot wait for a vote, and go by tickets alone.
        _advance(scheduler)
    if not sessions.overdue:
        return
    batches = [scheduler.running_batch, scheduler.last_batch]
    if piped:
        batches = [*scheduler.running_mbs, *scheduler.mbs]
    reqs = (req for batch in filter(None, batches) for req in batch.reqs)
    unfinished = [req for req in reqs if not req.finished()]
    for req in filter(None, (*unfinished, scheduler.chunked_req, *scheduler.waiting_queue)):
        if (state := state_of(req)) and (request := state.request or state.shadowed):
            sessions.touch(request.session)
    sessions.expire()
    cache.usage_changed()


def _advance(scheduler: Any) -> None:
    cache, group = cache_of(scheduler), scheduler.attn_tp_cpu_group  # These have the same sessions.
    sessions, clock = cache.store.sessions, cache.ticket_clock
    if torch.distributed.get_world_size(group) == 1:
        sessions.advance(clock.now())
    elif scheduler.last_batch is None or next(clock.rounds) % _VOTE_EVERY == 0:
        now = torch.tensor([clock.now()], dtype=torch.float64, device="cpu")
        torch.distributed.all_reduce(now, torch.distributed.ReduceOp.MIN, group)
        sessions.advance(float(now))
