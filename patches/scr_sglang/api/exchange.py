"""The state of one HTTP request, shared by the middleware and the hooks that run under it."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from scr.config import Options


@dataclass(eq=False, slots=True)
class PromptReport:
    """One prompt's report. With `n` above 1, all samples share the first one written."""

    value: dict[str, Any] | None = None


@dataclass(eq=False, slots=True)
class Exchange:
    session_id: str | None = None
    user: str = ""  # A digest of all that the body says about whose request it is.
    options: Options = field(default_factory=Options)
    prompts: list[PromptReport] = field(default_factory=list)


current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
