"""Move what SGLang notes for each slot, for RL, along with the slot's entry.

That is the experts that the token was routed to, and the version of the weights. A pass's own
labels are mostly written when its result is processed, which under overlap follows the next
pass's launch. A span's are copied just before: all earlier passes have written by then.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from scr_sglang.memory.transfers import Moved
from scr_sglang.releases import release

_VERSIONS = "kv_weight_version_record"  # A field of the result from SGLang 1.0 on.


@dataclass(slots=True)
class _AfterMoving:
    """This stands in a result for a pass's own labels, and has the two methods that they have."""

    own: Any
    moved: Moved

    def map_device_tensors(self, to_host: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.own.map_device_tensors(to_host)
        self.moved = Moved(*map(to_host, self.moved))

    def finalize(self, **versions: Any) -> None:
        table = versions["tracker"]._slot_version_ids if versions else self.own.host_cache.buffer
        _copy(table, self.moved)
        self.own.finalize(**versions)


def before_pass(moved: Moved) -> None:
    """Without overlap, the pass itself writes its experts, perhaps into a source's slot."""
    capturer = get_global_experts_capturer()
    if capturer and capturer.host_cache and not release.defers_experts(capturer):
        _copy(capturer.host_cache.buffer, moved)


def after_pass(result: Any, moved: Moved) -> None:
    for name in ("routed_experts_output", _VERSIONS):
        if (own := getattr(result, name, None)) is not None:
            setattr(result, name, _AfterMoving(own, moved))


def write(result: Any, scheduler: Any) -> None:
    """Write the labels of a pass whose result SGLang does not process. Nothing may be in flight."""
    if (experts := result.routed_experts_output) is not None:
        experts.map_device_tensors(torch.Tensor.cpu)
        experts.finalize()
    if (versions := getattr(result, _VERSIONS, None)) is not None:
        versions.finalize(tracker=scheduler.kv_weight_version_tracker)


def _copy(table: torch.Tensor, moved: Moved) -> None:
    sources, targets = (slots.to(table.device) for slots in moved)
    table[targets] = table[sources]
