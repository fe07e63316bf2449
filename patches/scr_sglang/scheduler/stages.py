"""Under pipeline parallelism, each stage schedules the same requests and moves its own layers.

Their plans agree as long as they start from the same limits, which the self-check agrees on here.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors

from scr_sglang.memory.cache import cache_of
from scr_sglang.support import UnsupportedError


def are_several(scheduler: Any) -> bool:
    return bool(scheduler.pp_group.world_size > 1)


def least(scheduler: Any, own: int) -> int:
    """Return the smallest of all stages' values. Each must ask, with no pass in flight."""
    value = torch.tensor([own], device="cpu")
    if are_several(scheduler):
        group = scheduler.pp_group.cpu_group
        torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MIN, group)
    return int(value)


def check_pools(scheduler: Any) -> None:
    sizes = [pool.table.ledger.capacity for pool in cache_of(scheduler).pools]
    for size in (len(sizes), *sizes):
        if least(scheduler, size) != -least(scheduler, -size):
            way_out = "set --max-total-tokens and --max-mamba-cache-size to what each can hold"
            raise UnsupportedError("pipeline stages whose pools differ in size", way_out)


def run(scheduler: Any, batch: Any) -> Any:
    """Run this stage's part of a pass that samples nothing, outside the scheduler's loop."""
    group, among, received = scheduler.pp_group, {"all_gather_group": scheduler.attn_tp_group}, None
    if not group.is_first_rank:
        received = PPProxyTensors(group.recv_tensor_dict(**among))
    worker = scheduler.tp_worker
    result = worker.forward_batch_generation(batch, pp_proxy_tensors=received, is_verify=True)
    if not group.is_last_rank:
        group.send_tensor_dict(result.pp_hidden_states_proxy_tensors.tensors, **among)
    return result
