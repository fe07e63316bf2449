"""Read bodies of OpenAI's Responses route."""

from collections.abc import Iterable

from scr.replay.entry import Json
from scr.replay.formats.chat import Chat, tool, tool_call

_DEVELOPER = "Developer instructions:\n"  # SGLang's mark on such a message.


def convert(body: Json, chat: Chat, earlier: Iterable[Json] = ()) -> Json:
    """Fill `chat`, and return the other fields of a chat request."""
    if body.get("instructions"):
        chat.add("system", body["instructions"])
    chat.messages += earlier
    given = body["input"]
    add_items([{"role": "user", "content": given}] if isinstance(given, str) else given, chat)
    tools = []
    for each in body.get("tools") or ():
        if each.get("type", "function") == "function":
            fields = each["name"], each.get("description"), each.get("parameters")
            tools.append(tool(*fields, strict=each.get("strict")))
        else:
            chat.leave_out(f"{each['type']} tool")
    return {"tools": tools or None, "joins_system": "\n\n"}


def add_items(items: Iterable[Json], chat: Chat) -> None:
    for item in items:
        call_id = item.get("call_id") or item.get("id")
        match item.get("type") or "message", item.get("role"):
            case "message", "assistant":
                chat.add_assistant(chat.text(item.get("content")))
            case "message", "developer":
                chat.add("system", _DEVELOPER + chat.text(item.get("content")))
            case "message", _:
                chat.add(item["role"], item.get("content"))
            case "function_call", _:
                chat.add_assistant(calls=[tool_call(call_id, item["name"], item.get("arguments"))])
            case "custom_tool_call", _:
                arguments = {"input": item.get("input") or ""}
                chat.add_assistant(calls=[tool_call(call_id, item["name"], arguments)])
            case "function_call_output" | "custom_tool_call_output", _:
                chat.add("tool", chat.text(item.get("output"), ""), tool_call_id=call_id)
            case "reasoning", _:
                if parts := item.get("summary") or item.get("content"):
                    chat.add_assistant(reasoning="\n".join(part["text"] for part in parts))
                elif item.get("encrypted_content"):
                    chat.leave_out("encrypted reasoning")
            case kind, _:
                chat.leave_out(kind)
