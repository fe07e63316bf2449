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
from scr_sglang.scheduler.selfcheck.probe import NOISE_MARGIN, Probe, SelfCheckError, errors
from scr_sglang.seams import Batch
from scr_sglang.support import UnsupportedError

_FAR = 20_011


def prove_rotation(probe: Probe, scratch: torch.Tensor) -> float:
    """Give the cache its relocators. Returns the largest error."""
    scheduler, token = probe.scheduler, probe.prompt(1)
    far = min(_FAR, scheduler.model_config.context_len - 2)
    with prefill(scheduler, token, _at(far)) as done:
        keys, values = probe.keys(done.slots), probe.values(done.slots)
    with prefill(scheduler, token, _at(1)) as done:
        again = probe.values(done.slots)
    with prefill(scheduler, token, _at(1)) as done:
        noise = errors(probe.values(done.slots), again).flatten().cummax(0).values
        # The model's own angles are float32.
        tolerances = probe.rounding + far * 2.0**-22 + 1e-5 + NOISE_MARGIN * noise

        def move(ropes: list[Rope]) -> torch.Tensor:
            _give_relocators(probe, ropes)
            probe.move(done.slots, scratch, far - 1)
            return errors(probe.keys(scratch), keys).flatten()

        ropes = []
        for pool in probe.pools:
            declared = layer_ropes(pool.runner.model)
            ropes += [declared.get(layer, Rope()) for layer in pool.layers]
        found = move(ropes)
        # Some models build a rotary module for layers that do not use it.
        unturned = errors(probe.keys(done.slots), keys).flatten()
        if (unused := (unturned < found) & (unturned <= tolerances)).any():
            found = move([Rope() if no else rope for no, rope in zip(unused, ropes, strict=True)])

    if (errors(probe.values(scratch), values).flatten() > tolerances).any():
        model = type(probe.runner.model).__name__
        raise UnsupportedError(f"{model}, whose values depend on absolute positions")
    for layer, error, tolerance in zip(
        probe.names, found.tolist(), tolerances.tolist(), strict=True
    ):
        if error > tolerance:
            raise SelfCheckError("rotation", f"{layer}'s keys are", error, tolerance)
    return float(found.max())


def _give_relocators(probe: Probe, ropes: list[Rope]) -> None:
    cache, rest, relocators = probe.cache, iter(ropes), []
    for pool in probe.pools:
        parts: dict[bool, list[tuple[torch.Tensor, torch.Tensor, Rope]]] = {False: [], True: []}
        for sliding, keys, values in zip(pool.sliding, pool.keys, pool.values, strict=True):
            parts[sliding].append((keys, values, next(rest)))
        relocators.append(_relocator(parts[False]))
        if cache.windows and parts[True]:
            cache.windows.relocate = _relocator(parts[True])
    cache.entries.relocators = relocators


def _relocator(parts: list[tuple[torch.Tensor, torch.Tensor, Rope]]) -> Callable[[Moves], None]:
    layers = KVLayers(*zip(*parts, strict=True))
    triton_runs = layers.device.type == "cuda" or knobs.runtime.interpret
    return (TritonRelocator if triton_runs else TorchRelocator)(layers)


def _at(position: int) -> Callable[[Batch], None]:
    def change(batch: Batch) -> None:
        axes = position + np.array([[0], [-1], [1]])  # Under mRoPE, as if it were in an image.
        batch.scr_splice = Splice([[(0, 1)]], np.array([position]), axes=[(0, axes)])

    return change
