"""Build chat messages from the other routes' bodies, as the server does."""

import json
from collections.abc import Iterable
from typing import Any

from scr.replay import pictures
from scr.replay.entry import Json, Notes

_TEXT = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document", "blob", "uri")


class Chat:
    """It collects messages, and notes all content that is not text."""

    def __init__(self, notes: Notes) -> None:
        self.messages: list[Json] = []
        self.media = False
        self.images: list[tuple[str, str]] = []  # Marks, and their base64.
        self._notes = notes

    def text(self, content: Any, between: str = " ") -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list):
            raise ValueError("content must be text, a list of parts, or null")
        texts = []
        for part in content:
            if isinstance(part, str) or part.get("type", "text") in _TEXT:
                texts.append(part if isinstance(part, str) else part["text"] or "")
            elif "image" in str(part["type"]) and (mark := self.image(part)):
                texts.append(mark)
            else:
                self.leave_out(part["type"])
        return between.join(texts)

    def image(self, part: Any) -> str | None:
        """Return the image's mark, if the model takes images and the log has this one's bytes."""
        source = pictures.source_of(part) if self._notes.keeps_images else None
        if source and (mark := pictures.mark(source)):
            self.images.append((mark, source))
            return mark
        return None

    def leave_out(self, kind: object) -> None:
        self._notes.left_out(kind)
        self.media |= any(word in str(kind) for word in _MEDIA)

    def add(self, role: str, content: Any, **fields: Any) -> None:
        present = {key: value for key, value in fields.items() if value}
        self.messages.append({"role": role, "content": self.text(content), **present})

    def add_chat(self, messages: Iterable[Any]) -> None:
        for index, message in enumerate(messages):
            if not isinstance(message, dict) or not isinstance(message.get("role"), str):
                raise ValueError(f"messages[{index}] needs a `role`")
            self.messages.append({**message, "content": self.text(message.get("content"))})

    def add_assistant(
        self, text: str = "", reasoning: str = "", calls: Iterable[Json] = ()
    ) -> None:
        """Add to the assistant's last message, if that is the last of all."""
        last = (
            self.messages.pop()
            if self.messages and self.messages[-1]["role"] == "assistant"
            else {}
        )
        self.add(
            "assistant",
            " ".join(filter(None, [last.get("content"), text])),
            reasoning_content="\n".join(filter(None, [last.get("reasoning_content"), reasoning])),
            tool_calls=[*last.get("tool_calls", ()), *calls],
        )


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def tool(name: object, description: object, parameters: object, **more: object) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": function | {k: v for k, v in more.items() if v is not None},
    }
