"""Let a session's request keep the window entries that SGLang is about to free."""

from typing import Any

from scr_sglang.memory.windows import WindowHold
from scr_sglang.request.state import reservation_of
from scr_sglang.sglang_types import PoolKind, Req


def before_freeing(_: object, req: Req, position: int, **__: Any) -> None:
    reservation = reservation_of(req)
    if reservation and isinstance(hold := reservation.holds[PoolKind.WINDOWS], WindowHold):
        hold.slide(position)
