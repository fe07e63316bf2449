"""How clients name their conversations. The server and `scr replay` both go by this."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from scr.config import MAX_SESSION_ID_CHARS, InvalidInputError, Settings, check_session_id


class KnownId(NamedTuple):
    client: str
    session: str  # The header, in lower case.
    agent: str | None = None  # The header that tells a session's subagents apart.


# Not `prompt_cache_key`: applications share that among their users.
KNOWN_IDS = (
    KnownId("Claude Code", "x-claude-code-session-id", "x-claude-code-agent-id"),
    KnownId("Codex", "session-id", "thread-id"),
    KnownId("pi", "session_id"),
)

# SGLang's random ids. Some models' are counters, which prove nothing.
_CALL_ID = re.compile(r"(call|toolu)_[0-9a-f]{24,32}")
# Where requests, responses and events keep tool calls, and never what a model or a user wrote.
_AROUND_CALLS = (
    "messages",
    "choices",
    "message",
    "delta",
    "tool_calls",
    "content",
    "content_block",
    "response",
    "output",
    "item",
)


def session_id(in_body: object, headers: Mapping[str, str], settings: Settings) -> str | None:
    """`headers` has lower-case names. An id that was set for this server comes before a client's
    own, and only such an id can be an error: nobody has asked for the others to be read."""
    named = check_session_id(in_body)
    for header in settings.session_header.split(","):
        if (value := check_session_id(headers.get(header.lower()), header)) is not None:
            if named not in (None, value):
                raise InvalidInputError(f"session_id and {header} name different sessions")
            return _with_agent(header.lower(), value, headers)
    if named is not None or settings.known_ids == "off":
        return named
    for known in KNOWN_IDS:
        if value := headers.get(known.session):
            name = _with_agent(known.session, value, headers)
            return name if len(name) <= MAX_SESSION_ID_CHARS else None
    return None


def call_ids(document: Any) -> Iterator[str]:
    """The tool-call ids in a request or response of any route, that SGLang could have made."""
    pending = [document, document.get("input") if isinstance(document, dict) else None][::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            found = value.get("call_id", value.get("id"))
            if isinstance(found, str) and _CALL_ID.fullmatch(found):
                yield found
            pending += (value[key] for key in _AROUND_CALLS if key in value)


def _with_agent(header: str, value: str, headers: Mapping[str, str]) -> str:
    agents = (headers.get(known.agent or "") for known in KNOWN_IDS if known.session == header)
    agent = next(agents, None)
    return value if agent in (None, "", value) else f"{value}/{agent}"
