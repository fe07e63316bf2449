"""Read OpenAI chat requests, one at a time, from JSON Lines or a JSON array."""

import codecs
import gzip
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TextIO

from scr.config import InvalidInputError, check_session_id

LOG_VERSION = 1  # Of the lines that `scr agent` writes. Other lines have no version.
MAX_REQUEST_CHARS = 1 << 28

_BETWEEN_REQUESTS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class LogError(InvalidInputError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    body: dict[str, Any]
    reply: dict[str, Any] | None  # The assistant's message, if the log has the response.

    @property
    def session_id(self) -> str | None:
        return self.body.get("session_id")


def read_log(path: str, warn: Callable[[str], None]) -> Iterator[Entry]:
    """`path` may be `-`. A last request that is cut off is left out, with a warning."""
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", "surrogateescape")
            for line, value in _values(text, warn):
                yield _entry(line, value)
    except (OSError, EOFError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None


def _values(text: TextIO, warn: Callable[[str], None]) -> Iterator[tuple[int, Any]]:
    decoder, buffer, at, line, ended, any_read = json.JSONDecoder(), "", 0, 1, False, False
    while True:
        between = _BETWEEN_REQUESTS.match(buffer, at)
        assert between is not None
        line, at = line + between.group().count("\n"), between.end()
        try:
            value, end = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise LogError(line, "the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            rest = buffer[error.pos :].rstrip()
            near_the_end = len(rest) < 12 and "\n" not in rest and not rest.startswith(("}", "]"))
            if not near_the_end and not error.msg.startswith("Unterminated string"):
                where = line + buffer.count("\n", at, error.pos)
                raise LogError(where, f"not JSON: {error.msg.removesuffix(' at')}") from None
            if not ended:
                if len(buffer) - at > MAX_REQUEST_CHARS:
                    raise LogError(line, f"longer than {MAX_REQUEST_CHARS:,} characters") from None
                more = text.read(max(len(buffer) - at, 1 << 20))
                buffer, at, ended = buffer[at:] + more, 0, not more
                continue
            if at < len(buffer) and not (any_read and buffer[at] == "{"):
                raise LogError(line, "not JSON, or cut off") from None
            if at < len(buffer):
                warn(f"line {line}: the last request is cut off, and was left out")
            return
        if undecoded := _UNDECODED.search(buffer, at, end):
            raise LogError(line + buffer.count("\n", at, undecoded.start()), "not UTF-8")
        yield line, value
        line, at, any_read = line + buffer.count("\n", at, end), end, True


def _entry(line: int, value: Any) -> Entry:
    if not isinstance(value, dict):
        raise LogError(line, "a request must be a JSON object")
    if value.get("scr_log", LOG_VERSION) != LOG_VERSION:
        raise LogError(line, "written by a newer release of scr")
    body = value.get("body", value)
    messages = body.get("messages") if isinstance(body, dict) else None
    if not isinstance(messages, list) or not messages:
        raise LogError(line, "a chat request needs a list of `messages`")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise LogError(line, f"messages[{index}] needs a `role`")
    # As the arguments of the `openai` client are often logged.
    extra = body.get("extra_body")
    body = {**body, **(extra if isinstance(extra, dict) else {})}
    body = {key: item for key, item in body.items() if key not in ("extra_body", "response")}
    try:
        check_session_id(body.get("session_id"))
    except InvalidInputError as error:
        raise LogError(line, str(error)) from None
    match value.get("response"):
        case {"choices": [{"message": dict(reply)}, *_]}:
            return Entry(line, body, reply)
        case {"body": {"choices": [{"message": dict(reply)}, *_]}}:
            return Entry(line, body, reply)
    return Entry(line, body, None)
