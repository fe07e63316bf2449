"""Every log format becomes this one kind of request."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from scr.config import InvalidInputError

Json = dict[str, Any]
Prompt = str | list[int]


class Place(NamedTuple):
    line: int
    file: str = ""  # If there are several.

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


class LogError(InvalidInputError):
    """One request cannot be counted."""

    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(f"{place}: {cause}")
        self.cause = cause


class UselessLogError(InvalidInputError):
    """The way in which the log was written makes any count from it wrong."""


@dataclass(frozen=True, slots=True)
class Entry:
    """`body` is a chat request whose content is all text, or else it has a rendered `prompt`.

    Five more keys are ours. `owner` and `agent` complete its session's name. `images` lists each
    image's mark and its base64. `media` says that some other image or the like was left out.
    `joins_system` is what its route puts between system messages, if the template takes only one.
    Two more may be there: its `own_edits`, and its `reply_tokens` if it asks for truncation.
    """

    line: int
    body: Json
    reply: Json | Prompt | None  # The assistant's message or text, if the log has it.
    time: float | None = None  # In seconds since 1970.
    usage: int | None = None  # The prompt's tokens, as the server that it went to counted them.
    file: str = ""
    in_order: bool = False  # Its format has requests in the order of time.

    @property
    def session_id(self) -> str | None:
        return self.body.get("session_id")

    @property
    def place(self) -> Place:
        return Place(self.line, self.file)


class Notes:
    """The notes count what was left out or estimated, by cause."""

    _MAX_CAUSES = 50

    def __init__(self, keeps_images: bool = False) -> None:
        self.keeps_images = keeps_images
        self.place = Place(0)  # That is being read.
        self._counts: Counter[str] = Counter()
        self._places: dict[str, tuple[Place, Place]] = {}  # The first and the last.

    def add(self, cause: str, place: Place | None = None) -> None:
        """Note the cause, at most once for each line."""
        if cause not in self._places and len(self._places) >= self._MAX_CAUSES:
            cause = "left out more, for further causes"
        place = place or self.place
        first, last = self._places.get(cause, (place, None))
        self._counts[cause] += last != place
        self._places[cause] = min(first, place) if first.file == place.file else first, place

    def lost(self, cause: str, place: Place | None = None) -> None:
        self.add(f"{cause}; it was left out", place)

    def left_out(self, kind: object) -> None:
        self.add(f"left out content of type {ascii(kind)[:40]}, so the counts are too low")

    def __iter__(self) -> Iterator[str]:
        for cause, count in self._counts.items():
            where = self._places[cause][0]
            yield f"{where} and {count - 1:,} more: {cause}" if count > 1 else f"{where}: {cause}"
