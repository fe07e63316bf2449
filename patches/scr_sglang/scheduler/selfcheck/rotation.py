"""A token that attends only to itself has the same entries anywhere, but for RoPE.

So its entries at position 1, relocated far away, must be what the model computes there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton import knobs

from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scr_sglang.forward.splice import Splice
from scr_sglang.scheduler.inline import prefill
from scr_sglang.scheduler.selfcheck.probe import Probe, SelfCheckError, errors, read
from scr_sglang.scheduler.selfcheck.rope import layer_ropes
from scr_sglang.support import UnsupportedError

_FAR = 20_011


def prove_rotation(probe: Probe, scratch: torch.Tensor) -> float:
    """Give the cache its relocator. Returns the largest error."""
    scheduler, token = probe.scheduler, probe.prompt(1)
    far = min(_FAR, scheduler.model_config.context_len - 1)
    # The model's own angles are float32.
    tolerance = probe.rounding + far * 2.0**-22 + 1e-5
    with prefill(scheduler, token, _at(far)) as done:
        keys, values = read(probe.keys, done.slots), read(probe.values, done.slots)
    with prefill(scheduler, token, _at(1)) as done:
        declared, near = layer_ropes(probe.runner.model), read(probe.keys, done.slots)
        # Some models build a rotary module for layers that do not use it.
        ropes = [
            Rope() if torch.equal(here, there) else declared.get(layer, Rope())
            for layer, here, there in zip(probe.layers, near, keys, strict=True)
        ]
        layers = KVLayers(probe.keys, probe.values, ropes)
        triton_runs = layers.device.type == "cuda" or knobs.runtime.interpret
        relocate = (TritonRelocator if triton_runs else TorchRelocator)(layers)
        relocate(Moves(done.slots, scratch, [1], [far - 1]))
    scheduler.tree_cache.relocate = relocate

    if errors(read(probe.values, scratch), values).max() > tolerance:
        model = type(probe.runner.model).__name__
        raise UnsupportedError(f"{model}, whose values depend on absolute positions")
    found: list[float] = errors(read(probe.keys, scratch), keys).flatten().tolist()
    for layer, error in zip(probe.layers, found, strict=True):
        if error > tolerance:
            raise SelfCheckError("rotation", f"layer {layer}'s keys are", error, tolerance)
    return max(found)


def _at(position: int) -> Callable[[Any], None]:
    def change(batch: Any) -> None:
        batch.scr_splice = Splice([[(0, 1)]], np.array([position]))

    return change
