"""Read when a request was sent and how many tokens its prompt had, however a log writes those."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from scr.replay.entry import Notes

_TIMES = ("timestamp", "time", "ts", "startTime", "start_time", "startTimeUnixNano", "created_at")
_FAR_FUTURE = 1e11  # In seconds. A larger number is in a smaller unit.
# Anthropic's and pi's counts leave out what came from a cache.
_PARTS = (
    ("prompt_tokens",),
    ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    ("input", "cacheRead", "cacheWrite"),
)


def time_of(notes: Notes, *values: Mapping[str, Any]) -> float | None:
    """Return the first time that the objects have, in seconds since 1970."""
    found = (value.get(key) for value in values for key in (*_TIMES, "created"))
    if (given := next(filter(None, found), None)) is None:
        return None
    with suppress(ValueError, TypeError, OverflowError):
        number = float(given)
        return next(number / 1e3**n for n in range(4) if number / 1e3**n < _FAR_FUTURE or n == 3)
    with suppress(ValueError, TypeError, OverflowError):
        return datetime.fromisoformat(given).timestamp()
    notes.add("its time is neither ISO 8601 nor a Unix time, so it stays after the line before")
    return None


def prompt_tokens(usage: object) -> int | None:
    if not isinstance(usage, Mapping):
        return None
    counts = (sum(_count(usage.get(key)) for key in keys) for keys in _PARTS)
    return next(filter(None, counts), None)


def _count(value: Any) -> int:
    """A database's export may have a number as text."""
    with suppress(ValueError, TypeError, OverflowError):
        return max(int(value), 0)
    return 0
