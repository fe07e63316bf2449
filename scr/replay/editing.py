"""Edit a logged request as the server would, by its own context edits or by a policy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from scr.context_edits import policy
from scr.editing.conversation import Conversation, Ruler
from scr.editing.dialects import ChatDialect
from scr.editing.editor import Edited, Orders, edit
from scr.editing.receipts import receipt_for
from scr.editing.truncation import room_for_a_prompt
from scr.receipt import Receipt
from scr.replay.entry import Entry, Json, LogError
from scr.replay.render import Renderer
from scr.spans import Tokens
from scr.text import well_formed

_SETUP = ("tools", "tool_choice", "chat_template_kwargs", "model")


class Sent(NamedTuple):
    """This is a request as the model gets it."""

    entry: Entry
    prompt: Tokens
    edited: Edited | None = None  # If it had orders.
    receipt: Receipt | None = None
    policy: str | None = None  # The setting, if nothing else has edited it.


@dataclass(frozen=True, slots=True)
class Editor:
    renderer: Renderer
    context: int

    def send(self, entry: Entry, prompt: Tokens, setting: str) -> Sent:
        """`prompt` is that of the entry as it is. A prompt that was logged as text stays."""
        body = entry.body
        if "messages" not in body:
            return Sent(entry, prompt)
        room = None
        if "reply_tokens" in body:
            room = room_for_a_prompt(self.context, body["reply_tokens"])
        orders = Orders.of(body.get("own_edits"), policy(setting, self.context), room)
        rendered = [(body["messages"], prompt)]

        def having(messages: list[Json]) -> Entry:
            return replace(entry, body={**body, "messages": messages})

        def render(messages: list[Json]) -> Tokens:
            if not any(known == messages for known, _ in rendered):
                rendered.append((messages, self.renderer.prompt(having(messages))))
            return next(tokens for known, tokens in rendered if known == messages)

        try:
            conversation = Conversation(body["messages"], ChatDialect())
            ruler = Ruler(
                lambda own: len(render(own)),
                lambda own: len(self.renderer.encode(well_formed(own))),
            )
            edited = edit(conversation, orders, ruler)
        except (TypeError, AttributeError) as error:
            raise LogError(
                entry.place, f"a tool call has a value of the wrong type: {error}"
            ) from None
        receipt = receipt_for({key: body.get(key) for key in _SETUP}, conversation, edited)
        alone = setting if orders.by_policy and not edited.dropped else None
        edited.rendered(len(prompt := render(edited.messages)))
        return Sent(having(edited.messages), prompt, edited if orders else None, receipt, alone)
