"""This adapter is for SGLang 0.5."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any

from scr_sglang.releases.base import Amounts, Release
from scr_sglang.sglang_types import PoolKind

_WANTED = {
    PoolKind.ENTRIES: "num_tokens",
    PoolKind.WINDOWS: "swa_num_tokens",
    PoolKind.STATES: "mamba_num",
}
_EVICTED = {
    PoolKind.ENTRIES: "num_tokens_evicted",
    PoolKind.WINDOWS: "swa_num_tokens_evicted",
    PoolKind.STATES: "mamba_num_evicted",
}


class Release05(Release):
    schedule_policy = "managers.schedule_policy.SchedulePolicy"
    prefill_adder = "managers.schedule_policy.PrefillAdder"
    request_class = "managers.schedule_batch.Req"
    media_types = "managers.schedule_batch"
    held_windows = "session_held_swa_tokens"
    batch_options = MappingProxyType({"enable_overlap": False})
    hashes_image_shapes = splits_draft_prefills = hands_over_reports = False

    def shortfall(self, request: Any, free: Amounts) -> Amounts:
        return {kind: getattr(request, _WANTED[kind]) for kind in free}

    def after_freeing(self, request: Any, freed: Amounts) -> Any:
        short = self.shortfall(request, freed)
        return replace(request, **{_WANTED[k]: max(short[k] - freed[k], 0) for k in freed})

    def room_for(self, kind: PoolKind, wanted: int, free: int) -> Any:
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        return EvictParams(**{_WANTED[kind]: wanted - free})

    def add_evicted(self, result: Any, kind: PoolKind, amount: int) -> int:
        total: int = getattr(result, _EVICTED[kind]) + amount
        setattr(result, _EVICTED[kind], total)
        return total

    def window_budget(self, adder: Any) -> int:
        return int(adder.memory_budget.remaining_swa)

    def window_key(self) -> Any:
        from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

        return ComponentType.SWA

    def rebind_indices(self, runner: Any, forward_batch: Any) -> dict[str, Any]:
        runner.kv_index_translator.bind_own_plan(forward_batch)
        return {"kv_loc_plan": forward_batch.kv_loc_plan, "kv_loc_cols": forward_batch.kv_loc_cols}

    def defers_experts(self, capturer: Any) -> bool:
        from sglang.srt.runtime_context import get_schedule

        return not get_schedule().disable_overlap_schedule

    def mend_backend(self, backend: Any) -> None:
        """FlashInfer drops the sliding window in a batch without a prefix, unless it is paged."""
        if getattr(getattr(backend, "dispatch_reason", None), "name", "") == "SLIDING_WINDOW":
            backend.use_paged = True
