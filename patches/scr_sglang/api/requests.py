"""Hooks on a request's way from its body to the scheduler and back."""

import hashlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import HTTPException

from scr.config import InvalidInputError, Options, Settings, check_session_id
from scr.report import Reason, Report
from scr_sglang.api.exchange import Exchange, PromptReport, current
from scr_sglang.ticket import REPORT_KEY, Ticket, put_ticket

_SETTINGS = Settings.from_env()
_HEADER = _SETTINGS.session_header


async def read_body(original: Callable[..., Awaitable[Any]], request: Any) -> Any:
    body = await original(request)
    exchange = current.get()
    if exchange is None or not isinstance(body, dict):
        return body
    try:
        in_body = check_session_id(body.get("session_id"))
        in_header = check_session_id(_header(request), _HEADER)
        if in_body and in_header and in_body != in_header:
            raise InvalidInputError(f"session_id and {_HEADER} name different sessions")
        if "scr" in body:
            exchange.options = Options.parse(body.pop("scr"))
    except InvalidInputError as error:
        raise HTTPException(400, str(error)) from None
    exchange.session_id = in_body or in_header
    if _SETTINGS.infer_sessions:
        metadata = body.get("metadata")
        owner = [body.get("user"), body.get("prompt_cache_key")]
        owner.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
        if any(part is not None for part in owner):
            exchange.user = hashlib.sha256(ascii(owner).encode()).hexdigest()
    return body


def issue_ticket(tokenized: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(obj, "session_id"):  # An embedding request.
        return
    exchange = current.get() or Exchange()
    session_id = exchange.session_id or check_session_id(obj.session_id)
    ticket = None
    if session_id is not None or _SETTINGS.infer_sessions:
        user, options = exchange.user, exchange.options
        ticket = Ticket(session_id=session_id, user=user, options=options, issued=time.monotonic())
        replicas, name = manager.elastic_worker_count, session_id or user
        if name and replicas > 1 and tokenized.routed_dp_rank is None:
            digest = hashlib.sha256(name.encode()).digest()
            tokenized.routed_dp_rank = int.from_bytes(digest[:8]) % replicas
    put_ticket(tokenized.sampling_params, ticket)
    obj.scr_report = PromptReport()


def attach_report(
    outputs: AsyncGenerator[Any, None], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    report = getattr(obj, "scr_report", None)
    if report is None:
        return outputs
    exchange = current.get()
    if exchange is not None and report not in exchange.prompts:
        exchange.prompts.append(report)
    return _with_report(outputs, report)


async def _with_report(
    outputs: AsyncGenerator[Any, None], report: PromptReport
) -> AsyncGenerator[Any, None]:
    own = None
    async with aclosing(outputs):
        async for output in outputs:
            meta = output["meta_info"]
            sent = meta.get(REPORT_KEY)
            if report.value is None and sent:
                report.value = sent[0]
            elif report.value is None:  # It ended before its prefill did.
                report.value = Report(meta.get("prompt_tokens", 0), 0, (), Reason.ABORTED).to_json()
            # A sample that lost the shared entries to eviction made its own, exact prefill.
            if sent and _is_exact(sent[0]) != _is_exact(report.value):
                own = sent[0]
            value = meta[REPORT_KEY] = own or report.value
            # With `n` above 1, SGLang would count what its own warm-up request computed.
            if "cached_tokens" in meta:
                meta["cached_tokens"] = value["prefix_tokens"] + value["reused_tokens"]
            yield output


def _is_exact(report: dict[str, Any]) -> bool:
    return not report["approximate_tokens"]


def _header(request: Any) -> str | None:
    value: str | None = request.headers.get(_HEADER)
    # Starlette decodes headers as Latin-1, but the same id in a body is UTF-8.
    return value and value.encode("latin-1").decode(errors="backslashreplace")
