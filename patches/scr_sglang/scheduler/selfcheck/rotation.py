"""A token that attends only to itself has the same entries anywhere, but for RoPE.

So its entries at position 1, relocated far away, must be what the model computes there.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.radix_attention import RadixAttention

from scr_kernels import Anchor, KVLayers, Moves, Rope, TorchRelocator
from scr_sglang.forward.splice import Splice
from scr_sglang.scheduler.inline import prefill
from scr_sglang.scheduler.selfcheck.movers import make_mover
from scr_sglang.scheduler.selfcheck.probe import (
    NOISE_MARGIN,
    EntryMover,
    Probe,
    SelfCheckError,
    errors,
)
from scr_sglang.sglang_types import Batch
from scr_sglang.support import UnsupportedError

_FAR = 20_011
_NO_SINK = -1e4  # A score that takes no weight.


def prove_rotation(probe: Probe, scratch: torch.Tensor) -> tuple[EntryMover, float]:
    """Return what moves this model's entries rightly, and the largest error that it leaves."""
    scheduler, token = probe.scheduler, probe.prompt(1)
    far = min(_FAR, scheduler.model_config.context_len - 2)
    with _without_sinks(probe):
        with prefill(scheduler, token, _at(far)) as done:
            keys, values = probe.keys(done.slots), probe.values(done.slots)
        with prefill(scheduler, token, _at(1)) as done:
            again = probe.values(done.slots)
        with prefill(scheduler, token, _at(1)) as done:
            noise = errors(probe.values(done.slots), again).flatten().cummax(0).values
            ropes = _best_ropes(probe, probe.keys(done.slots), keys, far - 1)
            mover = make_mover(probe, list(ropes))
            # Each way in which a key can move is on its path: apart, in place, and from an anchor.
            last = mover.anchor_tokens - 1
            saves, reads = ([Anchor(last, way)] if last >= 0 else [] for way in (True, False))
            mover.move(done.slots, scratch, 1 if saves else 0, anchors=saves)
            mover.move(scratch, scratch, far - 1, anchors=reads, overlaps=True)

    # The model's own angles are float32.
    tolerances = probe.rounding + far * 2.0**-22 + 1e-5 + NOISE_MARGIN * noise
    if (errors(probe.values(scratch), values).flatten() > tolerances).any():
        raise UnsupportedError(f"{probe.profile.name}, whose values depend on absolute positions")
    found = errors(probe.keys(scratch), keys).flatten()
    for layer, error, tolerance in zip(
        probe.names, found.tolist(), tolerances.tolist(), strict=True
    ):
        if error > tolerance:
            raise SelfCheckError("rotation", f"{layer}'s keys are", error, tolerance)
    return mover, float(found.max())


@contextmanager
def _without_sinks(probe: Probe) -> Iterator[None]:
    """Beside a sink, a lone token's weight depends on its score, and so on how RoPE rounds.

    In bfloat16 that error grows with depth, until it looks like a model with absolute positions.
    """

    def switch_off(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (sinks := kwargs.get("sinks")) is None:
            return args, kwargs
        return args, {**kwargs, "sinks": torch.full_like(sinks, _NO_SINK)}

    with ExitStack() as hooks:
        for module in (module for model in probe.models for module in model.runner.model.modules()):
            if isinstance(module, RadixAttention):
                hooks.enter_context(module.register_forward_pre_hook(switch_off, with_kwargs=True))
        yield


def _best_ropes(probe: Probe, near: torch.Tensor, far: torch.Tensor, shift: int) -> Iterator[Rope]:
    """Yield, for each layer, the candidate that rotates its `near` key closest to its `far` one."""
    layers = [
        (model.profile.ropes.get(layer, [Rope()]), buffer.shape[1:])
        for model in probe.models
        for layer, buffer in zip(model.layers, model.keys, strict=True)
    ]
    for (ropes, shape), *pair in zip(layers, near, far, strict=True):
        key, expected = (each[0, : shape.numel()] for each in pair)
        fitting = [rope for rope in ropes if 2 * rope.pairs <= shape[-1]]
        rotated = torch.stack([_rotated(key.view(shape), rope, shift) for rope in fitting])
        yield fitting[int(errors(rotated.flatten(1), expected).argmin())]


def _rotated(key: torch.Tensor, rope: Rope, shift: int) -> torch.Tensor:
    """Rotate a key on the host, so that no kernel is compiled for a candidate that loses."""
    keys, slots = torch.stack([key, key]), torch.arange(2, device="cpu")
    moves = Moves(slots[:1], slots[1:], [1], [shift])
    TorchRelocator(KVLayers([keys], [keys.clone()], [rope]))(moves)
    return keys[1]


def _at(position: int) -> Callable[[Batch], None]:
    def change(batch: Batch) -> None:
        axes = position + np.array([[0], [-1], [1]])  # Under mRoPE, as if it were in an image.
        batch.scr_splice = Splice([[(0, 1)]], np.array([position]), axes=[(0, axes)])

    return change
