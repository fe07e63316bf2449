"""Edit one request's messages, by its own edits or the operator's, and note what was done."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

from scr.context_edits import policy
from scr.editing.conversation import Conversation, Ruler
from scr.editing.dialects import Dialect, Json
from scr.editing.editor import Edited, Orders, edit
from scr.editing.receipts import receipt_for
from scr.editing.truncation import UNUSABLE_TOKENS, room_for_a_prompt
from scr_sglang.api.editing.images import ImageTokens
from scr_sglang.api.exchange import Exchange
from scr_sglang.api.identity import SETTINGS

Message = TypeVar("Message")

measuring = ContextVar("measuring", default=False)


class Route(NamedTuple, Generic[Message]):
    """A route has objects of its own for messages, and its own way to render them."""

    dialect: Dialect
    dump: Callable[[Message], Json]
    load: Callable[[Json], Message]
    render: Callable[[list[Message]], Sequence[int]]


class _RefusedError(Exception):
    """SGLang cannot render these messages."""


def orders_for(exchange: Exchange, manager: Any, responses_request: Any = None) -> Orders:
    if not exchange.may_edit:
        return Orders()
    longest, reserved = manager.max_req_input_len, manager.num_reserved_tokens
    context = min(manager.model_config.context_len - reserved, longest + UNUSABLE_TOKENS)
    room = None
    if responses_request is not None and responses_request.truncation == "auto":
        room = min(room_for_a_prompt(context, responses_request.max_output_tokens), longest - 1)
    setting = exchange.options.override(SETTINGS).context_edits
    return Orders.of(exchange.own_edits, policy(setting, context), room)


def apply(
    exchange: Exchange, manager: Any, messages: list[Message], route: Route[Message]
) -> list[Message]:
    """Return the messages after the exchange's orders, or the very same list if nothing changed.

    A request with a session gets a receipt even without orders, as its next turn may have some.
    """
    in_session = exchange.name is not None or SETTINGS.infer_sessions
    if not (exchange.orders or in_session):
        return messages
    conversation = Conversation(list(map(route.dump, messages)), route.dialect)
    originals = dict(zip(map(id, conversation.messages), messages, strict=True))

    def load(dumped: list[Json]) -> list[Message]:
        return [originals.get(id(each)) or route.load(each) for each in dumped]

    def prompt(dumped: list[Json]) -> int:
        exchange.measured, token = True, measuring.set(True)
        try:
            return len(route.render(load(dumped)))
        except Exception as error:  # A model's own code refuses chats with errors of its own.
            raise _RefusedError from error
        finally:
            measuring.reset(token)

    def text(own: str) -> int:
        return len(manager.tokenizer.encode(own, add_special_tokens=False))

    try:
        ruler = Ruler(prompt, text, ImageTokens(getattr(manager, "processor", None)))
        edited = edit(conversation, exchange.orders, ruler)
    except _RefusedError:  # SGLang goes on with the request as it came, and names the cause.
        edited = Edited(conversation.messages)
    exchange.edited = edited
    if in_session:
        exchange.receipt = receipt_for(exchange.body, conversation, edited)
    return load(edited.messages) if edited.removed else messages
