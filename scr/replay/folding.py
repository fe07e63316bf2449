"""Account for the tools, calls and results that a chat template drops.

A server with that template would drop them too. But if they are much of a log, it was written for
another model, and counts without them would mislead. They are then folded into the messages' text.
"""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice

from scr.replay.entry import Entry, Json
from scr.replay.formats.chat import tool, tool_call

Render = Callable[[list[Json], list[Json] | None], str | None]  # `None` if it refuses.

_SAMPLE, _MUCH = 100, 0.1  # Requests, and a share of their text.
_ID = "abcdef123"  # Mistral's templates want nine characters.
_PROBE: list[Json] = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [tool_call(_ID, "<call>", {"a": 1})]},
    {"role": "tool", "tool_call_id": _ID, "name": "f", "content": "<result>"},
]
_PROBE_TOOLS = [tool("<tool>", "Does it.", {"type": "object", "properties": {}})]


class Folding:
    def __init__(self, render: Render, count: Callable[[str], int]) -> None:
        """`count` returns a text's tokens. A template that refuses the probe drops nothing."""
        alone, whole = render(_PROBE[:1], _PROBE_TOOLS), render(_PROBE, _PROBE_TOOLS)
        self._tools = alone is not None and "<tool>" not in alone
        self._calls, self._results = (
            whole and mark not in whole for mark in ("<call>", "<result>")
        )
        self._count = lru_cache(4096)(count)
        self.on = False
        self._dropped = self._shown = 0  # Tokens.

    def decide(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Go by the log's first requests, and return all of them."""
        first = list(islice(entries, _SAMPLE))
        dropped = sum(len(text) for entry in first for text in self._texts(entry.body))
        messages = (message for entry in first for message in entry.body.get("messages", ()))
        self.on = dropped > _MUCH * sum(len(message["content"]) for message in messages)
        return chain(first, entries)

    def apply(self, messages: list[Json], tools: list[Json] | None) -> list[Json]:
        if not self.on:
            return messages
        folded = [
            _followed(each, self._calls_of(each))
            | ({"role": "user"} if self._is_lost(each) else {})
            for each in messages
        ]
        if self._tools and tools:
            system = folded.pop(0) if folded[0]["role"] == "system" else {"role": "system"}
            folded.insert(0, _followed(system, _lines(tools)))
        return folded

    def count(self, entry: Entry, prompt_tokens: int) -> None:
        dropped = sum(map(self._count, self._texts(entry.body)))
        self._dropped += dropped
        self._shown += prompt_tokens - dropped * self.on

    def warnings(self) -> Iterator[str]:
        if dropped := self._dropped:
            done = "counted as JSON text" if self.on else "left out, as its server would"
            yield (
                f"the chat template drops tools or their calls: {dropped:,} tokens, or "
                f"{dropped / (dropped + self._shown):.0%} of the prompts. They are {done}. "
                "--model should name the model that you serve"
            )

    def _texts(self, body: Json) -> Iterator[str]:
        yield from _lines(body.get("tools")) if self._tools and "messages" in body else ()
        for message in body.get("messages", ()):
            yield from [message["content"]] if self._is_lost(message) else self._calls_of(message)

    def _calls_of(self, message: Json) -> list[str]:
        return _lines(message.get("tool_calls")) if self._calls else []

    def _is_lost(self, message: Json) -> bool:
        return bool(self._results) and message["role"] == "tool"


def _lines(items: object) -> list[str]:
    """Return tools or calls as JSON, without their ids."""
    given = items if isinstance(items, list) else ()
    bare = (each.get("function", each) if isinstance(each, dict) else each for each in given)
    return [json.dumps(each, ensure_ascii=False) for each in bare]


def _followed(message: Json, lines: list[str]) -> Json:
    return {**message, "content": "\n".join(filter(None, [message.get("content"), *lines]))}
