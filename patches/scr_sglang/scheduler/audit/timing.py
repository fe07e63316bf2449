"""Find the rounds in which the audit may compute. That goes by a clock, so the ranks vote on it."""

import time
from typing import Any

import torch

from scr.audit.queue import AuditQueue

_VOTE_EVERY = 16  # Rounds of the scheduler, while it has batches.


def is_due(scheduler: Any, audits: AuditQueue) -> bool:
    """Under DP attention the ranks have queues of their own, but every pass needs them all."""
    pace, group, rests = audits.pace, scheduler.tp_cpu_group, not audits.waiting
    if rests and not scheduler.require_mlp_sync:
        pace.rest()
        return False
    due = pace.due(time.monotonic(), busy=not scheduler.is_fully_idle(for_health_check=True))
    due &= not (scheduler.waiting_queue or scheduler.weight_updater.offload_tags)
    due &= scheduler.chunked_req is None and scheduler.req_to_token_pool.available_size() > 0
    if torch.distributed.get_world_size(group) > 1:
        if scheduler.last_batch is not None and next(pace.rounds) % _VOTE_EVERY:
            return False
        votes = torch.tensor([due, rests], dtype=torch.int32, device="cpu")
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group)
        due, rests = map(bool, votes)
    if rests:
        pace.rest()
    else:
        pace.wanted = True
    return due and not rests
