"""Read bodies of Anthropic's Messages route."""

from collections.abc import Iterable
from typing import Any

from scr.replay.entry import Json
from scr.replay.formats.chat import Chat, tool, tool_call

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")


def is_messages(body: Json) -> bool:
    """Without any of these marks, it reads the same as a chat request."""
    contents = (m.get("content") for m in body["messages"] if isinstance(m, dict))
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return (
        body.get("system") is not None
        or any("name" in each for each in body.get("tools") or ())
        or any(isinstance(block, dict) and block.get("type") in _OWN_BLOCKS for block in blocks)
    )


def convert(body: Json, chat: Chat) -> Json:
    """Fill `chat`, and return the other fields of a chat request."""
    if (system := chat.text(body.get("system"), "\n")).strip():
        chat.add("system", system)
    add_messages(body["messages"], chat)
    tools = []
    for each in body.get("tools") or ():
        if "function" in each:  # A gateway has converted it already.
            tools.append(each)
        elif "input_schema" in each:
            description = each.get("description") or ""
            tools.append(
                tool(each["name"], description, each["input_schema"], strict=each.get("strict"))
            )
        else:
            chat.leave_out(each.get("type"))
    return {"tools": tools or None, "joins_system": "\n"}


def add_messages(messages: Iterable[Json], chat: Chat) -> None:
    for message in messages:
        role, content = message["role"], message.get("content")
        if not isinstance(content, list):
            chat.add_chat([message])
        elif role == "assistant":
            thoughts = "\n".join(
                b["thinking"] for b in content if b["type"] == "thinking" and b["thinking"]
            )
            calls = [
                tool_call(b.get("id"), b["name"], b.get("input"))
                for b in content
                if b["type"] == "tool_use"
            ]
            rest = [block for block in content if block["type"] not in ("thinking", "tool_use")]
            chat.add(
                role,
                rest,
                reasoning_content=thoughts,
                tool_calls=calls or message.get("tool_calls"),
            )
        else:
            _add_user(role, content, chat)


def _add_user(role: str, blocks: list[Any], chat: Chat) -> None:
    """Each tool result is a message of its own."""
    pending: list[Any] = []
    for block in blocks:
        if block["type"] != "tool_result":
            pending.append(block)
            continue
        if pending:
            chat.add(role, pending)
        pending = []
        chat.add("tool", block.get("content"), tool_call_id=block.get("tool_use_id"))
    if pending:
        chat.add(role, pending)
