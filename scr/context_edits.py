"""Read context edits in Anthropic's JSON, from a request or from `--scr-context-edits`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictStr, ValidationError, model_validator

MAX_EDITS = 8  # Each may cost a rendering of the prompt.
OFF, AUTO = "off", "auto"

_AUTO_KEEPS = 5
_AUTO_TRIGGER = 32_768  # Or a quarter of the context, if that is less.
_NAME_CHARS = 64

_Names = Annotated[frozenset[StrictStr], Field(strict=False)]  # JSON has them as a list.


class _Fields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: each for key, each in value.items() if each is not None}


class Trigger(_Fields):
    type: Literal["input_tokens", "tool_uses"]
    value: int = Field(ge=0)


class _Uses(_Fields):
    type: Literal["tool_uses"]
    value: int = Field(ge=0)


class _Tokens(_Fields):
    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class _Turns(_Fields):
    type: Literal["thinking_turns"]
    value: int = Field(ge=1)


class ClearToolUses(_Fields):
    type: Literal["clear_tool_uses_20250919"] = "clear_tool_uses_20250919"
    trigger: Trigger = Trigger(type="input_tokens", value=100_000)
    keep: _Uses = _Uses(type="tool_uses", value=3)
    clear_at_least: _Tokens = _Tokens(type="input_tokens", value=0)
    exclude_tools: _Names = frozenset()
    clear_tool_inputs: bool | _Names = False

    def clears_input_of(self, tool: str) -> bool:
        tools = self.clear_tool_inputs
        return tools if isinstance(tools, bool) else tool in tools


class ClearThinking(_Fields):
    type: Literal["clear_thinking_20251015"] = "clear_thinking_20251015"
    keep: _Turns = _Turns(type="thinking_turns", value=1)


ContextEdit = ClearToolUses | ClearThinking
_TYPES: dict[str, type[ContextEdit]] = {
    kind().type: kind for kind in (ClearToolUses, ClearThinking)
}


@dataclass(frozen=True, slots=True)
class ContextEdits:
    edits: tuple[ContextEdit, ...] = ()
    keeps_thinking: bool = False  # A thinking edit said `all`, and so is not among the `edits`.
    left_out: tuple[str, ...] = ()  # The types that are unknown here.


def parse(value: object, field: str = "context_management") -> ContextEdits:
    """Return the edits in `{"edits": [...]}`, or raise a `ValueError` that names what is wrong."""
    if not isinstance(value, dict) or value.keys() - {"edits"}:
        raise ValueError(f"{field}: must be a JSON object whose only key is `edits`")
    given = [] if value.get("edits") is None else value["edits"]
    if not isinstance(given, list) or len(given) > MAX_EDITS:
        raise ValueError(f"{field}.edits: must be a list of at most {MAX_EDITS} edits")
    edits, keeps_thinking, left_out = [], False, []
    for index, edit in enumerate(given):
        where = f"{field}.edits.{index}"
        if not isinstance(edit, dict) or not isinstance(edit.get("type"), str):
            raise ValueError(f"{where}.type: an edit must be a JSON object with a type")
        if (kind := _TYPES.get(edit["type"])) is None:
            left_out.append(edit["type"][:_NAME_CHARS])
        elif kind is ClearThinking and edit.get("keep") in ("all", {"type": "all"}):
            _validated(kind, {**edit, "keep": None}, where)
            keeps_thinking = True
        else:
            edits.append(_validated(kind, edit, where))
    return ContextEdits(tuple(edits), keeps_thinking, tuple(left_out))


def policy(setting: str, context: int) -> tuple[ContextEdit, ...]:
    """Return the edits that a setting stands for, on a model with a `context` of so many tokens."""
    if (word := setting.strip().lower()) in (OFF, ""):
        return ()
    if word == AUTO:
        trigger = Trigger(type="input_tokens", value=min(context // 4, _AUTO_TRIGGER))
        return (ClearToolUses(trigger=trigger, keep=_Uses(type="tool_uses", value=_AUTO_KEEPS)),)
    try:
        value = json.loads(setting)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"must be {OFF}, {AUTO} or JSON: {error}") from None
    parsed = parse({"edits": value} if isinstance(value, list) else value, "policy")
    if parsed.left_out:
        raise ValueError(f"{parsed.left_out[0]!a} is unknown; the edits are {', '.join(_TYPES)}")
    return parsed.edits


def _validated(kind: type[ContextEdit], edit: dict[str, Any], where: str) -> ContextEdit:
    try:
        return kind.model_validate(edit)
    except ValidationError as error:
        first = error.errors()[0]
    path, problem = first["loc"][:2], first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        problem = "unknown key"
    elif path[0] == "clear_tool_inputs":
        path, problem = path[:1], "must be true, false or a list of names"
    name = ".".join(ascii(str(key)[:_NAME_CHARS])[1:-1] for key in path)
    raise ValueError(f"{where}.{name}: {problem}")
