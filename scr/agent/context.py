"""The context as a file: one JSON message per line, so that no text can pass for a boundary."""

import json
import re
from typing import Any

Message = dict[str, Any]

# JSON may hold these unescaped, but some tools end a line at them.
_LINE_ENDS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}
# What the common chat templates mark messages with. A tokenizer finds these in any text.
_TEMPLATE_MARK = re.compile(
    r"<(?=[|\uff5c][^\s<>]{1,40}>|/?(?:s|tool_response|(?:start|end)_of_turn)>)"
    r"|\[(?=/?(?:INST|TOOL_RESULTS|SYSTEM_PROMPT)\])"
)


class MalformedError(ValueError):
    """The message is for the model."""


def dump(history: list[Message]) -> str:
    return "".join(json.dumps(m, ensure_ascii=False).translate(_LINE_ENDS) + "\n" for m in history)


def parse(text: str) -> list[Message]:
    """The messages of a file, if an endpoint would accept them."""
    history: list[Message] = []
    unanswered: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            message = json.loads(line)
            json.dumps(message, ensure_ascii=False, allow_nan=False).encode()
            unanswered = _check(message, unanswered)
        except (ValueError, RecursionError) as error:
            raise MalformedError(f"line {number}: {getattr(error, 'msg', error)}") from None
        history.append(message)
    if unanswered:
        raise MalformedError(f"the tool call {unanswered[0]} has no result")
    return history


def defused(message: Message) -> Message:
    """The message as it is sent: a backslash breaks each mark of a chat template in its text."""
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": _TEMPLATE_MARK.sub(r"\g<0>\\", message["content"])}


def turn_starts(history: list[Message]) -> list[int]:
    """Where the history can be cut without parting a tool call from its result."""
    return [index for index, message in enumerate(history) if message["role"] != "tool"]


def _check(message: Any, unanswered: list[str]) -> list[str]:
    """Returns the tool calls that are still unanswered after `message`."""
    match message:
        case {"role": "tool", "content": str(), "tool_call_id": call}:
            if call not in unanswered:
                raise ValueError("this tool result does not follow its call")
            return [other for other in unanswered if other != call]
        case _ if unanswered:
            raise ValueError(f"the result of the tool call {unanswered[0]} must come first")
        case {"role": "assistant", "tool_calls": [_, *_] as calls}:
            _check_reasoning(message)
            if not isinstance(message.get("content"), str | None):
                raise ValueError("content must be text or null")
            return [_call_id(call) for call in calls]
        case {"role": "user" | "assistant", "content": str()} if "tool_calls" not in message:
            _check_reasoning(message)
            return []
    raise ValueError(
        'a message is {"role": "user" or "assistant", "content": text}, '
        "an assistant's tool_calls, or a tool result with its tool_call_id"
    )


def _check_reasoning(message: Message) -> None:
    if not all(isinstance(message.get(k), str | None) for k in ("reasoning_content", "reasoning")):
        raise ValueError("reasoning must be text")


def _call_id(call: Any) -> str:
    match call:
        case {"id": str(name), "function": {"name": str(), "arguments": str(arguments)}}:
            if isinstance(json.loads(arguments), dict):
                return name
    raise ValueError("a tool call needs an id, and a function with a name and JSON arguments")
