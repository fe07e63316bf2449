"""Edit requests to `/v1/messages` and to its `count_tokens`, before SGLang converts them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import orjson
from fastapi.responses import JSONResponse
from sglang.srt.entrypoints.anthropic import serving as stock
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessage, AnthropicMessagesRequest

from scr.editing.dialects import BlockDialect
from scr_sglang.api.editing.applying import Route, apply, measuring, orders_for
from scr_sglang.api.exchange import Exchange, current

Handler = Callable[[Any, Any, Any], Awaitable[Any]]

# SGLang remarks on a request each time that it converts it.
stock.logger.addFilter(lambda _: not measuring.get())


async def handle_messages(original: Handler, serving: Any, request: Any, raw_request: Any) -> Any:
    if (exchange := current.get()) is not None:
        request.messages = await _edited(exchange, serving, request)
    return await original(serving, request, raw_request)


async def count_tokens(original: Handler, serving: Any, request: Any, raw_request: Any) -> Any:
    if (exchange := current.get()) is None:
        return await original(serving, request, raw_request)
    whole = AnthropicMessagesRequest.model_construct(**dict(request), max_tokens=1)
    request.messages = await _edited(exchange, serving, whole)
    response = await original(serving, request, raw_request)
    if response.status_code != 200 or not exchange.reports_edits:
        return response
    body = orjson.loads(response.body)
    before = body["input_tokens"] + (exchange.edited.removed_tokens if exchange.edited else 0)
    return JSONResponse(body | {"context_management": {"original_input_tokens": before}})


async def _edited(exchange: Exchange, serving: Any, request: Any) -> list[Any]:
    manager = serving.openai_serving_chat.tokenizer_manager
    exchange.orders = orders_for(exchange, manager)
    dump = partial(AnthropicMessage.model_dump, exclude_none=True)
    render = partial(_render, serving, request)
    route = Route(BlockDialect(), dump, AnthropicMessage.model_validate, render)
    work = partial(apply, exchange, manager, request.messages, route)
    return await asyncio.to_thread(work) if exchange.orders else work()


def _render(serving: Any, request: Any, messages: list[Any]) -> Sequence[int]:
    """Images stay placeholders, as in SGLang's own count."""
    copy = request.model_copy(update={"messages": list(map(_without_redacted, messages))})
    chat = serving._convert_to_chat_completion_request(copy)
    ids: Sequence[int] = serving.openai_serving_chat._process_messages(chat, False).prompt_ids
    return ids


def _without_redacted(message: Any) -> Any:
    """SGLang refuses redacted thinking, but an edit may be about to clear it."""
    blocks = [] if isinstance(message.content, str) else message.content
    kept = [block for block in blocks if block.type != "redacted_thinking"]
    return message if len(kept) == len(blocks) else message.model_copy(update={"content": kept})
