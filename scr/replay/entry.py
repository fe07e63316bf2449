"""Every log format becomes this one kind of request."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from scr.config import InvalidInputError

Json = dict[str, Any]
Prompt = str | list[int]


class LogError(InvalidInputError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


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

    @property
    def session_id(self) -> str | None:
        return self.body.get("session_id")


class Notes:
    """The notes count what was left out or estimated, by cause."""

    _MAX_CAUSES = 50

    def __init__(self, keeps_images: bool = False) -> None:
        self.keeps_images = keeps_images
        self.line = 0  # That is being read.
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, tuple[int, int]] = {}  # The first and the last.

    def add(self, cause: str) -> None:
        """Note the cause, at most once for each line."""
        if cause not in self._lines and len(self._lines) >= self._MAX_CAUSES:
            cause = "left out content of further kinds"
        first, last = self._lines.get(cause, (self.line, None))
        self._counts[cause] += last != self.line
        self._lines[cause] = first, self.line

    def left_out(self, kind: object) -> None:
        self.add(f"left out content of type {ascii(kind)[:40]}, so the counts are too low")

    def __iter__(self) -> Iterator[str]:
        for cause, count in self._counts.items():
            where = f"line {self._lines[cause][0]}"
            yield f"{where} and {count - 1:,} more: {cause}" if count > 1 else f"{where}: {cause}"
