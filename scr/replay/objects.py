"""Take the JSON objects out of a file, and go on after whatever is damaged."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, TextIO

from scr.config import InvalidInputError
from scr.replay.entry import Json, Notes, Place, UselessLogError
from scr.replay.formats.sglang import from_text

MAX_OBJECT_CHARS = 1 << 28

# A bracket that opens a timestamp belongs to its line.
_BETWEEN_REQUESTS = re.compile(r"(?:[\s,\]\ufeff\x1a]|\[(?=\s*(?:[{\]]|\Z)))*")
_BROKEN = "this is cut off, or is not JSON"
_UNDECODED = re.compile("[\udc80-\udcff]")
_REQUEST_KEY = re.compile(r'"(messages|input|prompt|input_ids|obj|resourceSpans)"\s*:')


class _Unzipped(io.RawIOBase):
    """It ends where the gzip stream breaks, so that all before that can be read."""

    def __init__(self, packed: Any) -> None:
        self._file, self.damage = gzip.GzipFile(fileobj=packed), ""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = b"" if self.damage else self._file.read1(min(len(buffer), 1024))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            data, self.damage = b"", str(error)
        buffer[: len(data)] = data
        return len(data)


def read_objects(path: str, label: str, notes: Notes) -> Iterator[Json]:
    """`path` may be `-`. `notes.place` follows each object, in the file that `label` names."""
    unzipped = None
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = io.BufferedReader(unzipped := _Unzipped(raw))
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", "surrogateescape")
            yield from _objects(text, label, notes)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None
    if unzipped and unzipped.damage:
        notes.add(f"the gzip file is damaged, so its end may be wrong or lost: {unzipped.damage}")


def _objects(text: TextIO, label: str, notes: Notes) -> Iterator[Json]:
    """Yield objects from lines of their own, from an array, or after a logger's prefix."""
    decoder, buffer, at, line, ended = json.JSONDecoder(), "", 0, 1, False
    while True:
        between = _BETWEEN_REQUESTS.match(buffer, at)
        assert between is not None
        start, value, damage = between.end(), None, None
        notes.place = Place(line + between.group().count("\n"), label)
        if buffer.startswith("{", start):
            value, end, damage = _decode(decoder, buffer, start, ended)
            if damage:
                end = _after_damage(buffer, start, between.group())
        else:
            end = buffer.find("\n", start)
        if end < 0 and not ended:
            if len(buffer) - at > MAX_OBJECT_CHARS:
                raise InvalidInputError(f"{notes.place}: over {MAX_OBJECT_CHARS:,} characters")
            more = text.read(max(len(buffer) - at, 1 << 20))
            buffer, at, ended = buffer[at:] + more, 0, not more
            continue
        if start == len(buffer):
            return
        end = len(buffer) if end < 0 else end
        if damage:
            notes.lost(damage)
        elif value is None:
            value = _in_line(decoder, buffer[start:end], notes)
        if value is not None and _UNDECODED.search(buffer, start, end):
            notes.lost("this is not UTF-8")
        elif value is not None:
            yield value
        line, at = line + buffer.count("\n", at, end), end


def _decode(
    decoder: json.JSONDecoder, buffer: str, start: int, ended: bool
) -> tuple[Any, int, str | None]:
    """Return an object and its end, or its damage. With neither, the buffer stops inside it."""
    try:
        return *decoder.raw_decode(buffer, start), None
    except RecursionError:
        return None, -1, "this JSON is nested too deeply"
    except ValueError as error:
        rest = buffer[getattr(error, "pos", start) :].rstrip()
        near_the_end = len(rest) < 12 and "\n" not in rest and not rest.startswith(("}", "]"))
        if near_the_end or str(error).startswith("Unterminated string"):
            return None, -1, _BROKEN if ended else None
        return None, -1, _BROKEN


def _after_damage(buffer: str, start: int, before: str) -> int:
    """Return where the next line starts that is indented no more than the damaged object."""
    indent = len(before.rpartition("\n")[2])
    found = re.compile(rf"\n[ \t]{{0,{indent}}}[^\s}}\]]").search(buffer, start)
    return found.start() if found else -1


def _in_line(decoder: json.JSONDecoder, text: str, notes: Notes) -> Any:
    """Return the request in a line that does not start with one, if any."""
    try:
        if (value := from_text(text)) is not None:
            return value
    except UselessLogError as error:
        raise InvalidInputError(f"{notes.place}: {error}") from None
    except ValueError as error:
        return notes.lost(str(error))
    start = text.find('{"')
    if start < 0 or not _REQUEST_KEY.search(text, start) or "obj=" in text[:start]:
        return notes.add("skipped a log line that is not a request")
    with suppress(ValueError, RecursionError):
        return decoder.raw_decode(text, start)[0]
    return notes.lost("this is not JSON after its prefix")
