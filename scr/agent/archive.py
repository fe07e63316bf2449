"""Keep a run's evidence: each text with its id, its time and where it came from."""

import json
import re
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from scr.agent.context import parse
from scr.agent.files import write

USER = "user"  # The source of what the user said, as opposed to what they passed on.
CONTEXT = "context"  # The source of what a policy took out or wrote down.
_ID = re.compile(r".+-\d+")


@dataclass(frozen=True, slots=True)
class Item:
    id: str
    time: str  # ISO 8601, in UTC.
    source: str = ""  # A file, a URL, the user, the context or subagents.
    command: str = ""  # That printed it.

    @property
    def kind(self) -> str:
        return _kind(self.id)

    @property
    def number(self) -> int:
        return _number(self.id)


class Archive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = (path.name for path in (folder / "archive").iterdir() if _ID.fullmatch(path.name))
        # Oldest first. A source is read when it is first asked for.
        self._items: dict[str, Item | None] = dict.fromkeys(sorted(names, key=_number))

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def add(self, kind: str, text: str, source: str = CONTEXT, command: str = "") -> str:
        """Keep `text`, and return its id. Its source is written first, so it never lacks one."""
        last = _number(next(reversed(self._items))) if self._items else 0
        item = Item(f"{kind}-{last + 1:05}", _time(datetime.now(UTC)), source, command)
        (self._folder / "sources").mkdir(exist_ok=True)
        write(self._folder, self._folder / "sources" / item.id, json.dumps(asdict(item)))
        write(self._folder, self._folder / "archive" / item.id, text)
        self._items[item.id] = item
        return item.id

    def read(self, name: str) -> str:
        return (self._folder / "archive" / name).read_bytes().decode(errors="replace")

    def texts(self, kind: str) -> dict[str, str]:
        return {item.id: self.read(item.id) for item in self.items(kind)}

    def items(self, kind: str | None = None) -> list[Item]:
        """Return the items, or those of one kind, oldest first."""
        return [self.item(name) for name in self._items if kind in (None, _kind(name))]

    def item(self, name: str) -> Item:
        if (item := self._items[name]) is None:
            file = self._folder / "sources" / name
            item = Item(**json.loads(file.read_bytes())) if file.exists() else self._of_1(name)
            self._items[name] = item
        return item

    def _of_1(self, name: str) -> Item:
        """Version 1 of the folder kept no sources, but its files and contexts tell them."""
        written = (self._folder / "archive" / name).stat().st_mtime
        source = {"input": USER, "result": ""}.get(_kind(name), CONTEXT)
        time = _time(datetime.fromtimestamp(written, UTC))
        return Item(name, time, source, self._commands.get(name, ""))

    @cached_property
    def _commands(self) -> dict[str, str]:
        """The command behind each result, from the first context that has both."""
        commands: dict[str, str] = {}
        for file in sorted((self._folder / "versions").iterdir(), key=lambda path: int(path.name)):
            calls: dict[str, str] = {}
            for message in parse(file.read_text("utf-8")):
                if message["role"] == "assistant":
                    given = message.get("tool_calls") or ()
                    calls = {call["id"]: call["function"]["arguments"] for call in given}
                elif message["role"] == "tool":
                    name = message["content"].partition("]")[0][1:]
                    command = json.loads(calls[message["tool_call_id"]]).get("command", "")
                    commands.setdefault(name, str(command))
        return commands


def _kind(name: str) -> str:
    return name.rpartition("-")[0]


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])


def _time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
