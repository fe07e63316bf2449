"""Make seeded screenshots for Qwen3.5 and 3.6, as tokens that say all about their picture.

So prompts with images are lists of ids like any other, and can be edited and compared.
"""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

_PIXELS = 32  # On each side of a token.
_FIRST_ID = 1 << 62


class Screen(NamedTuple):
    placeholder: int  # The model's token for an image.
    seed: int  # 0 is a blank one.
    rows: int
    columns: int

    @classmethod
    def of(cls, token: int) -> "Screen | None":
        if token < _FIRST_ID:
            return None
        return cls(token >> 42 & 0xFFFFF, token >> 16 & 0x3FFFFFF, token >> 8 & 0xFF, token & 0xFF)

    def picture(self) -> PIL.Image.Image:
        shape = 4 * self.rows, 4 * self.columns, 3
        cells = np.random.default_rng(self.seed).integers(256 if self.seed else 1, size=shape)
        size = _PIXELS * self.columns, _PIXELS * self.rows
        return PIL.Image.fromarray(cells.astype(np.uint8)).resize(
            size, PIL.Image.Resampling.NEAREST
        )


def tokens(config: Any, seed: int, rows: int, columns: int) -> list[int]:
    """Return an image's tokens with the marks around them. `config` is the model's."""
    token = _FIRST_ID | config.image_token_id << 42 | seed % (1 << 26) << 16 | rows << 8 | columns
    return [config.vision_start_token_id, *[token] * (rows * columns), config.vision_end_token_id]


def request_fields(prompt: Sequence[int]) -> dict[str, Any]:
    """Return the fields for `/generate`, which takes one token for each image."""
    if not prompt or not isinstance(prompt[0], int) or max(prompt) < _FIRST_ID:
        return {"input_ids": list(prompt)}
    ids: list[int] = []
    urls = []
    for token, run in groupby(prompt):
        screen = Screen.of(token)
        ids += [screen.placeholder] if screen else run
        urls += [data_url(screen)] if screen else []
    return {"input_ids": ids, "image_data": urls}


@lru_cache(64)
def data_url(screen: Screen) -> str:
    screen.picture().save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
