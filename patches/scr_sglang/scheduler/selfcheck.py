"""Prove, on this model and this device, that relocation and gaps work. Runs once, at start."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from scr.plan import MAX_MOVES
from scr.spans import Span
from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scr_sglang.scheduler.inline import prefill
from scr_sglang.scheduler.rope import layer_ropes
from scr_sglang.scheduler.shrink import Splice, cut
from scr_sglang.support import UnsupportedError

logger = logging.getLogger(__name__)

_PROMPT_TOKENS = 96
_SPANS: Sequence[Span] = (Span(5, 5, 24), Span(40, 40, 19), Span(66, 66, 23))
_HYBRID_SPANS, _HYBRID_GAPS = (Span(0, 0, 64),), [(64, 71), (71, 85), (85, 96)]
_FAR = 20_011
_POISON = 100.0


class SelfCheckError(RuntimeError):
    def __init__(self, check: str, what: str, error: float, tolerance: float) -> None:
        super().__init__(
            f"Suffix Cache Reuse failed its {check} self-check: {what} off by {error:.3g} "
            f"(relative; {tolerance:.3g} is allowed). Try another --attention-backend or "
            "--kv-cache-dtype, or serve this model without Suffix Cache Reuse."
        )


def set_up_relocation(scheduler: Any) -> None:
    """Give the cache its relocator, or raise if the model would be served wrongly."""
    check = _SelfCheck(scheduler)
    allocator = scheduler.token_to_kv_pool_allocator
    room = -(-_PROMPT_TOKENS // allocator.page_size) * allocator.page_size
    if allocator.size < 2 * room or scheduler.model_config.context_len <= _PROMPT_TOKENS:
        raise UnsupportedError(
            "so small a pool or context",
            f"give --max-total-tokens and --context-length at least {2 * room}",
        )
    scratch = allocator.alloc(room).to(torch.int64)
    with torch.no_grad():
        rotation = check.rotation(scratch[:1])
        gaps = check.gaps(scratch[:_PROMPT_TOKENS])
    allocator.free(scratch)
    logger.info("Suffix Cache Reuse self-check passed: rotation %.1e, gaps %.1e.", rotation, gaps)


class _SelfCheck:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.tree_cache
        self._runner = scheduler.tp_worker.model_runner
        self._ids, self._keys, self._values = _entries(self._runner.token_to_kv_pool)
        dtype = self._keys[0].dtype
        name = str(dtype).removeprefix("torch.")
        if name not in MAX_MOVES:
            raise UnsupportedError(f"a {name} KV cache", "set --kv-cache-dtype auto or fp8_e4m3")
        self._cache.max_moves = MAX_MOVES[name]
        self._rounding = max(torch.finfo(dtype).eps, 4 * torch.finfo(self._runner.dtype).eps)
        vocabulary = scheduler.model_config.vocab_size
        random = np.random.default_rng(0)
        self._prompt = random.integers(0, vocabulary // 2, _PROMPT_TOKENS, dtype=np.int32)

    def rotation(self, scratch: torch.Tensor) -> float:
        """A token that attends only to itself has the same entries anywhere, but for RoPE.

        So its entries at position 1, relocated far away, must be what the model computes there.
        """
        far = min(_FAR, self._scheduler.model_config.context_len - 1)
        # The model's own angles are float32.
        tolerance = self._rounding + far * 2.0**-22 + 1e-5
        with prefill(self._scheduler, self._prompt[:1], _at(far)) as done:
            keys, values = _read(self._keys, done.slots), _read(self._values, done.slots)
        with prefill(self._scheduler, self._prompt[:1], _at(1)) as done:
            declared = layer_ropes(self._runner.model)
            near = _read(self._keys, done.slots)
            # Some models build a rotary module for layers that do not use it.
            ropes = [
                Rope() if torch.equal(here, there) else declared.get(layer, Rope())
                for layer, here, there in zip(self._ids, near, keys, strict=True)
            ]
            layers = KVLayers(self._keys, self._values, ropes)
            relocator = TritonRelocator if layers.device.type == "cuda" else TorchRelocator
            self._cache.relocate = relocator(layers)
            self._cache.relocate(Moves(done.slots, scratch, [1], [far - 1]))

        if max(map(_error, _read(self._values, scratch), values)) > tolerance:
            model = type(self._runner.model).__name__
            raise UnsupportedError(f"{model}, whose values depend on absolute positions")
        errors = list(map(_error, _read(self._keys, scratch), keys))
        for layer, error in zip(self._ids, errors, strict=True):
            if error > tolerance:
                raise SelfCheckError("rotation", f"layer {layer}'s keys are", error, tolerance)
        return max(errors)

    def gaps(self, scratch: torch.Tensor) -> float:
        """A prompt computed in four gaps, the rest reused, must equal an ordinary prefill."""
        with prefill(self._scheduler, self._prompt) as whole:
            self._cache.relocate(Moves(whole.slots, scratch, [_PROMPT_TOKENS], [0]))
        states, check, spans = self._cache.states, "gap", _SPANS
        if states:
            # Linear layers skip spans, so only a prefix can be reused without changing them.
            check, spans = "gap and state", _HYBRID_SPANS
            snapshot = states.allocator.alloc(1)
            with prefill(self._scheduler, self._prompt[: spans[0].end]) as head:
                states.copy(head.req.kv.mamba_pool_idx.view(1), snapshot)

        def splice(batch: Any) -> None:
            for buffer in (*self._keys, *self._values):
                poison = torch.full(buffer[0].shape, _POISON, device=buffer.device)
                _bytes(buffer)[batch.out_cache_loc] = _bytes(poison.to(buffer.dtype))
            cut(batch, [spans], torch.cat([scratch[s.source : s.source_end] for s in spans]))
            if states:
                batch.scr_splice.gaps = [_HYBRID_GAPS]
                batch.reqs[0].kv.mamba_cow_src_index = snapshot
                batch._collect_deferred_mamba_cow_and_clear(batch.reqs)

        with prefill(self._scheduler, self._prompt, splice) as spliced:
            values = (_read(self._values[-1:], slots)[0] for slots in (spliced.slots, scratch))
            errors = {
                "the logits are": _error(spliced.logits, whole.logits),
                "the last layer's values are": _error(*values),
            }
        if states:
            states.allocator.free(snapshot)
        # Kernels sum in another order for other shapes, and rounding grows with depth.
        tolerance = min(max(4 * self._rounding, 1e-3), 0.25)
        for what, error in errors.items():
            if error > tolerance:
                raise SelfCheckError(check, what, error, tolerance)
        return max(errors.values())


def _entries(pool: Any) -> tuple[list[int], list[torch.Tensor], list[torch.Tensor]]:
    """The attention layers, and per layer the part of an entry that may turn and the rest."""
    layers = list(getattr(pool, "full_attention_layer_id_mapping", ()))
    layers = layers or list(range(pool.start_layer, pool.start_layer + pool.layer_num))
    keys = [pool.get_key_buffer(layer) for layer in layers]
    if latent := getattr(pool, "kv_lora_rank", None):
        return layers, [k[..., latent:] for k in keys], [k[..., :latent] for k in keys]
    return layers, keys, [pool.get_value_buffer(layer) for layer in layers]


def _at(position: int) -> Callable[[Any], None]:
    def change(batch: Any) -> None:
        batch.scr_splice = Splice([[(0, 1)]], np.array([position]), moves=None)

    return change


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)  # fp8 tensors cannot be indexed on every device.


def _read(buffers: Sequence[torch.Tensor], slots: torch.Tensor) -> list[torch.Tensor]:
    return [_bytes(buffer)[slots].view(buffer.dtype).float() for buffer in buffers]


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-12)
    return float(error.nan_to_num(nan=torch.inf))
