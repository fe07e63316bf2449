"""Drop a conversation's oldest messages until it fits, for `truncation: "auto"`.

Each drop moves all the entries that remain. So the places to cut are far apart, and are counted
from the conversation's start: a cut stays where it is until the prompt is too long again.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise

from scr.editing.conversation import ASSISTANTS, Conversation, Ruler
from scr.editing.dialects import Json, Kind, text_of

UNUSABLE_TOKENS = 6  # By so many, SGLang's longest input falls short of its context or its pool.

_FRAMING_TOKENS = 6  # About what a template puts around a message.
_SAMPLE_CHARS = 128
_STEPS = 3  # A step is at most a third of the room that turns have.


def room_for_a_prompt(context: int, reply_tokens: int | None) -> int:
    """A reply without a limit gets an eighth of the context."""
    return context - (context // 8 if reply_tokens is None else reply_tokens)


class Truncation:
    def __init__(self, conversation: Conversation, room: int, ruler: Ruler) -> None:
        self._conversation, self._room, self._ruler = conversation, room, ruler
        self._messages = conversation.messages
        # Instructions have no pieces, and so are not among these.
        self._kinds = {
            home: piece.kind
            for home, piece in zip(conversation.homes, conversation.pieces, strict=True)
        }

    def dropped(self) -> set[int]:
        """Return the messages that go. If nothing is enough, those are all that may go."""
        places = self._places()
        if not places or (excess := self._measure(self._messages) - self._room) <= 0:
            return set()
        fits, steps, cuts = cache(self._fits), self._steps(places), []
        for cut, tokens in steps:
            cuts.append(cut)
            if tokens >= excess:
                break
        # That estimate is nearly always right, and spares a search.
        if not fits(cuts[-1]):
            cuts = [cuts[-1], *(cut for cut, _ in steps)]
        elif len(cuts) == 1 or not fits(cuts[-2]):
            cuts = cuts[-1:]
        return self._before(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])

    def _places(self) -> list[int]:
        """Return the messages before which a cut parts no call from its result or reasoning."""
        homes, opened = self._conversation.homes, [0] * (len(self._messages) + 1)
        for call, result, _ in self._conversation.uses:
            if call is not None:
                opened[homes[call] + 1] += 1
                opened[homes[result] + 1] -= 1
        unanswered = list(accumulate(opened))
        return [
            index
            for (_, before), (index, kind) in pairwise(self._kinds.items())
            if not unanswered[index]
            and (kind is Kind.ASK or (kind in ASSISTANTS and before is Kind.RESULT))
        ]

    def _before(self, cut: int) -> set[int]:
        """A cut inside a turn spares the user's message that opened it."""
        asks = (index for index, kind in self._kinds.items() if index <= cut and kind is Kind.ASK)
        return {index for index in self._kinds if index < cut} - {max(asks, default=cut)}

    def _steps(self, places: list[int]) -> Iterator[tuple[int, int]]:
        """Yield the first place after each step and the last place, with the tokens before them."""
        step, tokens, due, allowed = self._step(), 0, 1, set(places)
        for index in self._kinds:
            if index == places[-1] or (index in allowed and tokens >= due * step):
                yield index, tokens
                due = tokens // step + 1
            if index < places[-1]:
                tokens += self._size(self._messages[index])

    def _step(self) -> int:
        """It is rounded down to two bits, so that a clock in the instructions seldom changes it."""
        first = min(self._kinds, key=lambda index: self._kinds[index] is not Kind.ASK)
        least = [m for i, m in enumerate(self._messages) if i == first or i not in self._kinds]
        room = self._room - self._measure(least) + self._size(self._messages[first])
        step = max(room // _STEPS, 2)
        return step - step % (1 << (step.bit_length() - 2))

    def _fits(self, cut: int) -> bool:
        gone = self._before(cut)
        left = [message for index, message in enumerate(self._messages) if index not in gone]
        rest = Conversation(left, self._conversation.dialect)
        return not rest.has_exceeded(self._room, self._measure)

    def _measure(self, messages: list[Json]) -> int:
        return self._ruler.prompt(messages) + sum(map(self._ruler.media, messages))

    def _size(self, message: Json) -> int:
        """Estimate the message's tokens from a piece in its middle."""
        text = text_of(message)
        sample = text[max(len(text) - _SAMPLE_CHARS, 0) // 2 :][:_SAMPLE_CHARS]
        tokens = self._ruler.text(sample) * len(text) // max(len(sample), 1)
        return _FRAMING_TOKENS + tokens + self._ruler.media(message)
