"""A chat template's marker tokens divide a prompt into parts."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr.spans import Tokens

_HEADER_TOKENS = 48  # The most that stand between one part's text and the next one's.
_STRIDE, _LATER_MARKS = 8192, 12
_RESERVED = 1024  # A vocabulary has its special tokens below this, or else at its end.


class Role(IntEnum):
    """A role says whose text a part is. A tool call is the assistant's."""

    SYSTEM = 0
    USER = 1
    ASSISTANT = 2
    REASONING = 3
    TOOL = 4


_ROLES = list(Role)


class Opener(NamedTuple):
    """An opener's `tokens` stand before a part's text. The one at `anchor` is searched for."""

    tokens: tuple[int, ...]
    anchor: int
    role: Role


class Part(NamedTuple):
    """A part is a message, its reasoning or a call.

    Its text `[start, end)` follows its `header`.
    """

    role: Role
    header: int
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Template:
    """This is what is known of a model's tokens. The default knows nothing, not even their text."""

    decode: Callable[[list[int]], str] = lambda ids: "".join(f"\0{id}\0" for id in ids)
    vocabulary: int = 1 << 31  # Ids from here on stand for images.
    openers: tuple[Opener, ...] = ()
    closers: Mapping[Role, frozenset[int]] = field(default_factory=dict)
    framing: frozenset[int] = frozenset()  # All that the template writes between two parts.
    blanks: frozenset[int] = frozenset()  # Whitespace.
    instructs_in_user: bool = False  # It puts the system prompt or the tools in a user message.

    def text(self, tokens: Tokens) -> str:
        return self.read(tokens.tolist())

    def read(self, ids: list[int]) -> str:
        """Decode `ids`. An image becomes its hash, so that two images differ as text."""
        parts, start = [], 0
        if not ids or (min(ids) >= 0 and max(ids) < self.vocabulary):
            return self.decode(ids)
        for index, token in enumerate(ids):
            if not 0 <= token < self.vocabulary:
                if not index or token != ids[index - 1]:
                    parts += [self.decode(ids[start:index]), f"\0{token}\0"]
                start = index + 1
        return "".join([*parts, self.decode(ids[start:])])

    def marks(self, tokens: Tokens, start: int, end: int) -> Tokens:
        """Return where the markers stand from `start` to `end`, and in the two parts after that."""
        found, later, step = [np.empty(0, dtype=np.int64)], 0, _STRIDE
        while self.openers and start < len(tokens) and later < _LATER_MARKS:
            piece, markers = tokens[start : max(start, end) + step], self._markers
            own = np.flatnonzero(
                piece <= markers[-1] if markers[0] < _RESERVED else piece >= markers[0]
            )
            ids = piece[own]
            found.append(own[markers.take(markers.searchsorted(ids), mode="clip") == ids] + start)
            later += len(found[-1]) - int(found[-1].searchsorted(end))
            start, step = start + len(piece), 2 * step
        return np.concatenate(found)

    @cached_property
    def _markers(self) -> Tokens:
        anchors = {opener.tokens[opener.anchor] for opener in self.openers}
        return np.array(sorted(anchors.union(*self.closers.values())))

    @cached_property
    def closed_roles(self) -> dict[int, NDArray[np.bool_]]:
        """Return, for each closer, whether it ends a part of each role."""
        tokens = sorted(frozenset[int]().union(*self.closers.values()))
        return {t: np.array([t in self.closers.get(role, ()) for role in Role]) for t in tokens}

    @cached_property
    def patterns(self) -> tuple[Tokens, Tokens, NDArray[np.bool_], Tokens]:
        """Return the openers as arrays, the longest first, aligned at their anchors.

        They are the offsets from an anchor, each opener's tokens there, where it has none, and its
        start, end and role.
        """
        openers = sorted(self.openers, key=lambda opener: -len(opener.tokens))
        bounds = np.array([(-at, len(tokens) - at, role) for tokens, at, role in openers])
        offsets = np.arange(bounds[:, 0].min(), bounds[:, 1].max())
        wild = (offsets < bounds[:, :1]) | (offsets >= bounds[:, 1:2])
        tokens = np.zeros(wild.shape, dtype=np.int64)
        tokens[~wild] = [token for opener in openers for token in opener.tokens]
        return offsets, tokens, wild, bounds


class Outline:
    """An outline has a text's parts, as far as its `marks` go. The system's text comes first."""

    def __init__(self, template: Template, tokens: Tokens, marks: Tokens) -> None:
        self._template, self._tokens = template, tokens
        self.ends = [len(tokens)]  # For each part: where its closer stands, or the next opener.
        # For each part: where its opener starts and ends, and its role.
        self._opens, self._starts, self._roles = [0], [0], [int(Role.SYSTEM)]
        if len(marks):
            self._find_openers(marks)

    def __len__(self) -> int:
        return len(self._opens)

    def first(self, role: Role) -> int:
        """Return the first part of that role, or 0 if there is none."""
        return self._roles.index(role) if role in self._roles else 0

    def index(self, position: int) -> int:
        """Return the last part that opens at `position` or before it."""
        return bisect.bisect_right(self._opens, position) - 1

    def parts(self, first: int, last: int) -> list[Part]:
        """Return parts `first` to `last`, both included."""
        return [self.part(index) for index in range(first, min(last + 1, len(self._opens)))]

    def part(self, index: int) -> Part:
        """Its text has no whitespace at its edges."""
        blanks, item = self._template.blanks, self._tokens.item
        start, end = self._starts[index], self.ends[index]
        while start < end and item(start) in blanks:
            start += 1
        while start < end and item(end - 1) in blanks:
            end -= 1
        return Part(_ROLES[self._roles[index]], self.ends[index - 1] if index else 0, start, end)

    def _find_openers(self, marks: Tokens) -> None:
        tokens, template = self._tokens, self._template
        offsets, patterns, wild, bounds = template.patterns
        around = tokens.take(offsets[:, None] + marks, mode="clip")
        fits = ((around == patterns[..., None]) | wild[..., None]).all(axis=1)
        found = np.flatnonzero(fits.any(axis=0))
        before, after, roles = bounds[fits[:, found].argmax(axis=0)].T
        opens, starts = marks[found] + before, marks[found] + after
        keep = (opens >= 0) & (starts <= len(tokens))
        keep[1:] &= opens[1:] >= starts[:-1]
        self._opens += opens[keep].tolist()
        self._starts += starts[keep].tolist()
        self._roles += roles[keep].tolist()
        for system in [0, *(np.flatnonzero(roles[keep] == Role.SYSTEM) + 1).tolist()][::-1]:
            quoted = slice(system + 1, self._after_quotes(system))
            del self._opens[quoted], self._starts[quoted], self._roles[quoted]
        self._find_closers(marks, around[-offsets[0]])

    def _find_closers(self, marks: Tokens, ids: Tokens) -> None:
        limits, roles = np.array([*self._opens[1:], len(self._tokens)]), np.array(self._roles)
        earliest = np.maximum(limits - _HEADER_TOKENS, self._starts)
        earliest[-1] = self._starts[-1]
        for closer, of_roles in self._template.closed_roles.items():
            places = np.append(marks[ids == closer], len(self._tokens))
            np.minimum(limits, places[places.searchsorted(earliest)], limits, where=of_roles[roles])
        self.ends = limits.tolist()

    def _after_quotes(self, system: int) -> int:
        """Return the first opener that the system prompt does not just quote, like `<think>`."""
        closers = self._template.closers.get(Role.SYSTEM, frozenset())
        for index in range(system + 1, len(self._opens)):
            at = self._opens[index]
            header = self._tokens[max(self._starts[index - 1], at - _HEADER_TOKENS) : at + 1]
            if self._roles[index] <= Role.USER or not closers.isdisjoint(header.tolist()):
                return index
        return len(self._opens)
