"""Handle the images in a log. Content is all text, so a mark stands in for each until rendered."""

import base64
import hashlib
import io
import re
import secrets
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from scr.config import InvalidInputError
from scr.images import Image
from scr.spans import Span, Tokens

_SECRET = secrets.token_hex(8)  # So that no text in a log is taken for a mark.
_MARK = re.compile(f" ?(<{_SECRET} \\w+ \\d+ \\d+>) ?")
_FIRST_ID, _SIDE = 1 << 62, 1 << 12  # An image's tokens are its digest and its grid.


def source_of(part: Any) -> str | None:
    """Return the bytes of an image in base64, however a format's part of content holds them."""
    match part:
        case str(text):
            return text.partition(";base64,")[2] if text.startswith("data:") else text
        case {"image_url": inner} | {"url": inner} | {"source": inner} | {"data": inner}:
            return source_of(inner)
    return None


def mark(source: str) -> str | None:
    """Return the image's mark, or `None` if it is a link or a file that is cut short."""
    try:
        data = base64.b64decode(source, validate=True)
        width, height = PIL.Image.open(io.BytesIO(data)).size
    except (ValueError, OSError, PIL.Image.DecompressionBombError):
        return None
    return f"<{_SECRET} {hashlib.sha256(data).hexdigest()[:16]} {width} {height}>"


def parts(text: str) -> Iterator[tuple[str, bool]]:
    """Return stretches of text and marks, in order, and whether each is a mark."""
    return ((part, bool(n % 2)) for n, part in enumerate(_MARK.split(text)) if part)


def images_in(tokens: Tokens) -> list[Image]:
    runs = Span(0, 0, len(tokens)).where(tokens >= _FIRST_ID)
    return [Image(r.target, r.end, divmod(int(tokens[r.target]) % _SIDE**2, _SIDE)) for r in runs]


class Counter:
    """It gives images as many tokens as the model's own processor does."""

    def __init__(self, folder: Path, placeholder: int) -> None:
        self._folder, self._placeholder = folder, placeholder
        self._grid = lru_cache(1024)(self._measure)

    def expand(self, tokens: Tokens, marks: list[str]) -> Tokens:
        places = Span(0, 0, len(tokens)).where(tokens == self._placeholder)
        if len(places) != len(marks):
            raise ValueError(f"it has {len(marks)} images, and its prompt places {len(places)}")
        pieces, done = [], 0
        for place, each in zip(places, marks, strict=True):
            _, digest, width, height = each[:-1].split()
            rows, columns = self._grid(int(width), int(height))
            token = _FIRST_ID + (int(digest, 16) >> 26) * _SIDE**2 + rows * _SIDE + columns
            pieces += [tokens[done : place.target], np.full(rows * columns, token)]
            done = place.end
        return np.concatenate([*pieces, tokens[done:]])

    def readable(self, tokens: Tokens) -> Tokens:
        return np.where(tokens >= _FIRST_ID, self._placeholder, tokens)

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor  # Slow to import, so only for an image.

        try:
            return AutoImageProcessor.from_pretrained(self._folder)
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"--model: its image processor: {error}") from None

    def _measure(self, width: int, height: int) -> tuple[int, int]:
        output = self._processor(images=PIL.Image.new("RGB", (width, height)))
        _, rows, columns = (int(side) for side in output["image_grid_thw"][0])
        return rows // self._processor.merge_size, columns // self._processor.merge_size
