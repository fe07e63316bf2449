"""Edit a request's messages. The result depends on the request alone, here and in `scr replay`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from scr.context_edits import ClearThinking, ContextEdit, ContextEdits
from scr.editing import clearing
from scr.editing.conversation import Conversation, Ruler
from scr.editing.dialects import Json
from scr.editing.truncation import Truncation
from scr.report import Edit


@dataclass(frozen=True, slots=True)
class Orders:
    """These say what to do with one request."""

    edits: tuple[ContextEdit, ...] = ()
    by_policy: bool = False  # The client has not asked for those edits.
    room: int | None = None  # The most tokens that the prompt may have, if it may be truncated.

    @classmethod
    def of(
        cls, own: ContextEdits | None, policy: Iterable[ContextEdit], room: int | None
    ) -> "Orders":
        """Claude Code always says to keep all thinking. That is heeded, but is no edit."""
        if (own := own or ContextEdits()).edits:
            return cls(own.edits, False, room)
        edits = (e for e in policy if not (own.keeps_thinking and isinstance(e, ClearThinking)))
        return cls(tuple(edits), True, room)

    def __bool__(self) -> bool:
        return bool(self.edits) or self.room is not None


@dataclass(slots=True)
class Edited:
    """Its counts are whole after `rendered`. The caller renders the result anyway."""

    messages: list[Json]
    dropped: set[int] = field(default_factory=set)  # Messages, by their index.
    removed: dict[Edit, set[int]] = field(default_factory=dict)  # Pieces, by their number.
    clearings: list[Json] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # Of the prompt, before and after each step.

    def rendered(self, prompt_tokens: int) -> None:
        self.sizes.append(prompt_tokens)

    @property
    def applied(self) -> list[Json]:
        """Return Anthropic's `applied_edits`."""
        steps = zip(self.clearings, pairwise(self.sizes), strict=False)
        return [own | {"cleared_input_tokens": max(old - new, 0)} for own, (old, new) in steps]

    @property
    def removed_tokens(self) -> int:
        return self.sizes[0] - self.sizes[-1] if self.sizes else 0

    def to_json(self) -> Json:
        return {
            "applied_edits": self.applied,
            "dropped_messages": len(self.dropped),
            "removed_tokens": self.removed_tokens,
        }


def edit(conversation: Conversation, orders: Orders, ruler: Ruler) -> Edited:
    """Apply the edits in order, and then truncate. No prompt is measured twice, or without need."""
    ruler, edited = _remembering(ruler), Edited(conversation.messages)
    cleared: set[int] = set()
    left = dict(enumerate(conversation.messages))
    for each in orders.edits:
        if isinstance(each, ClearThinking):
            kind, unit = Edit.REASONING, "cleared_thinking_turns"
            groups, least = clearing.old_thinking(conversation, each)
        else:
            kind, unit = Edit.TOOL_OUTPUT, "cleared_tool_uses"
            groups, least = clearing.old_tool_uses(
                conversation, each, ruler.prompt, spare_unread=orders.by_policy
            )
        if not (groups := [group for group in groups if not group <= cleared]):
            continue
        size, after = ruler.prompt(edited.messages), conversation.without(cleared.union(*groups))
        if not least or size - ruler.prompt(list(after.values())) >= least:
            left, edited.messages = after, list(after.values())
            cleared.update(*groups)
            edited.removed.setdefault(kind, set()).update(*groups)
            edited.clearings.append({"type": each.type, unit: len(groups)})
            edited.sizes.append(size)
    if orders.room is not None:
        rest = Conversation(edited.messages, conversation.dialect)
        if dropped := Truncation(rest, orders.room, ruler).dropped():
            edited.sizes.append(ruler.prompt(edited.messages))
            gone = edited.dropped = {index for place, index in enumerate(left) if place in dropped}
            edited.messages = [message for index, message in left.items() if index not in gone]
            homes = enumerate(conversation.homes)
            edited.removed[Edit.OLD_TURNS] = {number for number, home in homes if home in gone}
    return edited


def _remembering(ruler: Ruler) -> Ruler:
    # A key is the messages' identities, so each entry holds on to its messages.
    known: dict[tuple[int, ...], tuple[int, list[Json]]] = {}

    def prompt(messages: list[Json]) -> int:
        if (key := tuple(map(id, messages))) not in known:
            known[key] = ruler.prompt(messages), messages
        return known[key][0]

    return ruler._replace(prompt=prompt)
