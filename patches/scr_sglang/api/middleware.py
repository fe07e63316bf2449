"""Open an exchange for each generation request, and add `sglext.scr` to its response."""

import re
from typing import Any

import orjson
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scr_sglang.api.exchange import Exchange, current

# In a JSON string every quote is escaped, so no generated text can match these.
_CHOICE_ENDS = re.compile(rb'"finish_reason": ?"|"choices": ?\[\]')
_RESPONSE_ENDS = re.compile(rb"event: response\.(completed|incomplete)\n")
_MESSAGE_ENDS = re.compile(rb"event: message_delta\n")

_NATIVE = "/generate"
_ROUTES = (_NATIVE, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


def install_middleware() -> None:
    from sglang.srt.entrypoints.http_server import app

    if all(entry.cls is not ReportMiddleware for entry in app.user_middleware):
        app.user_middleware.append(Middleware(ReportMiddleware))  # Innermost.


class ReportMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or route not in _ROUTES:
            return await self._app(scope, receive, send)
        exchange = Exchange()
        token = current.set(exchange)
        try:
            sender = send if route == _NATIVE else _Response(exchange, route, send).send
            await self._app(scope, receive, sender)
        finally:
            current.reset(token)


class _Response:
    def __init__(self, exchange: Exchange, route: str, send: Send) -> None:
        self._exchange, self._route, self._send = exchange, route, send
        self._start: Message | None = None  # Held back while a JSON body gathers.
        self._streams = False
        self._pending = b""
        self._held = b""  # An event that may turn out to be the stream's last.

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._streams = kind.startswith("text/event-stream")
            if kind.startswith("application/json"):
                self._start = message
                return
        if message["type"] != "http.response.body" or not (self._streams or self._start):
            return await self._send(message)

        self._pending += message.get("body", b"")
        more = message.get("more_body", False)
        if self._start is None:
            *events, self._pending = self._pending.split(b"\n\n")
            body = b"".join(self._event(event + b"\n\n") for event in events)
            if body or not more:
                rest = b"" if more else self._held + self._pending
                await self._send({**message, "body": body + rest})
        elif not more:
            body = self._reported(self._pending)
            MutableHeaders(scope=self._start)["content-length"] = str(len(body))
            await self._send(self._start)
            await self._send({**message, "body": body})

    def _event(self, event: bytes) -> bytes:
        """What can be sent now that `event` has come."""
        held, self._held = self._held, b""
        if _RESPONSE_ENDS.match(event):
            return self._reported_event(event, inside="response")
        if _MESSAGE_ENDS.match(event):
            return self._reported_event(event)
        if event.startswith(b"data: [DONE]") and held:
            return self._reported_event(held) + event
        if self._route.endswith("completions") and _CHOICE_ENDS.search(event):
            self._held = event
            return held
        return held + event

    def _reported_event(self, event: bytes, inside: str | None = None) -> bytes:
        head, label, data = event.partition(b"data: ")
        return head + label + self._reported(data, inside) + b"\n\n"

    def _reported(self, text: bytes, inside: str | None = None) -> bytes:
        reports = [prompt.value for prompt in self._exchange.prompts if prompt.value]
        if not reports:
            return text.strip()
        body: dict[str, Any] = orjson.loads(text)
        target = body[inside] if inside else body
        several = self._route == "/v1/completions" and len(reports) > 1
        target["sglext"] = {
            **(target.get("sglext") or {}),
            "scr": reports if several else reports[-1],
        }
        return orjson.dumps(body)
