"""Locate the images in a prompt. Under mRoPE one takes fewer positions than it has tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr.spans import Span


class Image(NamedTuple):
    """Its tokens are `[start, end)`. Its `grid` is how far they reach on each axis of position."""

    start: int
    end: int
    grid: tuple[int, ...]


Images = Sequence[Image]  # In order.


def position(images: Images, index: int) -> int:
    """Return the mRoPE position of the token at `index`.

    In an image, it is off by a fixed amount.
    """
    return index - sum(end - start - max(grid) for start, end, grid in images if end <= index)


def whole(spans: Iterable[Span], images: Images) -> list[Span]:
    """Return each span without the images that it has only a part of. It may be left empty."""
    return [
        span.clip(_around(images, span.target).end, _around(images, span.end).start)
        for span in spans
    ]


def nearer_edge(images: Images, index: int) -> int:
    """Return `index`, or if that would cut an image, its start or its end."""
    start, end, _ = _around(images, index)
    return start if index - start <= end - index else end


def mask(images: Images, length: int) -> NDArray[np.bool_]:
    inside = np.zeros(length, dtype=np.bool_)
    for start, end, _ in images:
        inside[start:end] = True
    return inside


def _around(images: Images, index: int) -> Image:
    return next((each for each in images if each.start < index < each.end), Image(index, index, ()))
