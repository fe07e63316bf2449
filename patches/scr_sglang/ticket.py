"""In a ticket, the HTTP process tells the scheduler about a request that has a session.

SGLang's messages have fixed fields, so a ticket travels among the custom sampling parameters.
"""

import itertools
import math
import time
from typing import Any

from pydantic import BaseModel

from scr.config import Options
from scr.identity.clients import Name, Owner
from scr.receipt import Receipt

REPORT_KEY = "scr"  # Under which the report comes back.
_KEY = "__scr__"


class Ticket(BaseModel):
    name: Name | None  # `None` asks to infer the session among the requests of the same `scope`.
    owner: Owner
    scope: str = ""
    conversation: int | None = None  # The same for all requests that its tool calls connect.
    options: Options
    receipt: Receipt | None = None
    removed_tokens: int = 0  # By context edits.
    issued: float  # The HTTP process's clock, so that all ranks expire sessions alike.
    received: float  # By the wall clock, which a scheduler on another host shares.
    shadow: bool = False


class TicketClock:
    """It lets a scheduler, which may be on another host, go on with the clock of its tickets."""

    def __init__(self) -> None:
        self.rounds = itertools.count()  # For ranks that compare their readings now and then.
        self._offset = -math.inf

    def set(self, ticket: Ticket) -> None:
        self._offset = max(self._offset, ticket.issued - time.monotonic())

    def now(self) -> float:
        return time.monotonic() + self._offset


def put_ticket(sampling_params: Any, ticket: Ticket | None) -> None:
    """Attach `ticket`, in place of anything that the client sent under its key."""
    _pop(sampling_params)
    if ticket is not None:
        others = sampling_params.custom_params or {}
        sampling_params.custom_params = {**others, _KEY: ticket.model_dump_json()}


def take_ticket(sampling_params: Any) -> Ticket | None:
    text = _pop(sampling_params)
    return None if text is None else Ticket.model_validate_json(text)


def closing_id(session_id: str, owner: Owner) -> str:
    """Return what `/close_session` sends as the id, since its message has no other field."""
    return _KEY + ",".join([*owner, session_id])


def read_closing_id(text: str) -> tuple[str, Owner]:
    if not text.startswith(_KEY) or text.count(",") < 2:
        return text, Owner()
    api_key, user, session_id = text.removeprefix(_KEY).split(",", 2)
    return session_id, Owner(api_key, user)


def _pop(sampling_params: Any) -> Any:
    params = sampling_params.custom_params
    if not isinstance(params, dict) or _KEY not in params:
        return None
    sampling_params.custom_params = {k: v for k, v in params.items() if k != _KEY} or None
    return params[_KEY]
