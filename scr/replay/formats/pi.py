"""Read pi's session files. An assistant message stands for the request that it answers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.chat import Chat, tool_call
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader
from scr.replay.formats.transcript import NO_PREAMBLE, Link, history

_TYPES = ("session", "message", "model_change", "thinking_level_change", "compaction")


class Pi(Reader):
    name = "pi session"
    in_order = True

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes
        self._session: str | None = None
        self._links: dict[str | int, Link] = {}
        self._count = 0  # Of the entries after the header.

    def claims(self, value: Json) -> bool:
        if "type" not in value or value.keys() & {"sessionId", "messages", "body", "request"}:
            return False
        return value["type"] in _TYPES or "parentId" in value or self._session is not None

    def read(self, value: Json) -> Iterator[Entry]:
        if value["type"] == "session":
            self._session = self._bodies.session_id(value.get("id"), None)
            self._links, self._count = {}, 0
            return
        self._count += 1
        if "parentId" not in value:  # Older files are one list, whose entries go by their index.
            before, first = self._count - 1 or None, int(value.get("firstKeptEntryIndex", 0))
            value = {"id": self._count, "parentId": before, "firstKeptEntryId": first} | value
        parent = self._links.get(value["parentId"])
        if value["parentId"] and parent is None:
            self._notes.add("the log lacks an earlier message, so the counts are too low")
        link = self._links[value["id"]] = Link(parent, name=value["id"])
        if value["type"] == "compaction":  # The summary takes the place of all before a message.
            chain, first = parent.chain() if parent else [], value["firstKeptEntryId"]
            link.parent = Link(None, [{"role": "user", "content": value["summary"]}])
            for kept in dropwhile(lambda each: each.name != first, chain) if first else chain:
                link.parent = Link(link.parent, kept.messages, kept.name)
        elif value["type"] in ("branch_summary", "custom_message"):
            link.messages.append(
                {"role": "user", "content": value.get("summary") or value["content"]}
            )
        elif value["type"] == "message":
            message = value["message"]
            if message.get("stopReason") not in ("error", "aborted"):  # Those are not sent again.
                link.messages.append(message)
            if message["role"] == "assistant":
                self._notes.add(NO_PREAMBLE)
                fields = {"session_id": self._session, "model": message.get("model")}
                reply = self._chat([message]).messages[0]
                if (chat := self._chat(history(parent))).messages:
                    time, usage = time_of(self._notes, message, value), message.get("usage")
                    entry = self._bodies.entry(chat, fields, reply)
                    yield replace(entry, time=time, usage=prompt_tokens(usage))
                else:
                    self._notes.add("left out a reply that no message precedes")
        elif value.keys() & {"message", "summary", "content"}:
            self._notes.left_out(value["type"])

    def _chat(self, messages: list[Json]) -> Chat:
        chat = Chat(self._notes)
        for message in messages:
            content = message.get("content")
            match message["role"]:
                case "assistant":
                    blocks = message["content"]
                    thoughts = [
                        block["thinking"] for block in blocks if block["type"] == "thinking"
                    ]
                    calls = [
                        tool_call(b["id"], b["name"], b["arguments"])
                        for b in blocks
                        if b["type"] == "toolCall"
                    ]
                    rest = [
                        block for block in blocks if block["type"] not in ("thinking", "toolCall")
                    ]
                    chat.add(
                        "assistant", rest, reasoning_content="\n".join(thoughts), tool_calls=calls
                    )
                case "toolResult":
                    chat.add("tool", content, tool_call_id=message.get("toolCallId"))
                case "bashExecution":
                    if not message.get("excludeFromContext"):
                        chat.add("user", f"{message['command']}\n{message['output']}")
                case "user" | "custom":
                    chat.add("user", content)
                case role:
                    chat.leave_out(role)
        return chat
