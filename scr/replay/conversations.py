"""Tell which conversation a logged request without a session id belongs to."""

import hashlib
import json
from collections import Counter, OrderedDict
from typing import Any

_MAX_HOLDERS = 8  # A message that more conversations hold, such as "Hi", tells nothing.


class Conversations:
    """A request continues the conversation of whose last request it keeps the most messages."""

    def __init__(self, limit: int) -> None:
        self._limit, self._count = limit, 0
        self._last: OrderedDict[int, set[bytes]] = OrderedDict()
        self._holders: dict[bytes, set[int]] = {}

    def assign(self, messages: list[dict[str, Any]], reply: dict[str, Any] | None) -> int:
        own = {_digest(m) for m in messages if m["role"] not in ("system", "developer")}
        holders = (self._holders.get(digest, set()) for digest in own)
        votes = Counter(n for numbers in holders if len(numbers) <= _MAX_HOLDERS for n in numbers)
        if votes and any(message["role"] == "assistant" for message in messages):
            # Of two that share as much, one that holds nothing else is the likelier.
            number = max(votes, key=lambda n: (votes[n], -len(self._last[n]), n))
            self._forget(number)
        else:
            number = self._count = self._count + 1
        self._last[number] = own | ({_digest(reply)} if reply else set())
        for digest in self._last[number]:
            self._holders.setdefault(digest, set()).add(number)
        if len(self._last) > self._limit:
            self._forget(next(iter(self._last)))
        return number

    def _forget(self, number: int) -> None:
        for digest in self._last.pop(number):
            self._holders[digest].remove(number)
            if not self._holders[digest]:
                del self._holders[digest]


def _digest(message: dict[str, Any]) -> bytes:
    text = json.dumps([message.get("content") or "", message.get("tool_calls")], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
