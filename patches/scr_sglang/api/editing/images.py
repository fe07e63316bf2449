"""Count the tokens that images will take, which a rendered prompt does not show yet."""

import base64
import io
from typing import Any

import PIL.Image

from scr.editing.dialects import Json

_MARKER_TOKENS = 4  # Some processors put these around an image.
_UNSEEN = 1920, 1080  # The size taken for a link, which is not fetched just to be measured.


class ImageTokens:
    def __init__(self, processor: Any) -> None:
        self._count = getattr(processor, "_get_num_multimodal_tokens", None)
        self._known: dict[str, int] = {}

    def __call__(self, message: Json) -> int:
        if self._count is None or not isinstance(parts := message.get("content"), list):
            return 0
        urls = [part["image_url"]["url"] for part in parts if part.get("type") == "image_url"]
        for url in set(urls) - self._known.keys():
            try:
                counted = self._count(image_sizes=[_size(url)[::-1]]).num_image_tokens[0]
            except ValueError:  # The processor refuses the image, and SGLang will say so.
                counted = 0
            self._known[url] = counted + _MARKER_TOKENS
        return sum(self._known[url] for url in urls)


def _size(url: str) -> tuple[int, int]:
    try:
        data = base64.b64decode(url.rpartition(";base64,")[2], validate=True)
        return PIL.Image.open(io.BytesIO(data)).size
    except (ValueError, OSError, PIL.Image.DecompressionBombError):
        return _UNSEEN
