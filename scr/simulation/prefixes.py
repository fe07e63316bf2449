"""Model a prefix cache that holds the last few exact sequences of each live session."""

import bisect
import itertools
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from scr.diff import common_prefix
from scr.sessions.registry import SessionKey
from scr.spans import Tokens


class _Sequence(NamedTuple):
    salt: str
    tokens: bytes
    number: int
    checkpoints: tuple[int, ...]  # Where a hybrid has a state.


class Prefixes:
    def __init__(self, max_sessions: int, per_session: int, hybrid: bool) -> None:
        self._max_sessions, self._per_session, self._hybrid = max_sessions, per_session, hybrid
        self._sorted: list[_Sequence] = []  # A prompt's best match is one of its neighbours.
        self._sessions: OrderedDict[SessionKey, list[_Sequence]] = OrderedDict()
        self._numbers = itertools.count()

    def match(self, key: SessionKey, prompt: Tokens) -> int:
        """The last token is always computed."""
        return max(self._stops(key, prompt[:-1]), default=0)

    def insert(self, key: SessionKey, tokens: Tokens) -> None:
        stops = sorted({*self._stops(key, tokens), len(tokens)}) if self._hybrid else []
        new = _Sequence(key.salt, tokens.tobytes(), next(self._numbers), tuple(stops))
        old = self._sessions.pop(key, [])
        kept = [each for each in old if not new.tokens.startswith(each.tokens)]
        self._sessions[key] = [*kept, new][-self._per_session :]
        bisect.insort(self._sorted, new)
        gone = [each for each in old if each not in self._sessions[key]]
        if len(self._sessions) > self._max_sessions:
            gone += self._sessions.popitem(last=False)[1]
        for each in gone:
            del self._sorted[bisect.bisect_left(self._sorted, each)]

    def _stops(self, key: SessionKey, tokens: Tokens) -> list[int]:
        """Return the lengths at which the cache could hand over."""
        salt, stops = key.salt, []
        place = bisect.bisect_left(self._sorted, (salt, tokens.tobytes()))
        for other in self._sorted[max(place - 1, 0) : place + 1]:
            if other.salt == salt:
                common = common_prefix(np.frombuffer(other.tokens, dtype=np.int64), tokens)
                stops += [n for n in other.checkpoints if n <= common] if self._hybrid else [common]
        return stops
