"""Whose request it is and what it asks for: read in this one place, for every route."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import orjson
from fastapi import HTTPException

from scr import clients
from scr.config import InvalidInputError, Options, Settings
from scr.recent import Recent
from scr_sglang.api.exchange import Exchange, current
from scr_sglang.api.routes import Style, style_of

OPTIONS_HEADER = "X-SCR-Options"
SETTINGS = Settings.from_env()

_TAKE_LISTS = (Style.NATIVE, Style.VERTEX, Style.COMPLETIONS)  # A salt for each prompt.
_responses: Recent[str] = Recent()  # Their sessions.
_calls: Recent[int] = Recent()  # Their conversations, by the user and the call's id.


async def read_body(original: Callable[..., Awaitable[Any]], request: Any) -> Any:
    body = await original(request)
    exchange, style = current.get(), style_of(request.scope, body)
    if exchange is None or exchange.style or style is None:
        return body
    # Starlette decodes headers as Latin-1, but the same id in a body is UTF-8.
    headers = {
        name.decode("latin-1").lower(): value.decode(errors="backslashreplace")
        for name, value in reversed(request.headers.raw)
    }
    fields = body
    if style is Style.VERTEX and isinstance(inner := body.get("parameters"), dict):
        fields = body | inner
        inner.pop("scr", None)
    try:
        _identify(exchange, style, fields, headers)
    except InvalidInputError as error:
        raise HTTPException(400, str(error)) from None
    body.pop("scr", None)
    return body


def responded(exchange: Exchange, document: Any) -> None:
    """Note the ids in a response or an event by which a later request may continue this one."""
    if exchange.conversation is not None:
        for call in clients.call_ids(document):
            _calls.add((exchange.user, call), exchange.conversation)
    if exchange.style is Style.RESPONSES and exchange.session_id is not None:
        _responses.add(_digest(document.get("response", document).get("id")), exchange.session_id)


def _identify(
    exchange: Exchange, style: Style, body: dict[str, Any], headers: Mapping[str, str]
) -> None:
    exchange.options = _options(body.get("scr"), headers.get(OPTIONS_HEADER.lower()))
    exchange.session_id = clients.session_id(body.get("session_id"), headers, SETTINGS)
    previous = body.get("previous_response_id") if style is Style.RESPONSES else None
    if exchange.session_id is None and previous and SETTINGS.known_ids == "on":
        exchange.session_id = _responses.get(_digest(previous))
    for name in ("cache_salt", "extra_key"):
        value = body.get(name)
        if isinstance(value, str):
            exchange.owner[name] = value
        elif value is not None and not (isinstance(value, list) and style in _TAKE_LISTS):
            raise InvalidInputError(f"{name}: must be a string")
    if exchange.session_id is None and SETTINGS.infer_sessions:
        metadata = body.get("metadata")
        owner = [body.get("user"), body.get("prompt_cache_key")]
        owner.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
        exchange.user = _digest(owner) if any(part is not None for part in owner) else ""
        # The earliest call counts: later ones may be pasted from other conversations.
        known = (_calls.get((exchange.user, call)) for call in clients.call_ids(body))
        new = secrets.randbits(63) if body.get("tools") else None
        exchange.conversation = next((number for number in known if number is not None), new)
    exchange.style = style


def _options(in_body: object, in_header: str | None) -> Options:
    """The body's come first, but either can ask for `exact`."""
    options = Options.parse(in_body)
    if in_header is None:
        return options
    try:
        defaults = Options.parse(orjson.loads(in_header))
    except (orjson.JSONDecodeError, InvalidInputError) as error:
        cause = error if isinstance(error, InvalidInputError) else "must be a JSON object"
        raise InvalidInputError(f"{OPTIONS_HEADER}: {cause}") from None
    return defaults.model_copy(update=options.model_dump(exclude_defaults=True))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
