"""Make a model's reply a message that can be stored and sent again, whatever the endpoint made."""

import json
from typing import Any

from scr.agent.context import MalformedError, Message, check_arguments


def is_whole(choice: dict[str, Any], reply: Message) -> bool:
    """Return whether the model ended the reply, with a call or with something to say."""
    said = reply["content"].rpartition("</think>")[2].strip()
    said = "" if said.startswith("<think>") else said
    cut_off = choice.get("finish_reason") in ("length", "content_filter", "abort")
    return not cut_off and bool(said or "tool_calls" in reply)


def sendable(given: Message) -> Message:
    """Return the reply without empty fields, and without what an endpoint would not take back."""
    reply: Message = {"role": "assistant", "content": ""}
    for name in ("content", "reasoning_content", "reasoning"):
        if value := given.get(name):
            reply[name] = _text(value)
    calls: dict[str, Any] = {}
    for number, call in enumerate(given.get("tool_calls") or []):
        function, name = call.get("function") or {}, _text(call.get("id") or "call")
        while name in calls:
            name += f"-{number}"
        arguments = _text(function.get("arguments") or "")
        try:
            check_arguments(arguments)
        except MalformedError:
            arguments = json.dumps({"malformed": arguments})
        function = {"name": _text(function.get("name") or ""), "arguments": arguments}
        calls[name] = {**call, "id": name, "function": function}
    return reply | ({"tool_calls": list(calls.values())} if calls else {})


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="replace").decode()
