"""Order HiCache's copies with the forward pass, so that the scheduler waits for none.

A copy counts as done from the moment that it is launched, so all ranks agree without a vote.
"""

from collections import deque
from typing import Any

import numpy as np
from sglang.srt.utils import get_device_module

from scr.pages.ledger import Pages


def run_after(controller: Any, event: Any) -> None:
    """Hold back all later passes and loads, on the device, until the event."""
    controller.write_fence_stream.wait_event(event)
    get_device_module().current_stream().wait_event(event)  # Without overlap, passes run on this.


class Flights:
    """These are the copies that may still be reading or writing a ledger's pages."""

    def __init__(self, capacity: int) -> None:
        self._last = np.zeros(capacity, dtype=np.int64)  # Per page: the number of its last copy.
        self._events: deque[Any] = deque()
        self._ended = 0  # Copies.

    def add(self, pages: Pages, event: Any) -> None:
        self._poll()
        self._events.append(event)
        self._last[pages] = self._ended + len(self._events)

    def pending(self, pages: Pages) -> list[Any]:
        """Return the events of the copies that have yet to finish with these pages."""
        self._poll()
        numbers = self._last[pages] if self._events else self._last[:0]
        return [
            self._events[n - self._ended - 1] for n in np.unique(numbers[numbers > self._ended])
        ]

    def _poll(self) -> None:
        while self._events and self._events[0].query():
            self._events.popleft()
            self._ended += 1
