"""A chat template's marker tokens, and the parts into which they divide a prompt."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scr.spans import Tokens

_HEADER_TOKENS = 48  # The most that stand between one part's text and the next one's.


class Role(IntEnum):
    """Whose text a part is. A tool call is the assistant's."""

    SYSTEM = 0
    USER = 1
    ASSISTANT = 2
    REASONING = 3
    TOOL = 4


class Opener(NamedTuple):
    """The `tokens` that stand before a part's text. The one at `anchor` is searched for."""

    tokens: tuple[int, ...]
    anchor: int
    role: Role


class Part(NamedTuple):
    """A message, or its reasoning or tool call. Its text is `[start, end)`, after its `header`."""

    role: Role
    header: int
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Template:
    """What is known of a model's tokens. The default knows nothing, not even their text."""

    decode: Callable[[list[int]], str] = lambda ids: "".join(f"\0{id}\0" for id in ids)
    vocabulary: int = 1 << 31  # Ids from here on stand for images.
    openers: tuple[Opener, ...] = ()
    closers: Mapping[Role, frozenset[int]] = field(default_factory=dict)
    framing: frozenset[int] = frozenset()  # All that the template writes between two parts.
    blanks: frozenset[int] = frozenset()  # Whitespace.
    instructs_in_user: bool = False  # It puts the system prompt or the tools in a user message.

    def text(self, tokens: Tokens) -> str:
        """Decode `tokens`. An image becomes its hash, so that two images differ as text."""
        ids, parts, start = tokens.tolist(), [], 0
        if not ids or (min(ids) >= 0 and max(ids) < self.vocabulary):
            return self.decode(ids)
        for index, token in enumerate(ids):
            if not 0 <= token < self.vocabulary:
                if not index or token != ids[index - 1]:
                    parts += [self.decode(ids[start:index]), f"\0{token}\0"]
                start = index + 1
        return "".join([*parts, self.decode(ids[start:])])

    @cached_property
    def markers(self) -> frozenset[int]:
        anchors = frozenset(opener.tokens[opener.anchor] for opener in self.openers)
        return anchors.union(*self.closers.values())


class Outline:
    """The parts of one text. All before the first opener is the system's."""

    def __init__(self, template: Template, tokens: Tokens) -> None:
        self._template, self.tokens = template, tokens
        self._openings: list[tuple[int, int, Role]] = [(0, 0, Role.SYSTEM)]  # Start, end, role.
        self._marks: list[int] = []
        self._ids: list[int] = []
        if template.openers:
            self._find_openers()
        self._starts = [start for start, _, _ in self._openings]

    def __len__(self) -> int:
        return len(self._openings)

    def role(self, index: int) -> Role:
        return self._openings[index][2]

    def index(self, position: int) -> int:
        """The last part that opens at `position` or before it."""
        return bisect.bisect_right(self._starts, position) - 1

    def parts(self, first: int, last: int) -> list[Part]:
        """Parts `first` to `last`, both included, without whitespace at their edges."""
        parts, blanks, item = [], self._template.blanks, self.tokens.item
        header = self._end(first - 1) if first else 0
        for index in range(first, last + 1):
            (_, start, role), end = self._openings[index], self._end(index)
            following = end
            while start < end and item(start) in blanks:
                start += 1
            while start < end and item(end - 1) in blanks:
                end -= 1
            parts.append(Part(role, header, start, end))
            header = following
        return parts

    def _end(self, index: int) -> int:
        """Where the part's closer stands, or else the next opener."""
        _, start, role = self._openings[index]
        limit = len(self.tokens)
        if index + 1 < len(self._openings):
            limit = max(self._openings[index + 1][0], start)
            start = max(start, limit - _HEADER_TOKENS)
        return self._closer(role, start, limit)

    def _closer(self, role: Role, start: int, limit: int) -> int:
        closers, at = self._template.closers.get(role, ()), bisect.bisect_left(self._marks, start)
        while at < len(self._marks) and self._marks[at] < limit:
            if self._ids[at] in closers:
                return self._marks[at]
            at += 1
        return limit

    def _find_openers(self) -> None:
        tokens, markers = self.tokens, self._template.markers
        marks = np.flatnonzero((tokens >= min(markers)) & (tokens <= max(markers)))
        if len(marks) > len(tokens) // 8:  # The markers are far apart in the vocabulary.
            marks = marks[np.isin(tokens[marks], list(markers))]
        ids, found = tokens[marks], []
        self._marks, self._ids = marks.tolist(), ids.tolist()
        for pattern, anchor, role in self._template.openers if len(marks) else ():
            starts = marks[ids == pattern[anchor]] - anchor
            for offset, token in enumerate(pattern):
                if offset != anchor:
                    starts = starts[tokens.take(starts + offset, mode="clip") == token]
            found += [(start, start + len(pattern), role) for start in starts.tolist()]
        for opening in sorted(found, key=lambda each: (each[0], -each[1])):
            start, end, role = opening
            _, previous_end, previous = self._openings[-1]
            if start < previous_end or end > len(tokens):
                continue
            # A system prompt may quote the markers of reasoning and tools.
            if previous is Role.SYSTEM and role > Role.USER:
                near = max(previous_end, start - _HEADER_TOKENS)
                if self._closer(Role.SYSTEM, near, start + 1) > start:
                    continue
            self._openings.append(opening)
