"""Read whose request it is and what it asks for, in this one place for every route."""

import secrets
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

from cachetools import LRUCache
from fastapi import HTTPException

from scr import context_edits
from scr.config import InvalidInputError, Settings
from scr.identity import clients
from scr.identity.clients import Name, digest
from scr.identity.inference import MAX_IDS
from scr_sglang.api.exchange import Exchange, current
from scr_sglang.api.routes import Style, closes_a_session, style_of
from scr_sglang.ticket import closing_id

SETTINGS = Settings.load()

_TAKE_LISTS = (Style.NATIVE, Style.VERTEX, Style.COMPLETIONS)  # A salt for each prompt.
_responses: LRUCache[Hashable, Name] = LRUCache(
    MAX_IDS
)  # Their sessions, by the API key and the response's id.
_calls: LRUCache[Hashable, int] = LRUCache(
    MAX_IDS
)  # Their conversations, by the scope and the call's id.
_openings: LRUCache[Hashable, set[str]] = LRUCache(
    MAX_IDS
)  # By `prompt_cache_key`: up to two first messages.


async def read_body(original: Callable[..., Awaitable[Any]], request: Any) -> Any:
    body = await original(request)
    exchange, style = current.get(), style_of(request.scope, body)
    if exchange is None or exchange.style or not (style or closes_a_session(request.scope, body)):
        return body
    # Starlette decodes headers as Latin-1, but the same id in a body is UTF-8.
    headers = clients.read_headers(
        (name.decode("latin-1"), value.decode(errors="backslashreplace"))
        for name, value in request.headers.raw
    )
    if style is None:
        return {"session_id": closing_id(body["session_id"], clients.owner(body, headers))}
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


def choose_arm(exchange: Exchange) -> None:
    """Decide whether the request is in the shadow, where its context is not edited either.

    Without an id, its next turn may be decided otherwise. Such a request is edited on neither.
    """
    if share := SETTINGS.shadow:
        label = exchange.name.session_id if exchange.name else exchange.conversation
        exchange.shadow = clients.in_shadow(str(label or secrets.token_hex()), share)
        exchange.may_edit = label is not None and not exchange.shadow


def responded(exchange: Exchange, document: Any) -> None:
    """Note the ids in a response or an event by which a later request may continue this one."""
    if exchange.conversation is not None:
        for call in clients.call_ids(document):
            _calls.setdefault((exchange.scope, call), exchange.conversation)
    if exchange.style is Style.RESPONSES and exchange.name is not None:
        response = document.get("response", document).get("id")
        _responses.setdefault((exchange.owner.api_key, digest(response)), exchange.name)


def _identify(
    exchange: Exchange, style: Style, body: dict[str, Any], headers: Mapping[str, str]
) -> None:
    exchange.options = clients.options(body.get("scr"), headers)
    exchange.name = clients.name(body.get("session_id"), headers, SETTINGS)
    exchange.owner = clients.owner(body, headers)
    previous = body.get("previous_response_id") if style is Style.RESPONSES else None
    if exchange.name is None and previous and SETTINGS.known_ids == "on":
        exchange.name = _responses.get((exchange.owner.api_key, digest(previous)))
    for name in ("cache_salt", "extra_key"):
        value = body.get(name)
        if value is None and name == "cache_salt":
            value = headers.get(clients.SALT_HEADER)
        if isinstance(value, str):
            exchange.salts[name] = value
        elif value is not None and not (isinstance(value, list) and style in _TAKE_LISTS):
            raise InvalidInputError(f"{name}: must be a string")
    if exchange.name is None and SETTINGS.infer_sessions:
        exchange.scope = digest([exchange.owner, body.get("prompt_cache_key")])
        # The earliest call counts: later ones may be pasted from other conversations.
        known = (_calls.get((exchange.scope, call)) for call in clients.call_ids(body))
        new = secrets.randbits(63) if body.get("tools") else None
        exchange.conversation = next((number for number in known if number is not None), new)
        exchange.affinity = exchange.owner.user or str(exchange.conversation or "")
        if not exchange.affinity and _names_one_chat(exchange.scope, body):
            exchange.affinity = exchange.scope
    choose_arm(exchange)
    asks = style in (Style.MESSAGES, Style.COUNT) and body.get("context_management") is not None
    if asks and exchange.may_edit:
        try:
            exchange.own_edits = context_edits.parse(body["context_management"])
        except ValueError as error:
            raise InvalidInputError(str(error)) from None
    exchange.style, exchange.body = style, body


def _names_one_chat(scope: str, body: dict[str, Any]) -> bool:
    """Return whether the request has a `prompt_cache_key` that no second chat has begun with."""
    messages = body.get("messages", body.get("input"))
    if body.get("prompt_cache_key") is None or not isinstance(messages, list):
        return False
    said = [m for m in messages if isinstance(m, dict) and m.get("role") in ("user", "assistant")]
    seen = _openings.setdefault(scope, set())
    if len(seen) < 2:
        seen.add("again" if seen and len(said) < 2 else digest(said[:1]))
    return len(seen) < 2
