"""All that differs between the SGLang releases. Features are probed, not version numbers."""

import dataclasses
import importlib.util
import inspect
from typing import Any

import sglang

TESTED_VERSIONS = ("0.5.23", "1.0.1")
VERSION: str = sglang.__version__


def prefill_adder() -> str:
    """Where `PrefillAdder` is, under `sglang.srt`."""
    module = "managers.scheduler_components.prefill_admission"
    if importlib.util.find_spec(f"sglang.srt.{module}") is None:
        module = "managers.schedule_policy"
    return f"{module}.PrefillAdder"


def request_class() -> Any:
    moved = "sglang.srt.managers.req"
    name = moved if importlib.util.find_spec(moved) else "sglang.srt.managers.schedule_batch"
    return importlib.import_module(name).Req


def new_batch(scheduler: Any, reqs: list[Any]) -> Any:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    takes_overlap = "enable_overlap" in inspect.signature(ScheduleBatch.init_new).parameters
    return ScheduleBatch.init_new(
        reqs,
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        scheduler.tree_cache,
        scheduler.model_config,
        spec_algorithm=scheduler.spec_algorithm,
        **({"enable_overlap": False} if takes_overlap else {}),
    )


def rebind_indices(model_runner: Any, forward_batch: Any) -> dict[str, Any]:
    """Make the batch's cached KV indices follow its sequences. Returns the fields with them."""
    if hasattr(forward_batch, "iteration_ids"):
        owner, names = model_runner.runner_ids, ("iteration_ids", "iteration_cols")
    else:
        owner, names = model_runner.kv_index_translator, ("kv_loc_plan", "kv_loc_cols")
    owner.bind_own_plan(forward_batch)
    return {name: getattr(forward_batch, name) for name in names}


def shortfall(request: Any, free_tokens: int, free_states: int) -> tuple[int, int]:
    """The tokens and states that an eviction request lacks. It names those, or its demand."""
    if hasattr(request, "full_tokens"):
        return request.full_tokens - free_tokens, request.state_slots - free_states
    return request.num_tokens, request.mamba_num


def after_freeing(request: Any, tokens: int, states: int) -> Any:
    """The same eviction request, once this much has become available."""
    if hasattr(request, "full_tokens"):
        return request
    tokens, states = max(request.num_tokens - tokens, 0), max(request.mamba_num - states, 0)
    return dataclasses.replace(request, num_tokens=tokens, mamba_num=states)


def one_state() -> Any:
    """The eviction request for a state slot, when none is free."""
    from sglang.srt.mem_cache import base_prefix_cache, unified_radix_cache

    if hasattr(unified_radix_cache, "KVDemand"):
        return unified_radix_cache.KVDemand(state_slots=1)
    return base_prefix_cache.EvictParams(mamba_num=1)


def insist_on_checkpoint(req: Any) -> None:
    """Newer releases keep an unfinished request's state only where the tree branches."""
    req.mamba_branching_seqlen = req.kv.mamba_last_track_seqlen or req.extend_end
