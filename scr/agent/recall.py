"""List, search and read the archive, for the model's `recall` tool and for the keeper."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from scr.agent.archive import CONTEXT, USER, Archive, Item
from scr.text import printable

MAX_HITS = 5
_MAX_WORDS, _LINE_CHARS = 32, 300
# Archived turns quote messages that are items of their own.
_QUOTED = re.compile(r'\{"role": "\w+", ("tool_call_id": "[^"]*", )?"content": "\[[a-z]+-\d{5}')


class Hit(NamedTuple):
    item: Item
    line: str
    rarest: str  # Of the query's words in the line.
    share: float  # Of the query's words that the line has, with rare words weighing more.

    @property
    def text(self) -> str:
        """Return the line, or the part of a long line that is around its rarest word."""
        at = self.line.casefold().index(self.rarest)
        start = max(0, min(at - _LINE_CHARS // 2, len(self.line) - _LINE_CHARS))
        return self.line[start : start + _LINE_CHARS]

    def __str__(self) -> str:
        return f"{self.item.id} ({_origin(self.item)}): {self.text}"


def recall(archive: Archive, query: str) -> str:
    """Return the item of that id, the lines that match best, or without a query the list."""
    if (name := query.strip(" []\n").rpartition("/")[2]) in archive:
        return f"{_describe(archive.item(name))}\n{archive.read(name)}"
    if not _words(query):
        return "\n".join(map(_describe, _evidence(archive))) or "The archive is empty."
    hits = search(archive, query)[:MAX_HITS]
    best = (hit for hit in hits if hit.share >= hits[0].share / 2)
    return "\n".join(map(str, best)) or "No line of the archive has any of these words."


def search(archive: Archive, query: str) -> list[Hit]:
    """Return the lines that match, best first. Of equal matches, the newest comes first."""
    words, searched = _words(query), 0
    found: dict[str, tuple[Item, list[str]]] = {}
    for item, line in _lines(archive):
        searched, folded = searched + 1, line.casefold()
        if own := [word for word in words if word in folded]:
            found[line] = item, own
    counts = Counter(word for _, own in found.values() for word in own)
    weights = {word: math.log(1 + searched / max(counts[word], 1)) for word in words}
    whole = sum(weights.values())
    hits = (
        Hit(item, line, min(own, key=counts.__getitem__), sum(weights[w] for w in own) / whole)
        for line, (item, own) in reversed(found.items())
    )
    return sorted(hits, key=lambda hit: -hit.share)


def _words(query: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", query.casefold())))[:_MAX_WORDS]


def _evidence(archive: Archive) -> list[Item]:
    return [item for item in archive.items() if item.kind not in ("recall", "rule", "rules")]


def _describe(item: Item) -> str:
    return f"{item.id} {item.time} {_origin(item)}".rstrip()


def _origin(item: Item) -> str:
    parts = item.source, item.command and f"$ {item.command}"
    return ", ".join(printable(part[:_LINE_CHARS]) for part in parts if part)


def _lines(archive: Archive) -> Iterator[tuple[Item, str]]:
    """Yield each item's lines, and one by which its file, URL or command can be found."""
    for item in _evidence(archive):
        lines = archive.read(item.id).splitlines()
        yield from ((item, line) for line in lines if not _QUOTED.match(line))
        if item.source not in (USER, CONTEXT):
            yield item, f"{len(lines)} lines from {_origin(item)}"
