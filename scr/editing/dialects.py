"""A dialect is one way to write messages. It finds a message's pieces, and takes some out."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]

PLACEHOLDER = "[Old tool result cleared]"

_NO_INPUT: tuple[object, ...] = (None, "", "{}", {})
_REASONING = ("reasoning_content", "reasoning")
_THINKING = ("thinking", "redacted_thinking")


class Kind(Enum):
    ASK = auto()  # A user's text.
    REPLY = auto()
    THOUGHT = auto()
    CALL = auto()
    RESULT = auto()


class Piece(NamedTuple):
    kind: Kind
    slot: int = 0  # Which of the message's blocks or calls it is.
    call: str | None = None  # What a call and its result have in common.
    tool: str = ""
    clearable: bool = True  # Not if clearing would gain nothing, or unload a tool.


class Dialect(Protocol):
    def pieces(self, message: Json) -> Iterator[Piece]:
        """Yield the message's pieces. Instructions have none."""

    def without(self, message: Json, pieces: Sequence[Piece]) -> Json | None:
        """Return a copy in which those pieces are cleared, or `None` if the whole message goes."""


class ChatDialect:
    """Chat completions use it, and SGLang converts the items of Responses to it."""

    def pieces(self, message: Json) -> Iterator[Piece]:
        match message["role"]:
            case "user":
                yield Piece(Kind.ASK)
            case "tool" | "function":
                call, tool = message.get("tool_call_id"), message.get("name") or ""
                yield Piece(Kind.RESULT, 0, call, tool, _worth_clearing(message.get("content")))
            case "assistant":
                if any(map(message.get, _REASONING)):
                    yield Piece(Kind.THOUGHT)
                yield Piece(Kind.REPLY)
                for slot, each in enumerate(message.get("tool_calls") or ()):
                    function = each["function"]
                    has_input = function.get("arguments") not in _NO_INPUT
                    yield Piece(Kind.CALL, slot, each.get("id"), function.get("name"), has_input)

    def without(self, message: Json, pieces: Sequence[Piece]) -> Json:
        if pieces[0].kind is Kind.RESULT:
            return {**message, "content": PLACEHOLDER}
        gone = _REASONING if pieces[0].kind is Kind.THOUGHT else ()
        message = {key: value for key, value in message.items() if key not in gone}
        if slots := {piece.slot for piece in pieces if piece.kind is Kind.CALL}:
            message["tool_calls"] = [
                {**c, "function": {**c["function"], "arguments": "{}"}} if slot in slots else c
                for slot, c in enumerate(message["tool_calls"])
            ]
        return message


class BlockDialect:
    """Anthropic's Messages use it."""

    def pieces(self, message: Json) -> Iterator[Piece]:
        if message["role"] == "system":
            return
        asks, content = message["role"] == "user", message["content"]
        for slot, block in enumerate([] if isinstance(content, str) else content):
            if block["type"] == "tool_result":
                call = block.get("tool_use_id") or block.get("id")
                yield Piece(Kind.RESULT, slot, call, "", _worth_clearing(block.get("content")))
            elif block["type"] == "tool_use":
                yield Piece(Kind.CALL, slot, block["id"], block["name"], bool(block.get("input")))
            elif block["type"] in _THINKING:
                yield Piece(Kind.THOUGHT, slot)
        if not asks:
            yield Piece(Kind.REPLY)
        elif isinstance(content, str) or any(block["type"] != "tool_result" for block in content):
            yield Piece(Kind.ASK)

    def without(self, message: Json, pieces: Sequence[Piece]) -> Json:
        blocks = dict(enumerate(message["content"]))
        for kind, slot, *_ in pieces:
            if kind is Kind.THOUGHT:
                del blocks[slot]
            else:
                cleared: Json = {"content": PLACEHOLDER} if kind is Kind.RESULT else {"input": {}}
                blocks[slot] = blocks[slot] | cleared
        return {**message, "content": list(blocks.values())}


class HarmonyDialect:
    """On Responses, gpt-oss has a message for each piece. A result bears its tool's name."""

    def pieces(self, message: Json) -> Iterator[Piece]:
        role, content = message["role"], message["content"]
        if role == "user":
            yield Piece(Kind.ASK)
        elif role == "tool":
            call = message["name"] or ""
            tool = call.removeprefix("functions.")
            yield Piece(Kind.RESULT, 0, call, tool, _worth_clearing(content))
        elif role == "assistant" and (call := message.get("recipient")):
            has_input = any(part["text"] not in _NO_INPUT for part in content)
            yield Piece(Kind.CALL, 0, call, call.removeprefix("functions."), has_input)
        elif role == "assistant":
            yield Piece(Kind.THOUGHT if message.get("channel") == "analysis" else Kind.REPLY)

    def without(self, message: Json, pieces: Sequence[Piece]) -> Json | None:
        text = {Kind.RESULT: PLACEHOLDER, Kind.CALL: "{}"}.get(pieces[0].kind)
        return {**message, "content": [{"type": "text", "text": text}]} if text else None


def text_of(value: Any) -> str:
    """Return what a message of any dialect says, without its media."""
    if isinstance(value, list):
        return "".join(map(text_of, value))
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    keys = ("content", "text", "thinking", *_REASONING, "tool_calls", "function")
    return "".join(text_of(value.get(key)) for key in keys) + str(value.get("arguments") or "")


def size_of(value: Any) -> int:
    """Return the bytes of that text. No tokenizer makes more tokens of it."""
    return len(text_of(value).encode(errors="replace"))


def _worth_clearing(content: Any) -> bool:
    kinds = {part.get("type") for part in content} if isinstance(content, list) else set()
    if "tool_reference" in kinds:
        return False
    return bool(kinds - {"text"}) or size_of(content) > len(PLACEHOLDER)
