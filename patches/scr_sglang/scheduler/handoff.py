"""These hooks serve a prefill server that hands its requests to a decode server, and that one.

The prefill server sends a row as it is after the pass, with its spans, and makes the record when
the transfer has ended. The decode server has no sessions, and only passes the report on.
"""

import logging
from collections.abc import Callable
from typing import Any

from scr.report import Reason, Report
from scr_sglang.memory.cache import cache_of
from scr_sglang.request.state import reservation_of, state_of
from scr_sglang.sglang_types import Req
from scr_sglang.ticket import REPORT_KEY, read_closing_id

logger = logging.getLogger(__name__)


def see_a_shared_cache(_: None, queue: Any, req: Req, decode_prefix_len: int) -> None:
    """A decode server with the plugin has none. One without would give our spans to other users."""
    cache = cache_of(queue.scheduler)
    if decode_prefix_len and not cache.shared_later:
        cache.shared_later = True
        logger.warning("A decode server has a radix cache, so no span will be reused from now on.")


def send_prefix(
    original: Callable[..., None], scheduler: Any, req: Req, *args: Any, **kwargs: Any
) -> None:
    """A record's pages may be on their way from the host, for which only the pass waits."""
    reservation = reservation_of(req)
    if not (cache_of(scheduler).entries.host and reservation and reservation.spliced):
        original(scheduler, req, *args, **kwargs)


def restore_report(buffers: Any, req: Req, *_: Any, **__: Any) -> None:
    """An optimistic prefill that is made again has lost its report, and perhaps its spans."""
    state, own = state_of(req), req.customized_info or {}
    if state is None or state.reservation is None or not state.report or REPORT_KEY in own:
        return
    report, again = state.report, state.reservation
    if report.spans and not again.spliced:
        report = Report(report.prompt_tokens, again.prefix_len, (), Reason.EVICTED)
    req.customized_info = own | {REPORT_KEY: [report.to_json()]}


def close_nothing(original: Callable[..., None], scheduler: Any, received: Any) -> None:
    received.session_id, _ = read_closing_id(received.session_id)
    if received.session_id in scheduler.session_controller:
        original(scheduler, received)
