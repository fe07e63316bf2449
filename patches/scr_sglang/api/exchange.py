"""The middleware and the hooks that run under it share this state of one HTTP request."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from scr.config import Options
from scr.context_edits import ContextEdits
from scr.editing.editor import Edited, Orders
from scr.identity.clients import Name, Owner
from scr.receipt import Receipt
from scr_sglang.api.routes import Style

SCOPE_KEY = "scr.exchange"  # For code on a thread that does not inherit `current`.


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
    received: float = field(default_factory=time.time)
    shadow: bool = False  # Its session, if it is a new one, is served as under stock.
    may_edit: bool = True  # Whether context edits apply.
    prompts: list[PromptReport] = field(default_factory=list)

    body: dict[str, Any] = field(default_factory=dict)
    own_edits: ContextEdits | None = None
    orders: Orders = field(default_factory=Orders)
    measured: bool = False  # Its text has been tokenised before it is rendered for the model.
    edited: Edited | None = None
    receipt: Receipt | None = None
    harmony_request: Any = None  # Made ahead of SGLang's call, off the event loop.

    @property
    def reports_edits(self) -> bool:
        return bool(self.orders) or self.own_edits is not None


current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
