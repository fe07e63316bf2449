"""Read LiteLLM's standard logging payloads, and the rows of its spend logs."""

from collections.abc import Iterable
from dataclasses import replace

from scr.replay.entry import Entry, Json, Notes
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader, embedded

_GENERATING = ("completion", "responses", "messages")  # Parts of `call_type`.
_REDACTED, _CUT = "redacted-by-litellm", "litellm_truncated"


class LiteLlm(Reader):
    name = "LiteLLM log"

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes

    def claims(self, value: Json) -> bool:
        return bool(value.keys() & {"model_parameters", "call_type", "proxy_server_request"})

    def read(self, value: Json) -> Iterable[Entry]:
        kind = (value.get("call_type") or "completion").lower()
        idle = str(value.get("cache_hit")).lower() == "true" or value.get("status") == "failure"
        if idle or not any(part in kind for part in _GENERATING):
            self._notes.add("skipped a call that generated nothing")
            return ()
        request = embedded(value.get("proxy_server_request")) or {}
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
        if not body.keys() & {"messages", "input", "prompt"} or _REDACTED in str(given)[:200]:
            raise ValueError("LiteLLM has not stored the prompt: turn its message logging on")
        if _CUT in str(body):
            self._notes.add(
                f"LiteLLM has cut long strings ({_CUT}), so the counts are too low: "
                "raise MAX_STRING_LENGTH_PROMPT_IN_DB"
            )
        body["model"] = value.get("model") or body.get("model")
        headers = _headers(value, request, body)
        if not self._bodies.session_id((body.get("extra_body") or body).get("session_id"), headers):
            # A spend row's own `session_id` is made up for each request that has none.
            spend_row = "model_parameters" not in value or "request_id" in value
            known = body.get("litellm_session_id") or headers.get("x-litellm-session-id")
            body["session_id"] = known or (None if spend_row else value.get("session_id"))
        time, usage = time_of(self._notes, value), prompt_tokens(value)
        entries = self._bodies.entries(body | {"extra_headers": headers}, value.get("response"))
        return (replace(entry, time=time, usage=entry.usage or usage) for entry in entries)


def _headers(value: Json, request: Json, body: Json) -> Json:
    """Return the client's headers, from wherever this kind of row has them."""
    own = request.get("litellm_metadata") or request.get("metadata") or {}
    custom = (embedded(value.get("metadata")) or {}).get("requester_custom_headers")
    return request.get("headers") or own.get("headers") or custom or body.get("extra_headers") or {}
