"""A token that attends only to itself has the same entries anywhere, but for RoPE.

So its entries at position 1, relocated far away, must be what the model computes there.
"""

from collections.abc import Callable

import numpy as np
import torch
from triton import knobs

from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scr_sglang.forward.splice import Splice
from scr_sglang.rope import layer_ropes
from scr_sglang.scheduler.inline import prefill
from scr_sglang.scheduler.selfcheck.probe import NOISE_MARGIN, Probe, SelfCheckError, errors, read
from scr_sglang.seams import Batch
from scr_sglang.support import UnsupportedError

_FAR = 20_011


def prove_rotation(probe: Probe, scratch: torch.Tensor) -> float:
    """Give the cache its relocator. Returns the largest error."""
    scheduler, token = probe.scheduler, probe.prompt(1)
    far = min(_FAR, scheduler.model_config.context_len - 1)
    with prefill(scheduler, token, _at(far)) as done:
        keys, values = read(probe.keys, done.slots), read(probe.values, done.slots)
    with prefill(scheduler, token, _at(1)) as done:
        again = read(probe.values, done.slots)
    with prefill(scheduler, token, _at(1)) as done:
        noise = errors(read(probe.values, done.slots), again).flatten().cummax(0).values
        # The model's own angles are float32.
        tolerances = probe.rounding + far * 2.0**-22 + 1e-5 + NOISE_MARGIN * noise

        def move(ropes: list[Rope]) -> torch.Tensor:
            layers = KVLayers(probe.keys, probe.values, ropes)
            triton_runs = layers.device.type == "cuda" or knobs.runtime.interpret
            probe.cache.entries.relocate = (TritonRelocator if triton_runs else TorchRelocator)(
                layers
            )
            probe.cache.entries.relocate(Moves(done.slots, scratch, [1], [far - 1]))
            return errors(read(probe.keys, scratch), keys).flatten()

        declared = layer_ropes(probe.runner.model)
        ropes = [declared.get(layer, Rope()) for layer in probe.layers]
        found = move(ropes)
        # Some models build a rotary module for layers that do not use it.
        unturned = errors(read(probe.keys, done.slots), keys).flatten()
        if (unused := (unturned < found) & (unturned <= tolerances)).any():
            found = move([Rope() if no else rope for no, rope in zip(unused, ropes, strict=True)])

    if (errors(read(probe.values, scratch), values).flatten() > tolerances).any():
        model = type(probe.runner.model).__name__
        raise UnsupportedError(f"{model}, whose values depend on absolute positions")
    for layer, error, tolerance in zip(
        probe.layers, found.tolist(), tolerances.tolist(), strict=True
    ):
        if error > tolerance:
            raise SelfCheckError("rotation", f"layer {layer}'s keys are", error, tolerance)
    return float(found.max())


def _at(position: int) -> Callable[[Batch], None]:
    def change(batch: Batch) -> None:
        batch.scr_splice = Splice([[(0, 1)]], np.array([position]))

    return change
