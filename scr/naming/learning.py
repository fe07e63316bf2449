"""Learn a chat template's markers by rendering a few chats whose text is recognisable."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from scr.naming.template import Opener, Role, Template

Json = dict[str, Any]
# From messages and tools to a prompt's text, or to `None` if the template refuses them.
Render = Callable[[list[Json], list[Json] | None], str | None]

_TEXTS = {role: f"Zq{role.name.lower()}qZ" for role in Role}
_ROLES = {text: role for role, text in _TEXTS.items()}
_NAME, _TOOL = "ZqnameqZ", "ZqpurposeqZ"  # What varies within a header; a tool's description.
_CALL_ID = "ZqnameqZ1"  # Mistral's template insists on nine characters.
_ANY_TEXT = re.compile(f"({'|'.join(_ROLES)})")
_ANY_NAME = re.compile(f"{_NAME}1?|{_TOOL}")
_WORD_TOKENS = 3  # The most in a role's name.
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\b[A-Z]\w+:")


class _Joint(NamedTuple):
    """A joint is what the template writes between two texts, less the names and ids in it."""

    before: Role | None
    pieces: list[list[int]]
    after: Role | None


def learn(
    render: Render,
    encode: Callable[[str], list[int]],
    decode: Callable[[list[int]], str],
    added: Collection[int],
    vocabulary: int,
) -> Template:
    """`added` are the ids that the tokenizer has beside its ordinary words."""
    texts = [text for chat in _chats() if (text := render(*chat))]
    joints = [joint for text in texts for joint in _joints(text, encode)]
    markers = {token for token in added if decode([token]).strip()} - _quotes(joints, added)
    marked = any(markers.intersection(j.pieces[-1]) for j in joints if j.before is Role.USER)
    openers = _openers(joints, markers, decode) if marked else _plain_openers(joints, decode)
    closers: dict[Role, set[int]] = defaultdict(set)
    for before, pieces, _ in joints:
        first = next((token for piece in pieces for token in piece if token in markers), None)
        lists_tools = before is Role.SYSTEM and len(pieces) > 1
        if before is not None and first is not None and not lists_tools:
            closers[before].add(first)
    # A client may send reasoning inside the content, which the template then knows nothing of.
    for tag, role in (("<think>", Role.REASONING), ("</think>", Role.ASSISTANT)):
        if len(ids := encode(tag)) == 1 and openers:
            openers.add(Opener((ids[0],), 0, role))
    spaces = (encode(space * count) for space in "\n " for count in range(1, 5))
    blanks = {token for tokens in spaces for token in tokens if not decode([token]).strip()}
    if not marked:  # What `_plain_openers` leaves at the edges of a text.
        blanks |= {tokens[0] for sign in [*"<>[]", "><"] if len(tokens := encode(sign)) == 1}
    between = (joint for joint in joints if joint.before not in (None, Role.SYSTEM))
    framing = {token for joint in between for piece in joint.pieces for token in piece}
    user = [decode(list(opener.tokens)) for opener in openers if opener.role is Role.USER]
    heads = [text.partition(own)[0] for text in texts for own in _instructions(text)]
    return Template(
        decode,
        vocabulary,
        tuple(sorted(openers)),
        {role: frozenset(tokens) for role, tokens in closers.items()},
        frozenset(framing | blanks).union(*(opener.tokens for opener in openers)),
        frozenset(blanks),
        any(opener in head for head in heads for opener in user),
    )


def _chats() -> Iterator[tuple[list[Json], list[Json] | None]]:
    system, user, assistant, tool = (
        {"role": role.name.lower(), "content": _TEXTS[role]}
        for role in (Role.SYSTEM, Role.USER, Role.ASSISTANT, Role.TOOL)
    )
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _TEXTS[Role.REASONING])
    tool |= {"tool_call_id": _CALL_ID, "name": _NAME}
    function = {"name": _NAME, "arguments": {_NAME: _TEXTS[Role.ASSISTANT]}}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    call: Json = {"role": "assistant", "content": "", "tool_calls": calls}
    schema = {"type": "object", "properties": {_NAME: {"type": "string", "description": _NAME}}}
    definition = {"name": _NAME, "description": _TOOL, "parameters": schema}
    tools = [{"type": "function", "function": definition}]
    yield [system, user, assistant, user], None
    yield [user, assistant, user, assistant, user], None
    yield [system, user, assistant, system, user], None
    yield [user, assistant | thought], None
    yield [user, assistant, tool, assistant, user], None
    yield [user, call, tool, assistant, user], tools
    yield [system, user, call | thought, tool, call | thought, tool], tools


def _instructions(text: str) -> list[str]:
    return [own for own in (_TEXTS[Role.SYSTEM], _TOOL) if own in text]


def _joints(text: str, encode: Callable[[str], list[int]]) -> Iterator[_Joint]:
    cut = _ANY_TEXT.split(text)
    roles = [None, *(_ROLES[own] for own in cut[1::2]), None]
    for (before, after), between in zip(pairwise(roles), cut[::2], strict=True):
        yield _Joint(before, [encode(piece) for piece in _ANY_NAME.split(between)], after)


def _quotes(joints: list[_Joint], added: Collection[int]) -> set[int]:
    """Return the special tokens that stand on both sides of a text, and so tell no role."""
    edges = ((a.pieces[-1][-1:], b.pieces[0][:1]) for a, b in pairwise(joints))
    return {left[0] for left, right in edges if left and left == right and left[0] in added}


def _openers(
    joints: list[_Joint], markers: set[int], decode: Callable[[list[int]], str]
) -> set[Opener]:
    """Return, for each joint, the fewest tokens around its last marker that tell the next role."""
    choices = [
        (stretches, role)
        for before, pieces, role in joints
        # The text that lists the tools may quote any marker, and open no system prompt with it.
        if role is not None and not (role is Role.SYSTEM and (before is role or len(pieces) > 1))
        if (stretches := _marked(pieces, markers, decode))
    ]
    roles = defaultdict(set)
    for stretches, role in choices:
        for stretch in stretches:
            roles[stretch].add(role)
    chosen = (next((w for w in own if len(roles[w]) == 1), own[-1]) for own, _ in choices)
    return {Opener(*stretch, _strictest(roles[stretch])) for stretch in chosen}


def _plain_openers(joints: list[_Joint], decode: Callable[[list[int]], str]) -> set[Opener]:
    """Return each joint, and each role's common end, where the markers are ordinary words."""
    ends: dict[Role, list[list[int]]] = defaultdict(list)
    roles = defaultdict(set)
    for before, (*_, piece), role in joints:
        while piece and not decode(piece[-1:]).strip():
            piece = piece[:-1]
        # Reasoning in ordinary tags is recognised as text, within the assistant's message.
        if role is not None and _TAG.search(text := decode(piece)) and "think>" not in text:
            # A sign at either edge may merge with the text beside it.
            piece = piece if decode(piece[-1:]).isalnum() else piece[:-1]
            ends[role] += [piece[::-1]] if role is not Role.SYSTEM else []
            if before is not None:
                roles[tuple(piece[1:])].add(role)
    if end := list(commonprefix(ends[Role.USER]))[::-1]:  # The first message follows no other.
        roles[tuple(end[1:])].add(Role.USER)
    patterns = ((tokens, _strictest(own)) for tokens, own in roles.items() if len(tokens) > 1)
    return {Opener(tokens, tokens.index(max(tokens)), role) for tokens, role in patterns}


def _strictest(roles: set[Role]) -> Role:
    """Text that the template cannot tell from a user's is taken for a user's."""
    return Role.USER if Role.USER in roles else min(roles)


def _marked(
    pieces: list[list[int]], markers: set[int], decode: Callable[[list[int]], str]
) -> list[tuple[tuple[int, ...], int]]:
    """Return the last marker and the next word, with more and more of what stands before it."""

    def word(tokens: list[int]) -> int:
        letters = takewhile(lambda t: t not in markers and decode([t]).isalpha(), tokens)
        return len(list(letters))

    for piece in reversed(pieces):
        if places := [index for index, token in enumerate(piece) if token in markers]:
            at = places[-1]
            end = at + 1 + word(piece[at + 1 :][:_WORD_TOKENS])
            closer = places[0] if piece is pieces[0] else -1  # It belongs to the text before.
            most = 0 if end > at + 1 else min(max(at - closer - 1, 0), 2 * _WORD_TOKENS)
            return [(tuple(piece[at - more : end]), more) for more in range(most + 1)]
    return []
