"""Edit chat completions and Responses. SGLang's store of responses keeps the whole history."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from openai_harmony import Message as HarmonyMessage
from pydantic import BaseModel, TypeAdapter
from sglang.srt.entrypoints.harmony_utils import render_for_completion
from sglang.srt.entrypoints.openai.protocol import ChatCompletionMessageParam

from scr.editing.dialects import ChatDialect, HarmonyDialect
from scr_sglang.api.editing.applying import Route, apply, measuring, orders_for
from scr_sglang.api.exchange import SCOPE_KEY, Exchange, current
from scr_sglang.api.routes import Style
from scr_sglang.releases import release

_load = TypeAdapter(ChatCompletionMessageParam).validate_python
_dump = partial(BaseModel.model_dump, exclude_none=True)


def convert_chat(
    original: Callable[..., Any], serving: Any, request: Any, raw_request: Any = None
) -> Any:
    """SGLang calls this on a worker thread, which does not inherit the exchange."""
    exchange = raw_request.scope.get(SCOPE_KEY) if raw_request is not None else None
    if exchange is None or exchange.style is not Style.CHAT or request.input_ids is not None:
        return original(serving, request, raw_request)
    exchange.orders, token = orders_for(exchange, serving.tokenizer_manager), current.set(exchange)
    try:
        return original(serving, request, raw_request)
    finally:
        current.reset(token)


async def make_request(
    original: Callable[..., Coroutine[Any, Any, Any]], serving: Any, *args: Any, **kwargs: Any
) -> Any:
    """That coroutine awaits nothing, so it can run on a worker thread."""
    making, exchange = original(serving, *args, **kwargs), current.get()
    if exchange is not None and exchange.orders:
        return await asyncio.to_thread(asyncio.run, making)
    return await making


def process_messages(
    original: Callable[..., Any], serving: Any, request: Any, is_multimodal: bool, **options: Any
) -> Any:
    def render(messages: list[Any]) -> Sequence[int]:
        # Without `is_multimodal`, SGLang neither decodes the prompt again nor caches it.
        given = request.chat_template_kwargs
        changes = {"messages": messages, "chat_template_kwargs": given and dict(given)}
        ids: Sequence[int] = original(serving, request.model_copy(update=changes), False).prompt_ids
        return ids

    exchange = current.get()
    if exchange is not None and exchange.style in (Style.CHAT, Style.RESPONSES):
        route = Route(ChatDialect(), _dump, _load, render)
        request.messages = apply(exchange, serving.tokenizer_manager, request.messages, route)
        if exchange.edited and exchange.edited.dropped:
            release.drop_messages(request, exchange.edited.dropped)
    result = original(serving, request, is_multimodal, **options)
    if exchange is not None and exchange.edited and exchange.edited.removed and not measuring.get():
        # For a model with vision, one of SGLang's conversation templates gives only text.
        ids = result.prompt_ids or serving.tokenizer_manager.tokenizer.encode(result.prompt)
        exchange.edited.rendered(len(ids))
    return result


async def create_responses(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if (exchange := current.get()) is not None:
        exchange.orders = orders_for(exchange, serving.tokenizer_manager, request)
        previous = serving.response_store.get(request.previous_response_id)
        if serving.use_harmony and bool(previous) == (request.previous_response_id is not None):
            await asyncio.to_thread(_prepare_harmony, exchange, serving, request, previous)
    return await original(serving, request, *args, **kwargs)


def make_request_with_harmony(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    exchange = current.get()
    return (exchange and exchange.harmony_request) or original(*args, **kwargs)


def _prepare_harmony(exchange: Exchange, serving: Any, request: Any, previous: Any) -> None:
    try:
        whole, (ids,), _ = serving._make_request_with_harmony(request, previous)
    except (ValueError, TypeError, KeyError, RuntimeError):
        return  # SGLang meets the same error when it gets that far, and answers it.
    rendered = [(whole, ids)]

    def render(messages: list[Any]) -> Sequence[int]:
        if not any(known == messages for known, _ in rendered):
            rendered.append((messages, render_for_completion(messages)))
        return next(own for known, own in rendered if known == messages)

    route = Route(HarmonyDialect(), HarmonyMessage.to_dict, HarmonyMessage.from_dict, render)
    ids = render(apply(exchange, serving.tokenizer_manager, whole, route))
    if exchange.edited:
        exchange.edited.rendered(len(ids))
    exchange.harmony_request = whole, [ids], [ids]
