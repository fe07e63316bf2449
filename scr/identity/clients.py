"""Read how clients name their conversations and users, for the server and for `scr replay`."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import orjson

from scr.config import MAX_SESSION_ID_CHARS, InvalidInputError, Options, Settings, check_session_id


class KnownId(NamedTuple):
    client: str
    session: str  # The header, in lower case.
    agent: str | None = None  # The header that tells a session's subagents apart.


class Name(NamedTuple):
    session_id: str
    agent: str | None = None


class Owner(NamedTuple):
    """An owner is two digests. Each is empty if the request does not tell."""

    api_key: str = ""
    user: str = ""


# Not `prompt_cache_key`, which applications share among their users, and not Goose's
# `agent-session-id`, which is a date and a counter.
KNOWN_IDS = (
    KnownId("Claude Code", "x-claude-code-session-id", "x-claude-code-agent-id"),
    KnownId("Codex", "session-id", "thread-id"),
    KnownId("pi", "session_id"),
    KnownId("Open WebUI", "x-openwebui-chat-id"),
    KnownId("OpenCode", "x-opencode-session"),
    KnownId("OpenCode", "x-session-affinity"),
)
SALT_HEADER, OPTIONS_HEADER = "x-scr-cache-salt", "X-SCR-Options"
AGENT_HEADER = "X-SCR-Agent"  # Names a subagent, whatever names its session.
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_USER_HEADERS = (
    "x-scr-user",
    "x-openwebui-user-id",
    "x-litellm-user_api_key_hash",
    "x-litellm-user_api_key_end_user_id",
)
_PAST_THE_ROUTER = "x-request-id-"  # SGLang's router forwards no other header of a client's choice.

# What is left where a program failed to fill in an id.
_UNFILLED = re.compile(
    r"\{\{.*\}\}|\{%|%7B%7B|\$\{.*\}|\$\(.*\)|\{[a-z_. -]*\}|%\(\w+\)s|%[sdv](?!\w)|\$[a-z_.]+$"
    r"|<[a-z_. -]*id>|^(<[a-z_. -]+>|%[a-z_]+%|\[[a-z_ ]+\]|\s+)$"
    r"|(^|[^a-z0-9])(undefined|null|none|nil)$",
    re.I,
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_CHANGE_OF_CLASS = re.compile(r"(?=[0-9][a-zA-Z]|[a-zA-Z][0-9]|[a-z][A-Z])")
# Counting, and the UUIDs that documentation shows.
_SPELLED_OUT = re.compile(r"0{8}|12345678|abcdefg|^550e8400e29b|^123e4567e89b|^3fa85f645717", re.I)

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


def name(in_body: object, headers: Mapping[str, str], settings: Settings) -> Name | None:
    """Return the request's session. `headers` come from `read_headers`.

    An id that was set for this server comes before a client's own, and only such an id can be an
    error. Nobody has asked for the others to be read, so they count only if nobody can guess them.
    """
    named = _filled(check_session_id(in_body))
    for header in settings.session_header.split(","):
        if value := _filled(check_session_id(headers.get(header.lower()), header)):
            if named not in (None, value):
                raise InvalidInputError(f"session_id and {header} name different sessions")
            return _with_agent(header.lower(), value, headers)
    if named is not None or settings.known_ids == "off":
        return _with_agent(None, named, headers) if named else None
    for known in KNOWN_IDS:
        value = headers.get(known.session, "")
        if len(value) <= MAX_SESSION_ID_CHARS and _filled(value) and _looks_random(value):
            return _with_agent(known.session, value, headers)
    return None


def owner(body: Mapping[str, Any], headers: Mapping[str, str]) -> Owner:
    """Return whose request it is. A second key, such as a gateway's client's, counts as a user."""
    given = (re.sub(r"(?i)^\s*bearer\b", "", headers.get(name, "")) for name in _KEY_HEADERS)
    keys = list(dict.fromkeys(filter(None, map(str.strip, given))))
    metadata = body.get("metadata")
    users = [body.get("user"), body.get("safety_identifier")]
    users.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
    users += [*map(headers.get, _USER_HEADERS), *keys[1:]]
    named = any(user not in (None, "") for user in users)
    return Owner(digest(keys[0]) if keys else "", digest(users) if named else "")


def options(in_body: object, headers: Mapping[str, str]) -> Options:
    """Return the options. The body's come before the header's, but either can ask for `exact`."""
    own, in_header = Options.parse(in_body), headers.get(OPTIONS_HEADER.lower())
    if in_header is None:
        return own
    try:
        defaults = Options.parse(orjson.loads(in_header))
    except (orjson.JSONDecodeError, InvalidInputError) as error:
        cause = error if isinstance(error, InvalidInputError) else "must be a JSON object"
        raise InvalidInputError(f"{OPTIONS_HEADER}: {cause}") from None
    return defaults.model_copy(update=own.model_dump(exclude_defaults=True))


def read_headers(given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the first header of each name, in lower case. `X-Request-Id-Foo` counts as `X-Foo`."""
    headers = {name.lower(): value for name, value in reversed(list(given))}
    wrapped = (name for name in headers if name.startswith(_PAST_THE_ROUTER))
    return {f"x-{name.removeprefix(_PAST_THE_ROUTER)}": headers[name] for name in wrapped} | headers


def in_shadow(label: str, share: float) -> bool:
    """Return whether the session is among that share. A smaller share has none that this lacks."""
    drawn = hashlib.sha256(b"shadow " + label.encode(errors="backslashreplace")).digest()
    return int.from_bytes(drawn[:6]) < share * (1 << 48)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def call_ids(document: Any) -> Iterator[str]:
    """Yield the tool-call ids of any route's request or response that SGLang could have made."""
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


def _filled(value: str | None) -> str | None:
    return None if value is None or _UNFILLED.search(value) else value


def _looks_random(value: str) -> bool:
    signs = re.sub(r"[\W_]", "", value)
    if len(signs) < 16 or len(set(signs)) < 6 or _SPELLED_OUT.search(signs):
        return False
    words = re.split(r"[\W_]", value)
    mixed = sum(len(_CHANGE_OF_CLASS.findall(word)) for word in words)
    return mixed >= 4 or bool(_UUID.search(value) or re.search(r"[0-9a-f]{32}", value))


def _with_agent(header: str | None, value: str, headers: Mapping[str, str]) -> Name:
    agents = (headers.get(known.agent or "") for known in KNOWN_IDS if known.session == header)
    agent = headers.get(AGENT_HEADER.lower()) or next(agents, None)
    return Name(value, agent[:MAX_SESSION_ID_CHARS] if agent and agent != value else None)
