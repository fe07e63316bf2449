"""This adapter is for SGLang 1.0.

An eviction request there is an `EvictParams`, which names what is lacking, or a `KVDemand`, which
names all that an allocation will take. Both list window pools by name.
"""

import copy
from dataclasses import is_dataclass
from types import MappingProxyType
from typing import Any

from scr_sglang.releases.base import Amounts, Release
from scr_sglang.sglang_types import PoolKind

_WINDOW = "swa"  # The only window pool of the models that are supported.


class Release10(Release):
    schedule_policy = "managers.schedule_policies.planner.SchedulePlanner"
    prefill_adder = "managers.scheduler_components.prefill_admission.PrefillAdder"
    request_class = "managers.req.Req"
    media_types = "managers.req_types"
    held_windows = "session_held_window_tokens"
    batch_options = MappingProxyType({})
    hashes_image_shapes = splits_draft_prefills = hands_over_reports = True

    def shortfall(self, request: Any, free: Amounts) -> Amounts:
        if is_dataclass(request):
            lacking = _lacking(request)
            return {kind: lacking[kind] for kind in free}
        demand = request.full_tokens, request.window_tokens.get(_WINDOW, 0), request.state_slots
        return {kind: demand[kind] - free[kind] for kind in free}

    def after_freeing(self, request: Any, freed: Amounts) -> Any:
        if not is_dataclass(request):
            return request
        lacking = zip(PoolKind, _lacking(request), strict=True)
        entries, windows, states = (max(n - freed.get(kind, 0), 0) for kind, n in lacking)
        rest: Any = copy.copy(request)
        rest.num_tokens, rest.mamba_num = entries, states
        if PoolKind.WINDOWS in freed:
            rest.window_num_tokens = {_WINDOW: windows}
        return rest

    def room_for(self, kind: PoolKind, wanted: int, free: int) -> Any:
        from sglang.srt.mem_cache.unified_radix_cache import KVDemand

        if kind is PoolKind.WINDOWS:
            return KVDemand(window_tokens={_WINDOW: wanted})
        if kind is PoolKind.STATES:
            return KVDemand(state_slots=wanted)
        return KVDemand(full_tokens=wanted)

    def add_evicted(self, result: Any, kind: PoolKind, amount: int) -> int:
        if kind is PoolKind.WINDOWS:
            evicted = result.window_num_tokens_evicted
            evicted[_WINDOW] = evicted.get(_WINDOW, 0) + amount
            return int(evicted[_WINDOW])
        if kind is PoolKind.STATES:
            result.mamba_num_evicted += amount
            return int(result.mamba_num_evicted)
        result.num_tokens_evicted += amount
        return int(result.num_tokens_evicted)

    def window_budget(self, adder: Any) -> int:
        return int(adder.memory_budget.remaining_window_tokens)

    def window_key(self) -> Any:
        return _WINDOW

    def rebind_indices(self, runner: Any, forward_batch: Any) -> dict[str, Any]:
        runner.runner_ids.bind_own_plan(forward_batch)
        return {name: getattr(forward_batch, name) for name in ("iteration_ids", "iteration_cols")}

    def defers_experts(self, capturer: Any) -> bool:
        return bool(capturer.no_copy_to_cpu)

    def drop_messages(self, request: Any, dropped: set[int]) -> None:
        joined = request._joined_assistant_indices - dropped
        renumbered = (index - sum(gone < index for gone in dropped) for index in joined)
        request._joined_assistant_indices = frozenset(renumbered)

    def keeps_unfinished_states(self, component: Any) -> bool:
        return bool(component.checkpoints_level >= 3)

    def whole_logits(self, output: Any, rows: slice) -> Any:
        logits, layout = output.next_token_logits[rows], output.next_token_logits_layout
        return logits if layout is None else layout.to_full(logits)

    def attends_both_ways(self, req: Any) -> bool:
        return bool(req.bidir_prefix_len >= 0)


def _lacking(params: Any) -> tuple[int, int, int]:
    """Return an `EvictParams`' amounts in the order of `PoolKind`."""
    return params.num_tokens, params.window_num_tokens.get(_WINDOW, 0), params.mamba_num
