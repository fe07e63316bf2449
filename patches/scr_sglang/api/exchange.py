"""The middleware and the hooks that run under it share this state of one HTTP request."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from scr.config import Options
from scr.identity.clients import Name, Owner
from scr_sglang.api.routes import Style


@dataclass(eq=False, slots=True)
class PromptReport:
    """This is one prompt's report. With `n` above 1, all samples share the first one written."""

    value: dict[str, Any] | None = None


@dataclass(eq=False, slots=True)
class Exchange:
    style: Style | None = None  # Set with the rest, if the body is one that generates.
    name: Name | None = None  # Of its session.
    options: Options = field(default_factory=Options)
    owner: Owner = field(default_factory=Owner)
    salts: dict[str, str] = field(default_factory=dict)  # `cache_salt` and `extra_key`.
    scope: str = ""  # If the session is inferred: a digest of its owner and `prompt_cache_key`.
    affinity: str = ""  # Requests that have the same go to the same replica.
    conversation: int | None = None  # What its tool calls will prove, if it has no session id.
    prompts: list[PromptReport] = field(default_factory=list)


current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
