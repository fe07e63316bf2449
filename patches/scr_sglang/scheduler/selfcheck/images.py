"""Put two images into the gap check's prompt: one in a gap, and one in a span."""

import importlib
from typing import Any

import torch

from scr.spans import Tokens
from scr_sglang.releases import release
from scr_sglang.sglang_types import Req, Runner

_types = importlib.import_module(f"sglang.srt.{release.media_types}")
_STARTS, _ROWS, _COLUMNS = (26, 43), 3, 4
_TOKENS = _ROWS * _COLUMNS


class TestCard:
    """Their embeddings are given, since the plugin changes nothing within the encoder."""

    def __init__(self, runner: Runner, prompt: Tokens) -> None:
        model: Any = runner.model
        width = model.model.config.hidden_size * (1 + len(model.deepstack_visual_indexes))
        seeded = torch.Generator("cpu").manual_seed(0)
        embeddings = torch.randn(len(_STARTS), _TOKENS, width, generator=seeded, device="cpu") / 50
        self.prompt, self._items = prompt.copy(), []
        self._positions = torch.arange(len(prompt), device="cpu").repeat(3, 1)
        for start, own in zip(_STARTS, embeddings, strict=True):
            end = start + _TOKENS
            item = _types.MultimodalDataItem(modality=_types.Modality.IMAGE)
            item.offsets = [(start, end - 1)]
            item.precomputed_embeddings = own.to(runner.device, runner.dtype)
            item.set_hash(start)
            self._items.append(item)
            self.prompt[start:end] = item.padding_sequence(_TOKENS)
            cells = torch.arange(_TOKENS, device="cpu")
            axes = torch.stack([0 * cells, cells // _COLUMNS, cells % _COLUMNS])
            self._positions[:, start:end] = self._positions[0, start] + axes
            self._positions[:, end:] -= _TOKENS - _COLUMNS

    def attach(self, req: Req) -> None:
        req.multimodal_inputs = _types.MultimodalInputs(mm_items=self._items)
        req.multimodal_inputs.mrope_positions = self._positions
