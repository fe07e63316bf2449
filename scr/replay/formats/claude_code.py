"""Read Claude Code's session files. An assistant message stands for the request it answers."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats import messages
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.chat import Chat
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader
from scr.replay.formats.transcript import NO_PREAMBLE, Link, history

_OPEN_SESSIONS = 32
_WITHOUT_SESSION = ("summary", "file-history-snapshot", "file-history-delta")


@dataclass(slots=True)
class _Answer:
    """It has a line for each of its blocks, and tool results may come between those."""

    name: Any
    line: int
    fields: Json
    link: Link
    results: Link  # All that came while it was being written, after it.
    session: str  # With its subagent's id.
    time: float | None
    usage: int | None = None


class ClaudeCode(Reader):
    name = "Claude Code session"
    in_order = True

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes
        self._sessions: LRUCache[Hashable, dict[str, Link | None]] = LRUCache(_OPEN_SESSIONS)
        self._preambles: LRUCache[Hashable, str] = LRUCache(1024)
        self._answer: _Answer | None = None

    def claims(self, value: Json) -> bool:
        return "type" in value and ("sessionId" in value or value["type"] in _WITHOUT_SESSION)

    def read(self, value: Json) -> Iterator[Entry]:
        if "uuid" not in value:
            return
        agent = value.get("agentId") or ("side" if value.get("isSidechain") else None)
        session = "/".join(filter(None, [value["sessionId"], agent]))
        links = self._sessions.setdefault(value["sessionId"], {})
        parent, message = links.get(value.get("parentUuid") or ""), value.get("message")
        if value.get("parentUuid") and value["parentUuid"] not in links:
            self._notes.add("the log lacks an earlier message, so the counts are too low")
        links[value["uuid"]], answer = parent, self._answer
        if value["type"] == "attachment":
            if added := self._attached(value, session):
                links[value["uuid"]] = Link(parent, added)
        elif value["type"] == "user" and message:
            own: Json = {"role": "user", "content": _blocks(message)}
            if answer and parent is answer.results and own["content"][0]["type"] == "tool_result":
                answer.results.messages.append(own)
            else:
                links[value["uuid"]] = Link(parent, [own])
        elif value["type"] == "assistant" and message and message.get("model") != "<synthetic>":
            name = message.get("id") or value["uuid"]
            if answer is None or (answer.name, answer.session) != (name, session):
                yield from self.finish()
                link = Link(parent, [{"role": "assistant", "content": []}])
                fields = {
                    "session_id": value["sessionId"],
                    "agent": agent,
                    "model": message.get("model"),
                    "joins_system": "\n",
                }
                line, time = self._notes.place.line, time_of(self._notes, value)
                answer = self._answer = _Answer(name, line, fields, link, Link(link), session, time)
                self._notes.add(NO_PREAMBLE)
            answer.link.messages[0]["content"] += _blocks(message)
            answer.usage = prompt_tokens(message.get("usage")) or answer.usage
            links[value["uuid"]] = answer.results
        elif value["type"] != "assistant" and (message or "attachment" in value):
            self._notes.left_out(value["type"])

    def _attached(self, value: Json, session: str) -> list[Json]:
        """Newer releases store the text that the model saw, and the system prompt."""
        attachment = value["attachment"]
        if attachment["type"] == "prompt_snapshot":
            self._preambles.setdefault(session, "\n".join(attachment["systemPrompt"]))
        elif "rendered" in value:
            role = value.get("renderedRole", "user")
            return [{"role": role, "content": _blocks(each)} for each in value["rendered"]]
        elif attachment["type"] != "session_context":
            self._notes.left_out("attachment")
        return []

    def finish(self) -> Iterator[Entry]:
        answer, self._answer = self._answer, None
        if answer is not None and answer.link.parent is not None:
            chat, reply = Chat(self._notes), Chat(self._notes)
            if system := self._preambles.get(answer.session):
                chat.add("system", system)
            messages.add_messages(_joined(history(answer.link.parent)), chat)
            messages.add_messages(answer.link.messages, reply)
            entry = self._bodies.entry(chat, answer.fields, reply.messages[0], answer.line)
            yield replace(entry, time=answer.time, usage=answer.usage)


def _blocks(message: Json) -> list[Json]:
    content = message["content"]
    return (
        [{"type": "text", "text": content or ""}]
        if isinstance(content, str) or not content
        else list(content)
    )


def _joined(lines: list[Json]) -> list[Json]:
    """Neighbours of one role are sent as one message."""
    joined: list[Json] = []
    for message in lines:
        earlier = (
            joined.pop()["content"] if joined and joined[-1]["role"] == message["role"] else []
        )
        joined.append({**message, "content": [*earlier, *message["content"]]})
    return joined
