"""Read OpenTelemetry's GenAI spans, as OTLP in JSON or as one span with its `attributes`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.chat import Chat, tool, tool_call
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader, embedded

_GENERATING = ("chat", "text_completion", "generate_content")
_AROUND_REQUESTS = ("invoke_agent", "invoke_workflow")  # They repeat their requests' messages.


class Spans(Reader):
    name = "OpenTelemetry span"

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes

    def claims(self, value: Json) -> bool:
        return "resourceSpans" in value or ("attributes" in value and "messages" not in value)

    def read(self, value: Json) -> Iterator[Entry]:
        scopes = (
            scope for each in value.get("resourceSpans", ()) for scope in each.get("scopeSpans", ())
        )
        spans = [span for scope in scopes for span in scope.get("spans", ())] or [value]
        for span in spans:
            given = span.get("attributes") or {}
            attributes = given if isinstance(given, dict) else _mapping(given)
            operation = str(attributes.get("gen_ai.operation.name", "")).lower()
            if "gen_ai.input.messages" not in attributes:
                if operation in _GENERATING or "gen_ai.prompt.0.content" in attributes:
                    self._notes.add("left out a request whose span has no gen_ai.input.messages")
            elif operation in ("", *_GENERATING):
                usage = prompt_tokens({"input": attributes.get("gen_ai.usage.input_tokens")})
                try:
                    yield replace(
                        self._entry(attributes), time=time_of(self._notes, span), usage=usage
                    )
                except (
                    ValueError,
                    KeyError,
                    TypeError,
                ) as error:  # The batch's others still count.
                    self._notes.lost(f"a span's messages cannot be read: {error}")
            elif operation not in _AROUND_REQUESTS:
                self._notes.add(f"left out a span of the operation {operation[:40]!a}")

    def _entry(self, attributes: Json) -> Entry:
        def get(name: str) -> Any:
            return embedded(attributes.get(f"gen_ai.{name}")) or []

        chat, reply = Chat(self._notes), Chat(self._notes)
        if system := get("system_instructions"):
            parts = [{"type": "text", "content": system}] if isinstance(system, str) else system
            _add({"role": "system", "parts": parts}, chat)
        for message in get("input.messages"):
            _add(message, chat)
        for message in get("output.messages")[:1]:
            _add(message, reply)
        tools = [
            each
            if "function" in each
            else tool(
                each["name"],
                each.get("description"),
                each.get("parameters"),
                strict=each.get("strict"),
            )
            for each in get("tool.definitions")
        ]
        named = attributes.get("gen_ai.conversation.id") or attributes.get("session.id")
        fields = {"tools": tools or None, "model": attributes.get("gen_ai.request.model")}
        fields["session_id"] = self._bodies.session_id(named, None)
        return self._bodies.entry(chat, fields, next(iter(reply.messages), None))


def _add(message: Json, chat: Chat) -> None:
    texts, thoughts, calls = [], [], []
    for part in message["parts"]:
        match part["type"]:
            case "text":
                texts.append(part["content"])
            case "reasoning":
                thoughts.append(part["content"])
            case "tool_call":
                calls.append(tool_call(part.get("id"), part["name"], part.get("arguments")))
            case "tool_call_response":
                result = part["response"] if "response" in part else part["result"]
                text = result if isinstance(result, str) else json.dumps(result)
                chat.add("tool", text, tool_call_id=part.get("id"))
            case kind:
                chat.leave_out(kind)
    if texts or thoughts or calls or not message["parts"]:
        chat.add(message["role"], texts, reasoning_content="\n".join(thoughts), tool_calls=calls)


def _mapping(pairs: list[Json]) -> Json:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs}


def _value(tagged: Json) -> Any:
    """OTLP wraps each value in an object that names its type."""
    match tagged:
        case {"arrayValue": array}:
            return [_value(item) for item in array.get("values", ())]
        case {"kvlistValue": pairs}:
            return _mapping(pairs.get("values", ()))
        case {"intValue": number}:
            return int(number)
    return next(iter(tagged.values()), None)
