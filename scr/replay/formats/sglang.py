"""Read SGLang's own log, from `--log-requests --log-requests-level 3`, as JSON or as text."""

import ast
import dataclasses
import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

from cachetools import LRUCache

from scr.identity.inference import MAX_IDS
from scr.replay.entry import Entry, Json, Notes, UselessLogError
from scr.replay.formats.bodies import MEDIA, Bodies
from scr.replay.formats.facts import prompt_tokens, time_of
from scr.replay.formats.reader import Reader

_TEXT_LINE = re.compile(r"\b(Receive|Finish): (obj=GenerateReqInput\(.*)")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d [\d:.]+)")
_ELLIPSIS = re.compile(r"""['"\]] \.\.\. ['"\[]""")  # Where level 2 has left out the middle.
_FIELDS = ("rid", "text", "input_ids", "session_id", "cache_salt", "extra_key", "lora_path")
_LEVEL = "log with --log-requests-level 3"
_CUT_AT = 1024  # Level 2 keeps so much of each end.
_IN_FLIGHT = 1024  # Requests that wait for their replies, so that they stay in order of arrival.


class SglangLog(Reader):
    name = "SGLang request log"
    in_order = True

    def __init__(self, bodies: Bodies, notes: Notes) -> None:
        self._bodies, self._notes = bodies, notes
        self._waiting: OrderedDict[tuple[str, int], tuple[Entry, bool]] = OrderedDict()
        self._arrivals: LRUCache[Hashable, list[int]] = LRUCache(
            MAX_IDS
        )  # The line of each request id's last.

    def claims(self, value: Json) -> bool:
        return str(value.get("event")).startswith("request.") and "obj" in value

    def read(self, value: Json) -> Iterator[Entry]:
        request, finished = value["obj"], value["event"] == "request.finished"
        if value["event"] == "request.received.openai":  # It is logged again, once rendered.
            return
        if str(request.get("rid")).startswith("HEALTH_CHECK"):
            return
        for rid, entry in self._entries(request, value.get("headers")):
            arrival = self._arrivals.setdefault(rid, [0])
            if not finished or not arrival[0]:
                arrival[0] = entry.line
                timed = dataclasses.replace(entry, time=time_of(self._notes, value))
                self._waiting[rid, entry.line] = timed, False
            if finished and (key := (rid, arrival[0])) in self._waiting:
                reply = _whole(value["out"].get("output_ids")) or value["out"].get("text")
                known = {"reply": reply, "usage": prompt_tokens(value["out"].get("meta_info"))}
                self._waiting[key] = dataclasses.replace(self._waiting[key][0], **known), True
        while self._waiting and (
            next(iter(self._waiting.values()))[1] or len(self._waiting) > _IN_FLIGHT
        ):
            yield self._waiting.popitem(last=False)[1][0]

    def finish(self) -> Iterator[Entry]:
        return (entry for entry, _ in self._waiting.values())

    def _entries(self, request: Json, headers: Any) -> Iterator[tuple[str, Entry]]:
        prompt = request.get("input_ids") or request.get("text") or []
        if request.get("input_ids") is None and request.get("text") is None:
            raise UselessLogError(f"the request has no prompt: {_LEVEL}")
        batch = prompt and isinstance(prompt, list) and not isinstance(prompt[0], int)
        for index, each in enumerate(prompt if batch else [prompt]):
            own = {name: request.get(name) for name in _FIELDS}
            for name, value in own.items():
                if name not in ("text", "input_ids") and isinstance(value, list):
                    own[name] = value[index]
            body = {**own, "input_ids": _whole(each), "model": own["lora_path"]}
            for name in (name for name in MEDIA if request.get(name)):
                body[name] = request[name][index] if batch else request[name]
            (entry,) = self._bodies.entries(body, headers=headers)
            yield str(own["rid"] or f"{entry.line} {index}"), entry


def from_text(line: str) -> Json | None:
    """Return a line of the text format as the JSON format has it, or `None` for another line."""
    if (found := _TEXT_LINE.search(line)) is None:
        return None
    try:
        call: Any = ast.parse(f"line({found[2]})", mode="eval").body
        parts = {keyword.arg: keyword.value for keyword in call.keywords}
        fields = (k for k in parts.pop("obj").keywords if k.arg in (*_FIELDS, *MEDIA))
        request = {keyword.arg: _literal(keyword.value) for keyword in fields}
        rest = {name: ast.literal_eval(node) for name, node in parts.items() if name == "headers"}
        if "out" in parts:
            pairs = zip(parts["out"].keys, parts["out"].values, strict=True)
            rest["out"] = {k.value: ast.literal_eval(v) for k, v in pairs if k.value != "meta_info"}
    except (SyntaxError, ValueError, AttributeError, MemoryError, RecursionError):
        cause = f"cut short or not readable: {_LEVEL} and --log-requests-format json"
        raise (UselessLogError if _ELLIPSIS.search(line) else ValueError)(cause) from None
    stamp = _STAMP.match(line)
    return {
        "event": "request.received" if found[1] == "Receive" else "request.finished",
        "obj": request,
        "timestamp": stamp and stamp[1],
        **rest,
    }


def _literal(node: Any) -> Any:
    """SGLang prints an image of a chat request as a call of its class."""
    if isinstance(node, ast.Call):
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List) and node.elts and isinstance(node.elts[0], ast.Call | ast.List):
        return [_literal(each) for each in node.elts]
    return ast.literal_eval(node)


def _whole(prompt: Any) -> Any:
    mark = "..." if isinstance(prompt, str) else ["..."]
    if prompt and len(prompt) == 2 * _CUT_AT + len(mark) and prompt[_CUT_AT:-_CUT_AT] == mark:
        raise UselessLogError(f"SGLang has cut out the middle: {_LEVEL}")
    return prompt
