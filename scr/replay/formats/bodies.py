"""Read request bodies of any route, bare or under `body` or `request`, beside a `response`."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from scr import context_edits
from scr.config import Settings
from scr.identity import clients
from scr.replay.entry import Entry, Json, Notes, Prompt, UselessLogError
from scr.replay.formats import messages, responses
from scr.replay.formats.chat import Chat
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader, embedded
from scr.request_log import LOG_VERSION

MEDIA = ("image_data", "video_data", "audio_data")

_KEPT = ("tools", "tool_choice", "chat_template_kwargs", "model", "cache_salt", "extra_key")
_PROMPTS = ("input_ids", "prompt", "text")
_LOG_LINE = {"level", "levelname", "severity", "msg", "message", "event", "log"}


class Bodies(Reader):
    name = "request"

    def __init__(self, settings: Settings, notes: Notes) -> None:
        self._settings, self._notes = settings, notes
        # For `previous_response_id`: a response's session, and the messages up to its end.
        self._responses: LRUCache[Hashable, tuple[Json, list[Json]]] = LRUCache(
            settings.max_sessions
        )

    def claims(self, value: Json) -> bool:
        return True

    def read(self, value: Json) -> Iterable[Entry]:
        if value.get("scr_log", LOG_VERSION) != LOG_VERSION:
            raise UselessLogError("written by a newer release of scr")
        request = embedded(value.get("request")) if "body" not in value else None
        request = request if isinstance(request, dict) else value
        asks = request.keys() & {"body", "messages", "input", *_PROMPTS}
        if not asks and value.keys() & _LOG_LINE:
            self._notes.add("skipped a log line that is not a request")
            return ()
        response = self._unwrapped(value.get("response"))
        time, usage = time_of(self._notes, value, request, response), value.get("usage")
        headers = request.get("headers") or value.get("headers")
        body = embedded(request.get("body", request))
        if isinstance(body, dict) and body.get("session_id") is None:  # A logger's, beside it.
            body = {**body, "session_id": value.get("session_id")}
        return (
            replace(entry, time=time, usage=entry.usage or prompt_tokens(usage))
            for entry in self.entries(body, response, headers)
        )

    def entries(self, body: Any, response: Any = None, headers: Any = None) -> Iterator[Entry]:
        """Return one entry, unless the body has several prompts."""
        if not isinstance(body, dict):
            raise ValueError("`body` must be a JSON object")
        # As the arguments of the `openai` client are often logged.
        body = {**body, **(body.get("extra_body") or {})}
        common = {key: body[key] for key in _KEPT if body.get(key) is not None}
        headers = _headers(headers or body.get("extra_headers"))
        name = self._name(body.get("session_id"), headers)
        common["session_id"], common["agent"] = name or (None, None)
        common["owner"] = clients.owner(body, headers)
        common["scr"] = clients.options(body.get("scr"), headers).model_dump(exclude_defaults=True)
        common.setdefault("cache_salt", headers.get(clients.SALT_HEADER))
        response = self._unwrapped(response)
        usage = prompt_tokens(response.get("usage") or response.get("meta_info"))
        if "messages" in body or "input" in body:
            yield replace(self._chat(body, common, response), usage=usage)
            return
        prompt = next((body[key] for key in _PROMPTS if body.get(key)), None)
        if prompt is None and body.keys() & _PROMPTS:
            raise ValueError("the prompt is empty")
        if not isinstance(prompt, str | list):
            raise ValueError("a request needs `messages`, `input`, `prompt`, `text` or `input_ids`")
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        common |= self._media(body, alone=len(prompts) == 1)
        for each in prompts:
            entry = Entry(self._notes.place.line, {**common, "prompt": each}, None)
            yield (
                replace(entry, reply=_completion(response), usage=usage)
                if len(prompts) == 1
                else entry
            )

    def session_id(self, in_body: object, headers: Mapping[str, Any] | None) -> str | None:
        name = self._name(in_body, _headers(headers))
        return name.session_id if name else None

    def entry(self, chat: Chat, fields: Json, reply: Json | None, line: int | None = None) -> Entry:
        if not chat.messages:
            raise ValueError("a chat request needs a list of `messages`")
        body = {**fields, "messages": chat.messages, "media": chat.media, "images": chat.images}
        return Entry(line or self._notes.place.line, body, reply)

    def _unwrapped(self, response: Any) -> Json:
        """Return the response's body, if it is JSON."""
        try:
            response = embedded(response)
            body = embedded(response.get("body", response)) if isinstance(response, dict) else None
        except ValueError:
            self._notes.add("its response is cut off or is not JSON, so it counts without a reply")
            return {}
        return body if isinstance(body, dict) else {}

    def _name(self, in_body: object, headers: Mapping[str, str]) -> clients.Name | None:
        """An empty id is no id, and a number is one."""
        given = str(in_body) if type(in_body) is int else None if in_body == "" else in_body
        return clients.name(given, headers, self._settings)

    def _media(self, body: Json, alone: bool) -> Json:
        """Return the media of a body for `/generate`."""
        chat, given = Chat(self._notes), body.get("image_data") or []
        images = given if isinstance(given, list) else [given]
        others = any(body.get(name) for name in MEDIA[1:])
        if others or not all(alone and chat.image(each) for each in images):
            self._notes.left_out("media")
            return {"media": True}
        return {"images": chat.images}

    def _chat(self, body: Json, fields: Json, response: Json) -> Entry:
        chat, reply = Chat(self._notes), self._reply(response)
        if "messages" not in body:
            return self._responses_body(body, fields, response, reply)
        if not isinstance(body["messages"], list):
            raise ValueError("a chat request needs a list of `messages`")
        if messages.is_messages(body):
            fields |= messages.convert(body, chat)
            if body.get("context_management") is not None:
                fields["own_edits"] = context_edits.parse(body["context_management"])
                for kind in fields["own_edits"].left_out:
                    self._notes.add(f"left out a context edit of type {kind!a}, as the server does")
        else:
            chat.add_chat(body["messages"])
        return self.entry(chat, fields, reply)

    def _responses_body(
        self, body: Json, fields: Json, response: Json, reply: Json | None
    ) -> Entry:
        chat, previous = Chat(self._notes), body.get("previous_response_id")
        session, earlier = self._responses.get(previous) or ({}, [])
        if previous and not earlier:
            self._notes.add("the log lacks the previous response, so the counts are too low")
        fields |= responses.convert(body, chat, earlier)
        fields |= {} if fields["session_id"] else session
        if body.get("truncation") == "auto":
            limit = body.get("max_output_tokens")
            fields["reply_tokens"] = None if limit is None else int(limit)
        if response.get("id") and body.get("store") is not False:
            history = [*chat.messages[bool(body.get("instructions")) :], *filter(None, [reply])]
            session = {key: fields[key] for key in ("session_id", "agent")}
            self._responses.setdefault(response["id"], (session, history))
        return self.entry(chat, fields, reply)

    def _reply(self, response: Json) -> Json | None:
        chat = Chat(self._notes)
        match response:
            case {"choices": [{"message": dict(message)}, *_]}:
                chat.add_chat([{**message, "role": "assistant"}])
            case {"output": list(items)}:
                responses.add_items(items, chat)
            case {"content": list(blocks)}:
                messages.add_messages([{"role": "assistant", "content": blocks}], chat)
        return chat.messages[0] if chat.messages else None


def _headers(headers: Mapping[str, Any] | None) -> dict[str, Any]:
    given = (item for item in (headers or {}).items() if item[1])
    return clients.read_headers((k, v if isinstance(v, str) else json.dumps(v)) for k, v in given)


def _completion(response: Json) -> Prompt | None:
    match response:
        case {"output_ids": list(ids)}:
            return ids
        case {"choices": [{"text": str(text)}, *_]} | {"text": str(text)}:
            return text
    return None
