"""The registry knows which sessions exist, and ends them.

Nothing here reads a clock or depends on hash order, so tensor-parallel ranks that see the same
requests make the same decisions.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from scr.config import Settings
from scr.pages.eviction import Clock
from scr.records.index import RecordIndex
from scr.records.record import Record
from scr.spans import Tokens

_ACTIVE_SECONDS = 300  # Neither an audit nor a second copy pushes out a session used so recently.
_EXPIRED_AT_ONCE = 1 << 19  # Tokens of records,
_SESSION_TOKENS = 1 << 13  # where each session counts as so many more.


class SessionKey(NamedTuple):
    """Entries pass only between requests that agree on all of this."""

    session_id: str | int  # A number if it was inferred, so that no client can name it.
    cache_salt: str | None = None
    extra_key: str | None = None
    adapter: str | None = None
    api_key: str = ""  # A digest,
    user: str = ""  # and so is this.
    agent: str | None = None  # Of a subagent.

    @property
    def salt(self) -> str:
        """Return what must be the same for requests to share exact prefixes."""
        return ascii((self.cache_salt, self.extra_key, self.adapter))

    @property
    def names(self) -> list[str | int]:
        """Return the ids by which the session can be closed."""
        return [self.session_id, *([f"{self.session_id}/{self.agent}"] if self.agent else [])]


@dataclass(eq=False, slots=True)
class Session:
    """A session holds one conversation's records. Once closed it has none and accepts none."""

    key: SessionKey
    last_used: float
    records: RecordIndex = field(default_factory=RecordIndex)
    version: int = 0  # Rises whenever a plan made from its records may have become wrong.
    closed: bool = False
    # The start of the text that recent edits replaced, and where it stood. If a prompt has such
    # text again, the session `returns` to old records, and none of them is spare any more.
    replaced: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=64), repr=False)
    returns: bool = False
    inherits: bool = True  # Whether, as a subagent, it may borrow its parent's entries.
    shadow: bool = False  # It is served as under stock, and its records hold no real pages.
    arrived: int = 0  # Its latest request, by the clock of uses.


class SessionRegistry:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.closing: list[Callable[[Session], None]] = []  # Each is told of a session that ends.
        self._settings, self._clock = settings, clock
        self._all: OrderedDict[SessionKey, Session] = OrderedDict()  # Least recent first.
        self._new: OrderedDict[SessionKey, Session] = OrderedDict()  # With one request so far.
        self._by_id: dict[str | int, dict[Session, None]] = {}
        self._now = -math.inf

    def __len__(self) -> int:
        return len(self._all)

    def nearest(self, key: SessionKey, prompt: Tokens) -> list[tuple[int, Record]]:
        """Return the records nearest to the prompt, of this session and of its parent."""
        sessions = map(self._all.get, dict.fromkeys([key, key._replace(agent=None)]))
        return [pair for own in filter(None, sessions) for pair in own.records.nearest(prompt)]

    def first_active_use(self) -> int:
        """Return a use before which nothing served a session that has been active lately."""
        since = self._now - _ACTIVE_SECONDS
        recent = takewhile(lambda each: each.last_used >= since, reversed(self._all.values()))
        return min((session.arrived for session in recent), default=self._clock.tick())

    def join(
        self, key: SessionKey, now: float, *, fresh: bool = False, shadow: bool = False
    ) -> Session:
        """Return the session of a request that arrived at `now`. `fresh` replaces an old one.

        A session stays on the side of the `shadow` on which it began.
        """
        self.advance(now)
        for own in (key, key._replace(agent=None)):
            if own in self._all and self._has_expired(self._all[own]):
                self.close(self._all[own])
        known = self._all.get(key)
        for session in list(self._by_id.get(key.names[-1], ())) if fresh else ():
            # Subagents may have borrowed the entries that are to be forgotten.
            if key in (session.key, session.key._replace(agent=None)):
                self.close(session)
        if key not in self._all:
            self._make_room()
            new = Session(key, self._now, inherits=not fresh, shadow=shadow)
            self._all[key] = self._new[key] = new
            for name in key.names:
                self._by_id.setdefault(name, {})[self._all[key]] = None
        if known:
            self._new.pop(key, None)
        self.touch(self._all[key])
        self._all[key].arrived = self._clock.tick()
        return self._all[key]

    def advance(self, now: float) -> None:
        """Set the time, which must be the same on all ranks."""
        self._now = max(self._now, now)

    @property
    def overdue(self) -> bool:
        """Return whether a session has expired and is still held."""
        return bool(self._all) and self._has_expired(_first(self._all))

    def expire(self) -> None:
        """Close as many of the expired sessions as take a few milliseconds."""
        budget = _EXPIRED_AT_ONCE
        while budget > 0 and self.overdue:
            session = _first(self._all)
            budget -= _SESSION_TOKENS + sum(record.length for record in session.records)
            self.close(session)

    def parent(self, session: Session) -> Session | None:
        if session.key.agent is None or session.closed or not session.inherits:
            return None
        return self._all.get(session.key._replace(agent=None))

    def family(self, session: Session) -> list[Session]:
        """Return all sessions with which it may share pages, and itself."""
        return list(self._by_id.get(session.key.session_id, ()))

    def inheritance(self, session: Session, prompt: Tokens) -> list[Record]:
        """Return the parent's records whose approximate part a subagent's prompt continues."""
        parent = self.parent(session)
        nearest = parent.records.nearest(prompt) if parent else []
        return [record for common, record in nearest if record.exact_len < common < len(prompt)]

    def touch(self, session: Session) -> None:
        if not session.closed:
            session.last_used = self._now
            self._all.move_to_end(session.key)

    def close(self, session: Session) -> None:
        key = session.key
        del self._all[key]
        for name in key.names:
            del self._by_id[name][session]
            if not self._by_id[name]:
                del self._by_id[name]
        self._new.pop(key, None)
        session.closed = True
        for tell in self.closing:
            tell(session)

    def end(self, session_id: str, api_key: str = "", user: str = "") -> None:
        """Close the session and its subagents, under every salt and adapter.

        With the digest of an API key or a user, spare the sessions that belong to another.
        """
        for session in list(self._by_id.get(session_id, ())):
            owners = (api_key, session.key.api_key), (user, session.key.user)
            if not any(asker and owner and asker != owner for asker, owner in owners):
                self.close(session)

    def end_all(self) -> None:
        while self._all:
            self.close(_first(self._all))

    def _has_expired(self, session: Session) -> bool:
        return session.last_used < self._now - self._settings.session_ttl

    def _make_room(self) -> None:
        """A stream of new ids can take a quarter of the places, and then pushes out its own."""
        if len(self._all) >= self._settings.max_sessions:
            crowded = 4 * len(self._new) >= self._settings.max_sessions
            self.close(_first(self._new if crowded else self._all))


def _first(sessions: OrderedDict[SessionKey, Session]) -> Session:
    return next(iter(sessions.values()))
