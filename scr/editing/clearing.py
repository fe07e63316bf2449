"""Choose the pieces that each of Anthropic's two edits clears."""

from collections.abc import Callable
from typing import NamedTuple

from scr.context_edits import ClearThinking, ClearToolUses
from scr.editing.conversation import ASSISTANTS, Conversation
from scr.editing.dialects import Json, Kind


class Clearing(NamedTuple):
    groups: list[set[int]]  # The pieces of each tool use, or of each thinking turn.
    least_tokens: int = 0  # If it would clear fewer, it clears nothing.


def old_thinking(conversation: Conversation, edit: ClearThinking) -> Clearing:
    pieces = conversation.pieces
    turns = ({n for n in turn if pieces[n].kind is Kind.THOUGHT} for turn in conversation.turns)
    return Clearing(list(filter(None, turns))[: -edit.keep.value])


def old_tool_uses(
    conversation: Conversation,
    edit: ClearToolUses,
    measure: Callable[[list[Json]], int],
    *,
    spare_unread: bool,
) -> Clearing:
    """With `spare_unread`, results stay until the model has replied to them."""
    uses, pieces, groups = conversation.uses, conversation.pieces, []
    replies = (n for n in reversed(range(len(pieces))) if pieces[n].kind in ASSISTANTS)
    read = next(replies, 0) if spare_unread else len(pieces)
    for call, result, tool in uses[: max(len(uses) - edit.keep.value, 0)]:
        if tool not in edit.exclude_tools and result < read:
            own = (result, call) if edit.clears_input_of(tool) else (result,)
            groups.append({n for n in own if n is not None and pieces[n].clearable})
    if not any(groups):
        return Clearing([])
    if edit.trigger.type == "tool_uses":
        triggered = len(uses) > edit.trigger.value
    else:
        triggered = conversation.has_exceeded(edit.trigger.value, measure)
    return Clearing(groups if triggered else [], edit.clear_at_least.value)
