"""Read a log of any format, one request at a time."""

import codecs
import gzip
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TextIO

from scr.config import InvalidInputError, Settings
from scr.replay.entry import Entry, LogError, Notes
from scr.replay.formats import readers
from scr.replay.formats.sglang import from_text

MAX_REQUEST_CHARS = 1 << 28

# A bracket that opens a timestamp belongs to its line.
_BETWEEN_REQUESTS = re.compile(r"(?:[\s,\]\ufeff\x1a]|\[(?=\s*(?:[{\]]|\Z)))*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_REQUEST_KEY = re.compile(r'"(messages|input|prompt|input_ids|obj|resourceSpans)"\s*:')


def read_log(
    path: str, warn: Callable[[str], None], settings: Settings | None = None, images: bool = False
) -> Iterator[Entry]:
    """`path` may be `-`. At the end, `warn` is told of all that was left out."""
    notes = Notes(keeps_images=images)
    formats = readers(settings or Settings(), notes)
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", "surrogateescape")
            for value in _objects(text, notes):
                reader = next(each for each in formats if each.claims(value))
                yield from _checked(partial(reader.read, value), reader.name, notes)
    except (OSError, EOFError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None
    for reader in formats:
        yield from _checked(reader.finish, reader.name, notes)
    for note in notes:
        warn(note)


def _checked(read: Callable[[], Any], name: str, notes: Notes) -> list[Entry]:
    try:
        return list(read())
    except KeyError as error:
        raise LogError(notes.line, f"this {name} lacks the key {error}") from None
    except (TypeError, AttributeError, IndexError) as error:
        raise LogError(notes.line, f"this {name} has a value of the wrong type: {error}") from None
    except (ValueError, RecursionError) as error:
        raise LogError(notes.line, str(error)) from None


def _objects(text: TextIO, notes: Notes) -> Iterator[dict[str, Any]]:
    """Yield JSON objects from lines of their own, from an array, or after a logger's prefix."""
    decoder, buffer, at, line, ended, any_read = json.JSONDecoder(), "", 0, 1, False, False
    while True:
        between = _BETWEEN_REQUESTS.match(buffer, at)
        assert between is not None
        start, value = between.end(), None
        notes.line = line + between.group().count("\n")
        if buffer.startswith("{", start):
            value, end = _decode(decoder, buffer, start, notes.line)
        elif (end := buffer.find("\n", start)) < 0 and ended and start < len(buffer):
            end = len(buffer)
        if end < 0 and not ended:
            if len(buffer) - at > MAX_REQUEST_CHARS:
                raise LogError(notes.line, f"longer than {MAX_REQUEST_CHARS:,} characters")
            more = text.read(max(len(buffer) - at, 1 << 20))
            buffer, at, ended = buffer[at:] + more, 0, not more
            continue
        if end < 0:
            if start < len(buffer) and not any_read:
                raise LogError(notes.line, "not JSON, or cut off")
            if start < len(buffer):
                notes.add("the last request is cut off, and was left out")
            return
        if value is None:
            value = _in_line(decoder, buffer[start:end], notes, last=end == len(buffer))
        if value is not None:
            if undecoded := _UNDECODED.search(buffer, start, end):
                raise LogError(
                    notes.line + buffer.count("\n", start, undecoded.start()), "not UTF-8"
                )
            any_read = True
            yield value
        line, at = line + buffer.count("\n", at, end), end


def _decode(decoder: json.JSONDecoder, buffer: str, start: int, line: int) -> tuple[Any, int]:
    """The end is negative if the buffer stops inside the object."""
    try:
        return decoder.raw_decode(buffer, start)
    except RecursionError:
        raise LogError(line, "the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        rest = buffer[error.pos :].rstrip()
        near_the_end = len(rest) < 12 and "\n" not in rest and not rest.startswith(("}", "]"))
        if near_the_end or error.msg.startswith("Unterminated string"):
            return None, -1
        where = line + buffer.count("\n", start, error.pos)
        raise LogError(where, f"not JSON: {error.msg.removesuffix(' at')}") from None


def _in_line(decoder: json.JSONDecoder, text: str, notes: Notes, *, last: bool) -> Any:
    """Return the request in a line that does not start with one, if any."""
    start, cause = text.find('{"'), None
    try:
        if (value := from_text(text)) is not None:
            return value
    except ValueError as error:
        cause = str(error)
    if (
        cause is None
        and start >= 0
        and _REQUEST_KEY.search(text, start)
        and "obj=" not in text[:start]
    ):
        with suppress(json.JSONDecodeError, RecursionError):
            return decoder.raw_decode(text, start)[0]
        cause = "not JSON after its prefix"
    if cause and not last:
        raise LogError(notes.line, cause)
    notes.add(
        "the last request is cut off, and was left out"
        if cause
        else "skipped a log line that is not a request"
    )
    return None
