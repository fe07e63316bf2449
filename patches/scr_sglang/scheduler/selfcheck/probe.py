"""Give the self-checks a prompt, the pool's entries, and a measure of how far two differ."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from scr.planning.plan import MAX_MOVES
from scr.spans import Tokens
from scr_kernels import Moves
from scr_sglang.capabilities import Relocators
from scr_sglang.forward.draft import draft_runner
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.states import States
from scr_sglang.memory.windows import Windows
from scr_sglang.profile import loaded
from scr_sglang.sglang_types import PoolKind, Runner
from scr_sglang.support import UnsupportedError

NOISE_MARGIN = 4  # A tolerance, in multiples of the noise that was measured.
_POISON = 100.0
_FLAGS = "--attention-backend or --kv-cache-dtype"


class SelfCheckError(RuntimeError):
    def __init__(self, check: str, what: str, error: float, tolerance: float) -> None:
        self.finding = f"{what} off by {error:.3g} (relative; {tolerance:.3g} is allowed)"
        # Keys are rotated before any attention backend sees them.
        others = "Serve" if check == "rotation" else f"Try another {_FLAGS}, or serve"
        super().__init__(
            f"Suffix Cache Reuse failed its {check} self-check: {self.finding}. "
            f"{others} this model without Suffix Cache Reuse."
        )


class ModelEntries:
    """Per attention layer, `keys` is the part of an entry that may rotate and `values` the rest."""

    def __init__(self, runner: Runner) -> None:
        self.runner, pool = runner, runner.token_to_kv_pool
        kinds = getattr(pool, "layers_mapping", {})  # Only a pool with a part for windows has it.
        own = getattr(pool, "full_attention_layer_id_mapping", kinds or None)
        self.layers = sorted(
            range(pool.start_layer, pool.start_layer + pool.layer_num) if own is None else own
        )
        self.profile = loaded(runner)
        self.layers = sorted(self.profile.ropes.keys() & self.layers) or self.layers
        if not self.layers:
            raise UnsupportedError("a pipeline stage without attention", "lower --pp-size")
        self.sliding: list[bool] = [kinds.get(layer, (0, False))[1] for layer in self.layers]
        entries = [pool.get_key_buffer(layer) for layer in self.layers]
        if latent := getattr(pool, "kv_lora_rank", None):
            self.keys = [entry[..., latent:] for entry in entries]
            self.values = [entry[..., :latent] for entry in entries]
        else:
            self.keys = entries
            self.values = [pool.get_value_buffer(layer) for layer in self.layers]
        self.dtype = str(entries[0].dtype).removeprefix("torch.")
        if self.dtype not in MAX_MOVES:
            way_out = "set --kv-cache-dtype auto or fp8_e4m3"
            raise UnsupportedError(f"a {self.dtype} KV cache", way_out)
        eps = torch.finfo(entries[0].dtype).eps
        self.rounding: float = max(eps, 4 * torch.finfo(runner.dtype).eps)


class Scratch(NamedTuple):
    """These slots hold a prompt's entries between passes, and `state` a hybrid's state."""

    slots: torch.Tensor
    state: Any


@dataclass(frozen=True, slots=True)
class EntryMover:
    """It moves entries in every pool with the relocators that the server will use."""

    relocators: Relocators
    windows: Windows | None
    max_moves: int
    anchor_tokens: int = 0

    def move(
        self, sources: torch.Tensor, targets: torch.Tensor, shift: int = 0, **how: Any
    ) -> None:
        """`how` has further fields of `Moves`."""
        for relocate in self.relocators[PoolKind.ENTRIES]:
            relocate(Moves(sources, targets, [len(sources)], [shift], **how))
        self.move_windows(sources, targets, shift, **how)

    def move_windows(
        self, sources: torch.Tensor, targets: torch.Tensor, shift: int = 0, **how: Any
    ) -> None:
        if self.windows:
            slots = self.windows.translate(sources), self.windows.translate(targets)
            for relocate in self.relocators[PoolKind.WINDOWS]:
                relocate(Moves(*slots, [len(sources)], [shift], **how))


class Probe:
    """A probe reads the entries of the target's layers, followed by a draft's."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.cache = cache_of(scheduler)
        self.states, self.windows = self.cache.pool(States), self.cache.pool(Windows)
        self.runner: Runner = scheduler.tp_worker.model_runner
        self.models = [
            ModelEntries(each) for each in (self.runner, draft_runner(scheduler)) if each
        ]
        self.profile = self.models[0].profile
        self._keys = [buffer for model in self.models for buffer in model.keys]
        self._values = [buffer for model in self.models for buffer in model.values]
        self._sliding = [sliding for model in self.models for sliding in model.sliding]
        self.names = [
            f"{whose}layer {layer}"
            for whose, model in zip(("", "the draft's "), self.models, strict=False)
            for layer in model.layers
        ]
        roundings = [model.rounding for model in self.models for _ in model.layers]
        self.rounding = torch.tensor(roundings, device="cpu")

    def prompt(self, length: int) -> Tokens:
        vocabulary = self.scheduler.model_config.vocab_size
        return np.random.default_rng(0).integers(0, vocabulary // 2, length)

    @contextmanager
    def scratch(self, length: int) -> Iterator[Scratch]:
        """Lend slots as a row has them, each with one in a window pool, and a hybrid's state."""
        cache, states = self.cache, self.states
        count = math.ceil(length / cache.page_size) * cache.page_size
        slots = cache.entries.table.allocator.alloc(count).to(torch.int64)
        if self.windows:
            peers = self.windows.table.allocator.alloc(count)
            cache.token_to_kv_pool_allocator.set_full_to_swa_mapping(slots, peers)
        state = states.allocator.alloc(1) if states else None
        try:
            yield Scratch(slots[:length], state)
        finally:
            cache.token_to_kv_pool_allocator.free(slots)
            if states:
                states.allocator.free(state)

    def keys(self, slots: torch.Tensor) -> torch.Tensor:
        """Return `[layers, slots, elements]` in float32 on the host. Zeros pad narrow layers."""
        return _read(self._keys, self._by_layer(slots))

    def values(self, slots: torch.Tensor) -> torch.Tensor:
        return _read(self._values, self._by_layer(slots))

    def poison(self, slots: torch.Tensor) -> None:
        for buffer, own in zip(self._keys + self._values, 2 * self._by_layer(slots), strict=True):
            poison = torch.full(buffer[0].shape, _POISON, device=buffer.device)
            _bytes(buffer)[own] = _bytes(poison.to(buffer.dtype))

    def _by_layer(self, slots: torch.Tensor) -> list[torch.Tensor]:
        mapped = self.windows.translate(slots) if self.windows else slots
        return [mapped if sliding else slots for sliding in self._sliding]


def _read(buffers: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]) -> torch.Tensor:
    pairs = zip(buffers, slots, strict=True)
    layers = [_bytes(buffer)[own].view(buffer.dtype).float().flatten(1) for buffer, own in pairs]
    return pad_sequence([layer.T for layer in layers], batch_first=True).mT.cpu()


def errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the relative error of each vector along the last dimension."""
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return error.nan_to_num(nan=torch.inf)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)  # fp8 tensors cannot be indexed on every device.
