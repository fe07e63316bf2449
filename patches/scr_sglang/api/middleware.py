"""Open an exchange for each request, and add the reports to a response that was generated."""

import re
from typing import Any

import orjson
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scr_sglang.api.exchange import SCOPE_KEY, Exchange, current
from scr_sglang.api.identity import responded
from scr_sglang.api.routes import Style
from scr_sglang.api.usage import write_edits, write_reports

# In a JSON string every quote is escaped, so no generated text can match these.
_CHOICE_ENDS = re.compile(rb'"finish_reason": ?"|"choices": ?\[\]')
_RESPONSE_ENDS = re.compile(rb"event: response\.(completed|incomplete)\n")
_CALLS = re.compile(rb'id": ?"(call|toolu)_')
_MESSAGE_ENDS = re.compile(rb"event: message_delta\n")

_REPORTED = (Style.CHAT, Style.COMPLETIONS, Style.RESPONSES, Style.MESSAGES, Style.OLLAMA)


def install_middleware() -> None:
    from sglang.srt.entrypoints.http_server import app

    if all(entry.cls is not ReportMiddleware for entry in app.user_middleware):
        app.user_middleware.append(Middleware(ReportMiddleware))  # Innermost.


class ReportMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope[SCOPE_KEY] = Exchange()
        token = current.set(exchange)
        try:
            await self._app(scope, receive, _Response(exchange, send).send)
        finally:
            current.reset(token)


class _Response:
    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange, self._send = exchange, send
        self._start: Message | None = None  # Held back while a JSON body gathers.
        self._streams = False
        self._pending = b""
        self._held = b""  # An event that may turn out to be the stream's last.

    async def send(self, message: Message) -> None:
        if self._exchange.style not in _REPORTED:
            return await self._send(message)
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
        """Return what can be sent now that `event` has come."""
        held, self._held = self._held, b""
        if self._exchange.conversation is not None and _CALLS.search(event):
            responded(self._exchange, orjson.loads(event.partition(b"data: ")[2]))
        if _RESPONSE_ENDS.match(event):
            return self._reported_event(event, inside="response")
        if _MESSAGE_ENDS.match(event):
            return self._reported_event(event)
        if event.startswith(b"data: [DONE]") and held:
            return self._reported_event(held) + event
        if self._exchange.style in (Style.CHAT, Style.COMPLETIONS) and _CHOICE_ENDS.search(event):
            self._held = event
            return held
        return held + event

    def _reported_event(self, event: bytes, inside: str | None = None) -> bytes:
        head, label, data = event.partition(b"data: ")
        return head + label + self._reported(data, inside) + b"\n\n"

    def _reported(self, text: bytes, inside: str | None = None) -> bytes:
        body: dict[str, Any] = orjson.loads(text)
        responded(self._exchange, body)
        reports = [prompt.value for prompt in self._exchange.prompts if prompt.value]
        if not reports or self._exchange.style is None:
            return text.strip()
        response = body[inside] if inside else body
        write_reports(response, self._exchange.style, reports)
        if self._exchange.reports_edits:
            write_edits(response, self._exchange)
        return orjson.dumps(body)
