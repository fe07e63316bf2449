"""Send a log's requests to a running server, for its own reports."""

import json
import uuid

import httpx

from scr.context_edits import OFF
from scr.editing.truncation import UNUSABLE_TOKENS
from scr.remote import Remote
from scr.replay import pictures
from scr.replay.analysis import Outcome
from scr.replay.entry import Json, LogError
from scr.replay.render import Renderer
from scr.report import Report
from scr.text import well_formed

# The rest of a request does not change its prompt.
_FIELDS = ("prompt", "tools", "tool_choice", "chat_template_kwargs", "extra_key", "scr")
_JSON = {"Content-Type": "application/json"}


class LiveServer:
    """Requests get a salt and session ids of their own, so they start cold and touch nobody."""

    def __init__(self, url: str) -> None:
        server, self._run = Remote(url, seconds=3600), uuid.uuid4()
        self._http, self.info = server.http, server.info
        self.context: int = self.info["max_req_input_len"] + UNUSABLE_TOKENS

    def report(self, outcome: Outcome, renderer: Renderer) -> Report:
        logged = outcome.entry.body
        body = {name: logged[name] for name in _FIELDS if logged.get(name)} | {
            "model": self.info["served_model_name"],
            "max_tokens": 1,
            "session_id": uuid.uuid5(self._run, ascii([outcome.session, logged.get("owner")])).hex,
            "cache_salt": uuid.uuid5(
                self._run, ascii([logged.get("cache_salt"), logged.get("model")])
            ).hex,
        }
        route = "/v1/completions"
        if "messages" in logged:
            route, sources = "/v1/chat/completions", dict(logged["images"])
            # The server applies a policy itself. Other edits have no field in a chat request.
            policy = outcome.sent.policy
            entry = outcome.sent.entry if policy is None else outcome.entry
            body["messages"] = [_with_images(each, sources) for each in renderer.chat(entry)]
            body["scr"] = {**(logged.get("scr") or {}), "context_edits": policy or OFF}
        elif logged.get("images"):
            raise LogError(outcome.entry.place, "--url can send images only in a chat request")
        try:
            content = well_formed(json.dumps(body, ensure_ascii=False))
            response = self._http.post(route, content=content, headers=_JSON)
        except httpx.HTTPError as error:
            raise LogError(outcome.entry.place, f"the server did not answer: {error}") from None
        if not response.is_success:
            raise LogError(outcome.entry.place, f"the server refused it: {response.text[:300]}")
        return Report.from_json(response.json()["sglext"]["scr"])


def _with_images(message: Json, sources: dict[str, str]) -> Json:
    """An image from an earlier response's request is not at hand, and is left out."""
    parts = list(pictures.parts(message["content"]))
    if not any(is_mark for _, is_mark in parts):
        return message
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{sources[part]}"}}
        if is_mark
        else {"type": "text", "text": part}
        for part, is_mark in parts
        if not is_mark or part in sources
    ]
    return {**message, "content": content}
