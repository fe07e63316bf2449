"""Decide when the audit may compute its next chunk."""

import itertools
import math

BUSY_SHARE = 0.01  # Of a busy server's time.
_QUIET_SECONDS = 0.5  # A shorter lull is that between two requests of one agent.
_FIRST_GUESS = 0.1  # Seconds for a chunk.


class Pace:
    """Times are in seconds. The audit earns its time only while it has work."""

    def __init__(self) -> None:
        self.rounds = itertools.count()
        self.wanted = False  # Some rank has an audit, so the scheduler must not sleep.
        self._chunk, self._since, self._busy_at = _FIRST_GUESS, math.inf, -math.inf

    def due(self, now: float, *, busy: bool) -> bool:
        if self._since == math.inf:  # The request that it audits has only just ended.
            self._since = self._busy_at = now
        if busy:
            self._busy_at = now
        earned = (now - self._since) * BUSY_SHARE / (1 - BUSY_SHARE)
        return now - self._busy_at >= _QUIET_SECONDS or earned >= self._chunk

    def ran(self, start: float, end: float) -> None:
        self._chunk, self._since = end - start, end

    def rest(self) -> None:
        self._since, self.wanted = math.inf, False
