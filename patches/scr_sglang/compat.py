"""All that differs between the SGLang releases. Features are probed, not version numbers."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import sglang

TESTED_VERSIONS = ("0.5.23", "1.0.1")
VERSION: str = sglang.__version__


class _Fields(NamedTuple):
    shortfall: str
    demand: str
    evicted: str


# The pools, by the number of their `ComponentType`, and their fields in an eviction's messages.
ENTRIES, WINDOWS, STATES = 0, 1, 2
_FIELDS = {
    ENTRIES: _Fields("num_tokens", "full_tokens", "num_tokens_evicted"),
    WINDOWS: _Fields("window_num_tokens", "window_tokens", "window_num_tokens_evicted"),
    STATES: _Fields("mamba_num", "state_slots", "mamba_num_evicted"),
}


def schedule_policy() -> str:
    """Where the class that sorts the waiting queue is, under `sglang.srt`."""
    if importlib.util.find_spec("sglang.srt.managers.schedule_policies") is None:
        return "managers.schedule_policy.SchedulePolicy"
    return "managers.schedule_policies.planner.SchedulePlanner"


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


def media_types() -> str:
    """The module of `MultimodalDataItem` and its kin."""
    moved = "sglang.srt.managers.req_types"
    return moved if importlib.util.find_spec(moved) else "sglang.srt.managers.schedule_batch"


def new_batch(scheduler: Any, tree: Any, reqs: list[Any]) -> Any:
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    takes_overlap = "enable_overlap" in inspect.signature(ScheduleBatch.init_new).parameters
    return ScheduleBatch.init_new(
        reqs,
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        tree,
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


def shortfall(request: Any, free: Mapping[Any, int]) -> dict[Any, int]:
    """What an eviction request lacks in each pool that has so much `free`.

    It names that, or else its whole demand.
    """
    if hasattr(request, "full_tokens"):
        return {kind: _read(request, _FIELDS[kind].demand) - free[kind] for kind in free}
    return {kind: _read(request, _FIELDS[kind].shortfall) for kind in free}


def after_freeing(request: Any, freed: Mapping[Any, int]) -> Any:
    """The same eviction request, once this much has become available."""
    if hasattr(request, "full_tokens"):
        return request
    names = {_FIELDS[kind].shortfall: amount for kind, amount in freed.items()}
    rest = (_field(name, max(_read(request, name) - n, 0)) for name, n in names.items())
    return dataclasses.replace(request, **dict(rest))


def add_evicted(result: Any, kind: Any, amount: int) -> int:
    """Count `amount` in an eviction's result. Returns the pool's total."""
    total = _read(result, _FIELDS[kind].evicted) + amount
    setattr(result, *_field(_FIELDS[kind].evicted, total))
    return total


def room_for(kind: Any, wanted: int, free: int) -> Any:
    """The eviction request after which so much of a pool is free."""
    from sglang.srt.mem_cache import base_prefix_cache, unified_radix_cache

    if hasattr(unified_radix_cache, "KVDemand"):
        return unified_radix_cache.KVDemand(**dict([_field(_FIELDS[kind].demand, wanted)]))
    return base_prefix_cache.EvictParams(**dict([_field(_FIELDS[kind].shortfall, wanted - free)]))


def _read(message: Any, name: str) -> int:
    name, _ = _field(name, 0)
    value = getattr(message, name)
    return int(value.get(window_name(), 0) if isinstance(value, Mapping) else value)


def _field(name: str, amount: int) -> tuple[str, Any]:
    if not name.startswith("window"):
        return name, amount
    if window_name() is None:
        return name.replace("window", "swa"), amount
    return name, {window_name(): amount}


@cache
def window_name() -> str | None:
    """Newer releases can have several window pools, and name each."""
    from sglang.srt.mem_cache.base_swa_memory_pool import BaseSWAKVPool

    return getattr(BaseSWAKVPool, "WINDOW_SUB_POOL", None)


def window_budget(adder: Any) -> int:
    """The slots of the window pool that the batch has yet to claim."""
    budget = adder.memory_budget
    return int(budget.remaining_window_tokens if window_name() else budget.remaining_swa)


def window_start(row: Any) -> int:
    """Where the window entries that the request owns begin."""
    return int(row.get_evicted_seqlen(_window_key()))


def set_window_start(row: Any, position: int) -> None:
    row.set_evicted_seqlen(_window_key(), position)


def _window_key() -> Any:
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    return window_name() or ComponentType.SWA


def keep_windows_in_first_chunks(backend: Any) -> None:
    """SGLang 0.5's FlashInfer backend drops the sliding window in a batch that has no prefix.

    Its paged path does not, so a model with windows takes that path for every batch.
    """
    has_windows = getattr(getattr(backend, "dispatch_reason", None), "name", "") == "SLIDING_WINDOW"
    if has_windows and not hasattr(backend, "prefill_wrappers_ragged"):
        backend.use_paged = True


def splits_draft_prefills() -> bool:
    from sglang.srt.speculative import eagle_utils

    return hasattr(eagle_utils, "should_split_prefill_draft_extend")


def insist_on_checkpoint(req: Any) -> None:
    """Newer releases keep an unfinished request's state only where the tree branches."""
    req.mamba_branching_seqlen = req.kv.mamba_last_track_seqlen or req.extend_end
