"""Give the oracle Transformers' embeddings and positions of a prompt with screenshots."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from transformers import AutoImageProcessor

from scrbench.screens import Screen


class Sight:
    def __init__(self, model: Any, folder: str | Path) -> None:
        self._model, self._processor = model, AutoImageProcessor.from_pretrained(folder)
        self._encoded = cache(self._encode)

    def inputs(self, tokens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `[1, tokens, width]` and `[3, 1, tokens]`. The last image may be cut off."""
        ids: list[int] = []
        features, grids = [], []
        for token, run in groupby(tokens):
            if screen := Screen.of(token):
                own, grid = self._encoded(screen)
                features.append(own)
                grids.append(grid)
            ids += [screen.placeholder] * len(features[-1]) if screen else run
        text = torch.tensor([ids], device=self._model.device)
        embeddings = self._model.get_input_embeddings()(text)
        in_image = torch.zeros_like(text, dtype=torch.bool)
        if features:
            in_image = text == self._model.config.image_token_id
            embeddings[in_image] = torch.cat(features)
        positions, _ = self._model.model.get_rope_index(
            text, in_image.int(), image_grid_thw=torch.cat(grids) if grids else None
        )
        return embeddings[:, : len(tokens)], positions[..., : len(tokens)]

    def _encode(self, screen: Screen) -> tuple[torch.Tensor, torch.Tensor]:
        given = self._processor(images=screen.picture(), return_tensors="pt").to(self._model.device)
        output = self._model.get_image_features(given["pixel_values"], given["image_grid_thw"])
        return output.pooler_output[0], given["image_grid_thw"]
