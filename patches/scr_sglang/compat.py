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


def rebind_indices(model_runner: Any, forward_batch: Any) -> None:
    """Make the batch's cached KV indices follow its sequences."""
    owner = getattr(model_runner, "runner_ids", None) or model_runner.kv_index_translator
    owner.bind_own_plan(forward_batch)


def tokens_short(request: Any, available: int) -> int:
    """What an eviction request lacks: it is either a shortfall or a total demand."""
    if hasattr(request, "full_tokens"):
        return int(request.full_tokens - available)
    return int(request.num_tokens)


def after_freeing(request: Any, freed: int) -> Any:
    """The same eviction request, once `freed` tokens have become available."""
    if hasattr(request, "full_tokens"):
        return request
    return dataclasses.replace(request, num_tokens=max(request.num_tokens - freed, 0))
