"""Find a conversation's tool uses and turns, and take pieces out of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nlargest
from typing import NamedTuple

from scr.editing.dialects import Dialect, Json, Kind, Piece, size_of

ASSISTANTS = (Kind.REPLY, Kind.THOUGHT, Kind.CALL)

_EARLIER_REQUESTS = 4  # The most that are measured beside the present one.


class Ruler(NamedTuple):
    """A ruler counts tokens for one request. Its `prompt` has the template's and the tools' too."""

    prompt: Callable[[list[Json]], int]
    text: Callable[[str], int]
    media: Callable[[Json], int] = lambda message: 0  # What a message has beyond `prompt`'s count.


class Use(NamedTuple):
    """A tool use is the numbers of two pieces."""

    call: int | None
    result: int
    tool: str


@dataclass
class Conversation:
    """Pieces are numbered in order, so their numbers hold while a client appends."""

    messages: list[Json]
    dialect: Dialect
    pieces: list[Piece] = field(default_factory=list, init=False)
    homes: list[int] = field(default_factory=list, init=False)  # For each piece, its message.

    def __post_init__(self) -> None:
        for index, message in enumerate(self.messages):
            for piece in self.dialect.pieces(message):
                self.pieces.append(piece)
                self.homes.append(index)

    @cached_property
    def uses(self) -> list[Use]:
        """Some models number their calls anew in each reply, so a result answers the latest."""
        uses, unanswered = [], defaultdict[str | None, list[int]](list)
        for number, piece in enumerate(self.pieces):
            if piece.kind is Kind.CALL:
                unanswered[piece.call].append(number)
            elif piece.kind is Kind.RESULT and (calls := unanswered[piece.call]):
                uses.append(Use(calls[-1], number, self.pieces[calls.pop()].tool))
            elif piece.kind is Kind.RESULT:
                uses.append(Use(None, number, piece.tool))
        return uses

    @cached_property
    def turns(self) -> list[list[int]]:
        """Return the assistant's pieces, by turn. A turn spans a whole loop of tools.

        What a user adds to a result, as agents do with reminders, does not end it.
        """
        turns: list[list[int]] = [[]]
        looping = False
        for number, piece in enumerate(self.pieces):
            if piece.kind in ASSISTANTS:
                turns[-1].append(number)
            if piece.kind is not Kind.ASK:
                looping = piece.kind is Kind.RESULT
            elif turns[-1] and not looping:
                turns.append([])
        return turns

    def without(self, numbers: Collection[int]) -> dict[int, Json]:
        """Return the messages by their index. Those that are untouched are the same objects."""
        touched = defaultdict(list)
        for number in sorted(numbers):
            touched[self.homes[number]].append(self.pieces[number])
        edited = (
            self.dialect.without(message, touched[index]) if index in touched else message
            for index, message in enumerate(self.messages)
        )
        return {index: message for index, message in enumerate(edited) if message is not None}

    def has_exceeded(self, limit: int, measure: Callable[[list[Json]], int]) -> bool:
        """Return whether its prompt, or that of an earlier request in it, is over `limit` tokens.

        Many templates drop reasoning once a user speaks. The prompt then shrinks, and that must
        not bring back what was taken out before.
        """
        if (spare := limit - measure(self.messages)) < 0:
            return True
        likeliest = nlargest(_EARLIER_REQUESTS, self._requests_before_asks())
        return any(measure(self.messages[:end]) > limit for size, end in likeliest if size > spare)

    def _requests_before_asks(self) -> Iterator[tuple[int, int]]:
        """Yield the most tokens of reasoning that each has shown, and its count of messages."""
        size, request, previous = 0, (0, 0), Kind.ASK
        for piece, home in zip(self.pieces, self.homes, strict=True):
            if piece.kind in ASSISTANTS and previous not in ASSISTANTS:
                request = size, home
            if piece.kind is Kind.THOUGHT:
                size += size_of(self.messages[home])
            elif piece.kind is Kind.ASK:
                yield request
                size, request = 0, (0, 0)
            previous = piece.kind
