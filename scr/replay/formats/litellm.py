"""Read LiteLLM's standard logging payloads, and the rows of its spend logs."""

from collections.abc import Iterable

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.reader import Reader, embedded

_GENERATING = ("completion", "responses", "messages")  # Parts of `call_type`.


class LiteLlm(Reader):
    name = "LiteLLM log"

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes

    def claims(self, value: Json) -> bool:
        return bool(value.keys() & {"model_parameters", "call_type", "proxy_server_request"})

    def read(self, value: Json) -> Iterable[Entry]:
        kind = value.get("call_type") or "completion"
        if not any(part in kind for part in _GENERATING) or value.get("cache_hit") in (
            True,
            "True",
        ):
            self._notes.add("skipped a call that generated nothing")
            return ()
        request = embedded(value.get("proxy_server_request")) or {}
        metadata = embedded(value.get("metadata")) or {}
        body = {**(embedded(value.get("model_parameters")) or {}), **request.get("body", request)}
        if given := embedded(value.get("messages")):
            key = (
                "input"
                if "responses" in kind
                else "prompt"
                if isinstance(given, str)
                else "messages"
            )
            body = {key: given} | body
        if (
            not body.keys() & {"messages", "input", "prompt"}
            or "redacted-by-litellm" in str(given)[:200]
        ):
            raise ValueError("LiteLLM has not stored the prompt: turn its message logging on")
        body["model"] = value.get("model") or body.get("model")
        headers = request.get("headers") or metadata.get("requester_custom_headers")
        headers = headers or body.get("extra_headers")
        # A spend log makes up a session id for a request that has none, so the client's come first.
        named = self._bodies.session_id((body.get("extra_body") or body).get("session_id"), headers)
        if named is None:
            body["session_id"] = value.get("session_id")
        return self._bodies.entries(
            body | {"extra_headers": headers}, embedded(value.get("response"))
        )
