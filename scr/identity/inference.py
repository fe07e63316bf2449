"""`--scr-infer-sessions` gives a session to a request that names none."""

import itertools
from typing import NamedTuple

from cachetools import LRUCache

from scr.identity.replies import ReplyIndex
from scr.sessions.registry import Session, SessionKey, SessionRegistry
from scr.spans import Tokens

MAX_IDS = 1 << 16  # The most tool calls, responses or conversations that an index remembers.
Salts = tuple[str | None, str | None, str | None]  # `cache_salt`, `extra_key` and the adapter.


class Inferred(NamedTuple):
    key: SessionKey
    scope: bytes  # Only requests with the same scope can continue the session.
    has_tools: bool  # Then a tool call's id may prove the session, as well as a reply.


class Inference:
    def __init__(self, sessions: SessionRegistry) -> None:
        self._sessions, self._replies, self._ids = sessions, ReplyIndex(), itertools.count()
        self._conversations: LRUCache[tuple[bytes, int | None], SessionKey] = LRUCache(MAX_IDS)

    def find(self, owner: str, salts: Salts, conversation: int | None, prompt: Tokens) -> Inferred:
        """Return the session that tool calls or an earlier reply prove, or else a new one."""
        scope = ascii((owner, *salts)).encode()
        if (key := self._conversations.get((scope, conversation))) is None:
            found = self._replies.find(scope, prompt)
            key = found.key if found else SessionKey(next(self._ids), *salts)
            if conversation is not None:
                self._conversations[scope, conversation] = key
        return Inferred(key, scope, conversation is not None)

    def learn(
        self, inferred: Inferred, session: Session, tokens: Tokens, prompt_len: int, *, first: bool
    ) -> None:
        """Index a finished reply. End a session whose `first` request nothing could continue."""
        provable = self._replies.add(session, inferred.scope, tokens, prompt_len)
        if first and not (provable or inferred.has_tools or session.closed):
            self._sessions.close(session)
