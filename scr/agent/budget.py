"""As every policy's last resort, move what does not fit to the archive, and leave a pointer."""

import json
from bisect import bisect_left

from scr.agent.context import Message, dump
from scr.agent.policies import Room

_FULL = 0.9  # Of the budget, since sizes are estimates.
_TEXTS = ("content", "reasoning_content", "reasoning")


def within_budget(history: list[Message], room: Room) -> list[Message]:
    """Old turns go first, then the middles of the last turn's texts, then the last turn too."""

    def fits(messages: list[Message]) -> bool:
        return room.size(messages) <= _FULL * room.budget

    if fits(history):
        return history
    old, recent = room.split(history)
    if fits([_pointer("overflow-00000"), *recent]):
        return [_pointer(room.archive("overflow", dump(old))), *recent]
    name = room.archive("overflow", dump(history))

    def cut_to(characters: int) -> list[Message]:
        return [_pointer(name), *(_shortened(message, characters, name) for message in recent)]

    lengths = range(len(dump(recent)))
    longest = bisect_left(lengths, True, key=lambda length: not fits(cut_to(length))) - 1
    return cut_to(longest) if longest >= 0 else [_pointer(name)]


def without_middle(text: str, characters: int, name: str) -> str:
    note, half = f"\n[Cut. All of it is in $ARCHIVE/{name}]\n", characters // 2
    if len(text) <= characters + len(note):
        return text
    return text[:half] + note + text[len(text) - half :]


def _pointer(name: str) -> Message:
    return {"role": "user", "content": f"[Earlier turns moved to $ARCHIVE/{name}]"}


def _shortened(message: Message, characters: int, name: str) -> Message:
    short = {k: without_middle(message[k], characters, name) for k in _TEXTS if message.get(k)}
    calls = []
    for call in message.get("tool_calls") or ():
        function = dict(call["function"])
        if (cut := without_middle(function["arguments"], characters, name)) != function[
            "arguments"
        ]:
            function["arguments"] = json.dumps({"cut": cut})
        calls.append({**call, "function": function})
    return {**message, **short, **({"tool_calls": calls} if calls else {})}
