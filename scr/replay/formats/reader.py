"""The readers have this in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from scr.replay.entry import Entry, Json


class Reader(ABC):
    """For an object that is malformed, `read` raises what Python does, or a `ValueError`."""

    name: str
    in_order = False  # Whether a file has its requests in the order of time.

    @abstractmethod
    def claims(self, value: Json) -> bool: ...

    @abstractmethod
    def read(self, value: Json) -> Iterable[Entry]:
        """Return the requests that are complete now."""

    def finish(self) -> Iterable[Entry]:
        """Return those that were waiting for their replies when the log ended."""
        return ()


def embedded(value: Any) -> Any:
    """Databases and span attributes often hold JSON as a string."""
    return json.loads(value) if isinstance(value, str) and value[:1] in ("[", "{") else value
