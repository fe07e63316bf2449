"""Read Codex's rollout files. A request is all that precedes a run of items from the model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats import responses
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.chat import Chat
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader
from scr.replay.formats.transcript import NO_PREAMBLE

_CONTENT = {
    "base_instructions",
    "call_id",
    "content",
    "instructions",
    "message",
    "replacement_history",
    "summary",
}


class Codex(Reader):
    name = "Codex session"
    in_order = True

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes
        self._body: Json = {"input": []}
        self._fields: Json = {}
        self._output: list[Json] = []  # Of the request that `_body` is.
        self._line = 0
        self._time: float | None = None
        self._usage: int | None = None

    def claims(self, value: Json) -> bool:
        return "type" in value and isinstance(value.get("payload"), dict)

    def read(self, value: Json) -> Iterator[Entry]:
        kind, payload = value["type"], value["payload"]
        if kind == "response_item" and _from_model(payload):
            if not self._output:
                self._line, self._time = self._notes.place.line, time_of(self._notes, value)
                self._usage = None
            self._output.append(payload)
            self._notes.add(NO_PREAMBLE)
            return
        if payload.get("type") == "token_count" and self._output:
            self._usage = prompt_tokens((payload.get("info") or {}).get("last_token_usage"))
        rolled_back = payload.get("type") == "thread_rolled_back"
        if rolled_back or kind in ("session_meta", "response_item", "compacted", "turn_context"):
            yield from self.finish()
        items = self._body["input"]
        if kind == "session_meta":
            instructions = (payload.get("base_instructions") or {}).get("text")
            self._body = {"input": [], "instructions": instructions or payload.get("instructions")}
            self._fields = {"session_id": self._bodies.session_id(payload["id"], None)}
        elif kind == "turn_context":
            self._fields["model"] = payload.get("model")
        elif kind == "response_item":
            items.append(payload)
        elif kind == "compacted":
            summary = {"role": "user", "content": payload.get("message")}
            users = [item for item in items if item.get("role") == "user"]
            items[:] = payload.get("replacement_history") or [*users, summary]
        elif rolled_back:
            for _ in takewhile(lambda _: items, range(payload["num_turns"])):
                while items and items.pop().get("role") != "user":
                    pass
        elif kind != "event_msg" and payload.keys() & _CONTENT:  # Events repeat the items.
            self._notes.left_out(kind)

    def finish(self) -> Iterator[Entry]:
        output, self._output = self._output, []
        if output:
            chat, reply = Chat(self._notes), Chat(self._notes)
            fields = self._fields | responses.convert(self._body, chat)
            responses.add_items(output, reply)
            self._body["input"] += output
            entry = self._bodies.entry(chat, fields, next(iter(reply.messages), None), self._line)
            yield replace(entry, time=self._time, usage=self._usage)


def _from_model(item: Json) -> bool:
    kind = item.get("type") or "message"
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")
