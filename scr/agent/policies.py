"""A policy decides who makes room in the context, and how."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from scr.agent.context import Message, dump, turn_starts
from scr.agent.entropy import ProxyEntropy


@dataclass(frozen=True, slots=True)
class Room:
    """A policy may use these means."""

    budget: int
    size: Callable[[list[Message]], int]  # Estimated tokens of the request for a history.
    ask: Callable[[str, str], str]  # The model's answer to an instruction and a text.
    archive: Callable[[str, str], str]  # Keeps a text of some kind, and returns its id.

    def crowded(self, history: list[Message]) -> bool:
        return self.size(history) > 0.7 * self.budget

    def split(self, history: list[Message]) -> tuple[list[Message], list[Message]]:
        """Return old turns, and recent ones that fill at most half of the budget.

        The last reply and all after it, which the model has yet to see, are always recent.
        """
        last = max((i for i, m in enumerate(history) if m["role"] == "assistant"), default=0)
        cuts = [cut for cut in turn_starts(history) if cut < last]
        first = bisect_left(cuts, True, key=lambda cut: self.size(history[cut:]) <= self.budget / 2)
        cut = [*cuts, last][first]
        return history[:cut], history[cut:]


class Policy(Protocol):
    instructions: str  # Added to the system prompt.

    def make_room(self, history: list[Message], room: Room) -> list[Message]:
        """Make room before a request, without changing the messages that are given."""


class ModelEdits:
    instructions = (
        "Keeping the context small is your job. When it fills, rewrite $CONTEXT: delete what is "
        "done with, and put short notes in its place."
    )

    def make_room(self, history: list[Message], room: Room) -> list[Message]:
        return history


class Summary:
    instructions = "When the context fills, a summary replaces its old turns."

    def make_room(self, history: list[Message], room: Room) -> list[Message]:
        old, recent = room.split(history) if room.crowded(history) else ([], history)
        if len(old) < 2:
            return history
        request = "Summarise these turns in brief. Keep every fact that later work may need."
        summary = room.ask(request, dump(old))
        return [{"role": "user", "content": f"[Summary of earlier turns]\n{summary}"}, *recent]


class Keeper:
    instructions = "When the context fills, old turns become a note. $ARCHIVE keeps the originals."
    _HEAD = "[Note on earlier turns]\n"
    _REQUEST = (
        'Write a short note on these turns, as JSON: {"rules": [each standing instruction, word '
        'for word], "state": "what is known and done", "open_questions": [...]}'
    )

    def make_room(self, history: list[Message], room: Room) -> list[Message]:
        old, recent = room.split(history) if room.crowded(history) else ([], history)
        if len(old) < 2:
            return history
        note = _as_note(room.ask(self._REQUEST, dump(old)))
        # Rules are carried over here, so that no later note can lose or reword one.
        texts = (message["content"] for message in old if message["role"] == "user")
        earlier = [_as_note(text)["rules"] for text in texts if text.startswith(self._HEAD)]
        note["rules"] = list(dict.fromkeys(r for rules in (*earlier, note["rules"]) for r in rules))
        note["originals"] = [f"$ARCHIVE/{room.archive('turns', dump(old))}"]
        text = self._HEAD + json.dumps(note, ensure_ascii=False)
        return [{"role": "user", "content": text}, *recent]


class PruneReasoning:
    instructions = "When the context fills, your most predictable reasoning is dropped."

    def __init__(self, entropy: Callable[[str], float] | None = None) -> None:
        self._entropy = entropy or ProxyEntropy()

    def make_room(self, history: list[Message], room: Room) -> list[Message]:
        if not room.crowded(history):
            return history
        # Endpoints may insist on the reasoning of the last reply.
        replies = [i for i, message in enumerate(history) if message["role"] == "assistant"][:-1]
        parts = {index: _without_reasoning(history[index]) for index in replies}
        scored = sorted((self._entropy(text), i) for i, (text, _) in parts.items() if text)

        def without(count: int) -> list[Message]:
            dropped = {index: parts[index][1] for _, index in scored[:count]}
            return [dropped.get(index, message) for index, message in enumerate(history)]

        counts = range(len(scored))
        return without(
            bisect_left(counts, True, key=lambda n: room.size(without(n)) <= room.budget / 2)
        )


POLICIES: dict[str, Callable[[], Policy]] = {
    "clm": ModelEdits,
    "summary": Summary,
    "keeper": Keeper,
    "prune-reasoning": PruneReasoning,
}


def _as_note(text: str) -> dict[str, list[str]]:
    """Return a note's three parts, each as a list. Text that is no such JSON is all state."""
    fields: dict[str, Any] = {"state": text}
    with suppress(ValueError, RecursionError):
        fields = json.loads(text[text.index("{") : text.rindex("}") + 1])
    parts = {key: fields.get(key) or [] for key in ("rules", "state", "open_questions")}
    return {k: [str(x) for x in (v if isinstance(v, list) else [v])] for k, v in parts.items()}


def _without_reasoning(message: Message) -> tuple[str, Message]:
    rest = dict(message)
    text = "".join(rest.pop(key, None) or "" for key in ("reasoning_content", "reasoning"))
    if block := re.match(r"\s*<think>(.*?)</think>\s*", rest.get("content") or "", re.DOTALL):
        text, rest["content"] = text + block[1], rest["content"][block.end() :]
    return text, rest
