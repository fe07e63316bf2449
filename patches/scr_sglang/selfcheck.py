"""Prove, on this model and this device, that relocation and gaps work. Runs once, at start."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.sampling.sampling_params import SamplingParams

from scr.plan import MAX_MOVES
from scr.spans import Span
from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scr_sglang import compat
from scr_sglang.rope import layer_ropes
from scr_sglang.splice import Splice, cut
from scr_sglang.support import UnsupportedError

logger = logging.getLogger(__name__)

_PROMPT_TOKENS = 96
_SPANS = (Span(5, 5, 24), Span(40, 40, 19), Span(66, 66, 23))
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
        pool = self._runner.token_to_kv_pool
        self._ids = range(pool.start_layer, pool.start_layer + pool.layer_num)
        self._keys = [pool.get_key_buffer(layer) for layer in self._ids]
        self._values = [pool.get_value_buffer(layer) for layer in self._ids]
        dtype = self._keys[0].dtype
        name = str(dtype).removeprefix("torch.")
        if name not in MAX_MOVES:
            raise UnsupportedError(f"a {name} KV cache", "set --kv-cache-dtype auto or fp8_e4m3")
        self._cache.max_moves = MAX_MOVES[name]
        self._rounding = max(torch.finfo(dtype).eps, 4 * torch.finfo(self._runner.dtype).eps)
        vocabulary = scheduler.model_config.vocab_size
        self._prompt = np.random.default_rng(0).integers(0, vocabulary // 2, _PROMPT_TOKENS)

    def rotation(self, scratch: torch.Tensor) -> float:
        """A token that attends only to itself has the same entries anywhere, but for RoPE.

        So its entries at position 1, relocated far away, must be what the model computes there.
        """
        far = min(_FAR, self._scheduler.model_config.context_len - 1)
        # The model's own angles are float32.
        tolerance = self._rounding + far * 2.0**-22 + 1e-5
        with self._prefill(1, _at(far)) as (slots, _):
            keys, values = _read(self._keys, slots), _read(self._values, slots)
        with self._prefill(1, _at(1)) as (slots, _):
            declared = layer_ropes(self._runner.model)
            near = _read(self._keys, slots)
            # Some models build a rotary module for layers that do not use it.
            ropes = [
                Rope() if torch.equal(here, there) else declared.get(layer, Rope())
                for layer, here, there in zip(self._ids, near, keys, strict=True)
            ]
            layers = KVLayers(self._keys, self._values, ropes)
            relocator = TritonRelocator if layers.device.type == "cuda" else TorchRelocator
            self._cache.relocate = relocator(layers)
            self._cache.relocate(Moves(slots, scratch, [1], [far - 1]))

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
        with self._prefill(_PROMPT_TOKENS, lambda batch: None) as (slots, expected):
            self._cache.relocate(Moves(slots, scratch, [_PROMPT_TOKENS], [0]))

        def splice(batch: Any) -> None:
            for buffer in (*self._keys, *self._values):
                poison = torch.full_like(buffer[0], _POISON)
                _bytes(buffer)[batch.out_cache_loc] = _bytes(poison)
            cut(batch, [_SPANS], torch.cat([scratch[s.source : s.source_end] for s in _SPANS]))

        with self._prefill(_PROMPT_TOKENS, splice) as (slots, logits):
            last = self._values[-1:]
            errors = {
                "the logits are": _error(logits, expected),
                "the last layer's values are": _error(*_read(last, slots), *_read(last, scratch)),
            }
        # Kernels sum in another order for other shapes, and rounding grows with depth.
        tolerance = min(max(4 * self._rounding, 1e-3), 0.25)
        for what, error in errors.items():
            if error > tolerance:
                raise SelfCheckError("gap", what, error, tolerance)
        return max(errors.values())

    @contextmanager
    def _prefill(
        self, length: int, change: Callable[[Any], None]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Run the prompt's first tokens, outside the tree. Yields their slots and the logits."""
        params = SamplingParams(temperature=0, max_new_tokens=1)
        params.normalize(None)
        ids = array("q", self._prompt[:length].tolist())
        req = compat.request_class()("scr-self-check", "", ids, params)
        req.init_next_round_input(self._cache)
        req.lock = self._cache.lock(req.last_node)
        req.extend_end = length
        batch = compat.new_batch(self._scheduler, [req])
        batch.prepare_for_extend()
        slots = batch.out_cache_loc.to(torch.int64, copy=True)
        change(batch)
        batch.input_ids = batch.prefill_input_ids_cpu.to(slots.device)
        batch.prefill_input_ids_cpu = None
        # `is_verify` only skips sampling.
        result = self._scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
        yield slots, result.logits_output.next_token_logits.to(torch.float32, copy=True)
        release_kv_cache(req, self._cache, checkpoint=False)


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
