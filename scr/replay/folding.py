"""Write tools, calls and results into messages, where a chat template would drop them."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from scr.replay.entry import Json
from scr.replay.formats.chat import tool, tool_call

Render = Callable[[list[Json], list[Json] | None], str | None]  # `None` if it refuses.

_ID = "abcdef123"  # Mistral's templates want nine characters.
_PROBE: list[Json] = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [tool_call(_ID, "<call>", {"a": 1})]},
    {"role": "tool", "tool_call_id": _ID, "name": "f", "content": "<result>"},
]
_PROBE_TOOLS = [tool("<tool>", "Does it.", {"type": "object", "properties": {}})]


@dataclass(frozen=True, slots=True)
class Folding:
    """Each field says whether the template drops that."""

    tools: bool = False
    calls: bool = False
    results: bool = False

    @classmethod
    def of(cls, render: Render) -> "Folding":
        """A template that refuses the probe drops nothing unnoticed."""
        texts = render(_PROBE[:1], _PROBE_TOOLS), *[render(_PROBE, _PROBE_TOOLS)] * 2
        marks = "<tool>", "<call>", "<result>"
        pairs = zip(marks, texts, strict=True)
        return cls(*(text is not None and mark not in text for mark, text in pairs))

    def apply(self, messages: list[Json], tools: list[Json] | None) -> list[Json]:
        folded = list(map(self._message, messages))
        if self.tools and tools:
            system = folded.pop(0) if folded[0]["role"] == "system" else {"role": "system"}
            folded.insert(0, _followed(system, tools))
        return folded

    def _message(self, message: Json) -> Json:
        if self.calls and (calls := message.get("tool_calls")):
            return _followed(message, [call["function"] for call in calls])
        return (
            {**message, "role": "user"} if self.results and message["role"] == "tool" else message
        )


def _followed(message: Json, values: list[Json]) -> Json:
    lines = [message.get("content"), *(json.dumps(each, ensure_ascii=False) for each in values)]
    return {**message, "content": "\n".join(filter(None, lines))}
