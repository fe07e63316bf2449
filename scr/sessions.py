"""Which sessions exist.

Nothing here reads a clock or depends on hash order, so tensor-parallel ranks that see the same
requests make the same decisions.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from scr.config import Settings
from scr.lookup import Records


class SessionKey(NamedTuple):
    """Entries pass only between requests that agree on all of this."""

    session_id: str | int  # A number if it was inferred, so that no client can name it.
    cache_salt: str | None = None
    extra_key: str | None = None
    adapter: str | None = None


@dataclass(eq=False, slots=True)
class Session:
    """One generation of a session. Once closed it has no records and accepts none."""

    key: SessionKey
    last_used: float
    records: Records = field(default_factory=Records)
    version: int = 0  # Rises whenever a plan made from its records may have become wrong.
    closed: bool = False
    # The start of the text that recent edits replaced, and where it stood. If a prompt has such
    # text again, the session `returns` to old records, and none of them is spare any more.
    replaced: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=64))
    returns: bool = False


class Sessions:
    def __init__(self, settings: Settings, closing: Callable[[Session], None]) -> None:
        self._settings, self._closing = settings, closing
        self._all: OrderedDict[SessionKey, Session] = OrderedDict()  # Least recent first.
        self._new: OrderedDict[SessionKey, Session] = OrderedDict()  # With one request so far.
        self._by_id: dict[str | int, dict[Session, None]] = {}
        self._now = -math.inf

    def __len__(self) -> int:
        return len(self._all)

    def join(self, key: SessionKey, now: float, *, fresh: bool = False) -> Session:
        """The session of a request that arrived at `now`; a new generation if `fresh`."""
        self._now = max(self._now, now)
        deadline = self._now - self._settings.session_ttl
        while self._all and _first(self._all).last_used < deadline:
            self.close(_first(self._all))
        known = self._all.get(key)
        if known and fresh:
            self.close(known)
        if key not in self._all:
            self._make_room()
            self._all[key] = self._new[key] = Session(key, self._now)
            self._by_id.setdefault(key.session_id, {})[self._all[key]] = None
        if known:
            self._new.pop(key, None)
        self.touch(self._all[key])
        return self._all[key]

    def touch(self, session: Session) -> None:
        session.last_used = self._now
        self._all.move_to_end(session.key)

    def close(self, session: Session) -> None:
        key = session.key
        del self._all[key], self._by_id[key.session_id][session]
        if not self._by_id[key.session_id]:
            del self._by_id[key.session_id]
        self._new.pop(key, None)
        session.closed = True
        self._closing(session)

    def end(self, session_id: str) -> None:
        """Close the session under every salt and adapter."""
        for session in list(self._by_id.get(session_id, ())):
            self.close(session)

    def end_all(self) -> None:
        while self._all:
            self.close(_first(self._all))

    def _make_room(self) -> None:
        """A stream of new ids can take a quarter of the places, and then pushes out its own."""
        if len(self._all) >= self._settings.max_sessions:
            crowded = 4 * len(self._new) >= self._settings.max_sessions
            self.close(_first(self._new if crowded else self._all))


def _first(sessions: OrderedDict[SessionKey, Session]) -> Session:
    return next(iter(sessions.values()))
