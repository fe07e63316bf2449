"""Tell which of a request's media can be reused, and what the planner must know of them."""

import hashlib
from collections.abc import Callable
from typing import Any

from scr.images import Image


def only_images(media: Any) -> bool:
    return media.mrope_positions is not None and all(
        item.is_image() and len(item.offsets) == 1 for item in media.mm_items
    )


def images_of(req: Any) -> list[Image]:
    if (media := req.multimodal_inputs) is None:
        return []
    places = sorted(item.offsets[0] for item in media.mm_items)
    axes = media.mrope_positions
    return [Image(a, b + 1, tuple((axes[:, b] - axes[:, a] + 1).tolist())) for a, b in places]


def hash_the_shape(original: Callable[[Any], None], item: Any) -> None:
    """SGLang 0.5 hashes an image's patches alone, which a blank one shares with its transpose."""
    given, grid = item.hash, item.model_specific_data.get("image_grid_thw")
    original(item)
    if given is None and grid is not None:
        digest = hashlib.sha256(f"{item.hash} {grid.tolist()}".encode()).digest()
        item.set_hash(int.from_bytes(digest[:8]))
