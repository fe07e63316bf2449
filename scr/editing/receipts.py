"""Write a request's receipt. Any change that a digest cannot rule out counts as the client's."""

import hashlib
from datetime import date

import orjson

from scr.editing.conversation import Conversation
from scr.editing.dialects import Json
from scr.editing.editor import Edited
from scr.receipt import Receipt

_PREFIXES = 128  # A request that appends more messages than this is judged without its receipt.
# The turns, and the fields that vary between requests and are known not to reach the template.
_NOT_SETUP = {
    *("messages", "input", "previous_response_id", "context_management", "truncation", "scr"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p", "seed"),
    *("stream", "stream_options", "store", "metadata", "rid", "request_id"),
}


def receipt_for(body: Json, conversation: Conversation, edited: Edited) -> Receipt | None:
    try:
        setup, prefixes = _digests(body, conversation)
    except orjson.JSONEncodeError:  # It reads JSON that is nested more deeply than it can write.
        return None
    removed = {kind: _bits(own) for kind, own in edited.removed.items()}
    return Receipt(setup, tuple(prefixes[-_PREFIXES:]), removed) if prefixes else None


def _bits(numbers: set[int]) -> str:
    digits = ("01"[number in numbers] for number in range(max(numbers), -1, -1))
    return f"{int(''.join(digits), 2):x}"


def _digests(body: Json, conversation: Conversation) -> tuple[str, list[str]]:
    """A template may show the date, or move a late system message to the front."""
    setup = [date.today(), {key: body[key] for key in sorted(body.keys() - _NOT_SETUP)}]
    turns, so_far, prefixes = set(conversation.homes), hashlib.sha256(), list[str]()
    for index, message in enumerate(conversation.messages):
        if index in turns:
            so_far.update(orjson.dumps(_without_breakpoints(message)))
            prefixes.append(so_far.hexdigest()[:16])
        else:
            setup.append([len(prefixes), _without_breakpoints(message)])
    if prefixes and conversation.messages[-1].get("clear_at"):
        prefixes[-1] += "!"  # The next turn withdraws this instruction, and so is no append.
    return hashlib.sha256(orjson.dumps(setup)).hexdigest()[:16], prefixes


def _without_breakpoints(message: Json) -> Json:
    """Clients move `cache_control` to the newest message, whose text becomes a block for that."""
    if not isinstance(blocks := message.get("content"), list):
        return message
    blocks = [{key: block[key] for key in block if key != "cache_control"} for block in blocks]
    plain = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return {**message, "content": blocks[0]["text"] if plain else blocks}
