"""The scheduler's hooks for a model with a sliding-window pool."""

from typing import Any

from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.windows import Windows
from scr_sglang.seams import Req


def before_insertion(component: Any, req: Req, position: int) -> None:
    _windows(component.cache).slide(req, position)


def while_decoding(batch: object, req: Req, position: int, **_: Any) -> None:
    _windows(cache_of(batch)).slide(req, position)


def add_pinned_tokens(tokens: int, observer: Any, *_: Any) -> int:
    return tokens + cache_of(observer).observer.usage()["pinned_window_slots"]


def _windows(cache: ScrCache) -> Windows:
    assert cache.windows is not None
    return cache.windows
