"""Move a request's spans in place, if a second copy would not fit or would cost another session.

The sources are then freed just before SGLang allocates the targets, and count as evictable until
that. Nothing writes to a slot between the allocation and the move, which may overlap.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scr.records.record import Record
from scr.sessions.request import SessionRequest
from scr.spans import NOWHERE
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.tree import find_entries
from scr_sglang.releases import release
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import RequestState, reservation_of
from scr_sglang.scheduler.reserving import NoRoom, Plain, Reserved, reserve
from scr_sglang.sglang_types import Adder, Batch, Req


def if_needed(adder: Adder, state: RequestState, first: Reservation) -> Reserved | Plain | NoRoom:
    """Return the reservation to go on with: the `first`, or one that takes its place."""
    cache, req, request, match = cache_of(adder), first.req, first.request, first.match
    assert request is not None
    assert match is not None
    record, spans = match.record, first.plan.spans
    if not (request.replaces(record) and first.plan.reuses_after_edit(match)):
        return Reserved(first)
    with _locked(cache, req):
        short = lacking = _lacking(adder, req)
        if lacking > record.held - req.prefix_len:  # It has to wait in any case.
            return Reserved(first)
        if dispensable := request.can_dispense_with(match):
            short = max(lacking, _beyond_what_is_free(adder, req, request, record, lacking <= 0))
    if short <= 0:
        return Reserved(first)
    most = NOWHERE if dispensable else short
    short -= cache.entries.hold_in(first).go_in_place(most)
    in_tree = [span for span in spans if span.source < record.base]
    if short <= 0 or not in_tree:
        return Reserved(first)

    first.cancel()
    end = min(max(span.source_end for span in in_tree), record.base)
    start = max(end - short - cache.page_size, min(span.source for span in in_tree))
    with _locked(cache, req):
        cache.take(record, request.session.key, max(start, req.prefix_len), branches=lacking > 0)
    request.forget_plans()
    outcome = reserve(cache, req, state, adder.rem_total_tokens)
    if isinstance(outcome, Reserved):
        hold = cache.entries.hold_in(outcome.reservation)
        if hold.match.record is record:
            hold.go_in_place(most)
    return outcome


def free_sources(batch: Batch, *_: Any) -> None:
    cache = cache_of(batch)
    for reservation in filter(None, map(reservation_of, batch.reqs)) if cache.entries.lent else ():
        cache.entries.hold_in(reservation).free_sources()


def _lacking(adder: Adder, req: Req) -> int:
    """Return how many more slots SGLang would ask for than it can get, or a little more."""
    reply = min(req.sampling_params.max_new_tokens - len(req.output_ids), release.reply_estimate())
    wanted = len(req.full_untruncated_fill_ids) - req.prefix_len + max(int(reply), 0)
    return wanted + 2 * adder.page_size - int(adder.rem_total_tokens)


def _beyond_what_is_free(
    adder: Adder, req: Req, request: SessionRequest, record: Record, fits: bool
) -> int:
    """Return what a second copy lacks. If it `fits`, evict first what no active session needs."""
    cache = cache_of(adder)
    entries, ledger, pages = cache.entries, cache.entries.table.ledger, record.pages
    wanted = len(req.full_untruncated_fill_ids) - req.prefix_len - sum(entries.lent.values())
    wanted += sum(other.extend_end - other.prefix_len for other in adder.can_run_list)
    if fits and wanted > entries.available():
        ledger.pin(pages)
        lock = cache.lock(find_entries(cache, record, record.base, request.session.key)[1])
        cache.evict_older(entries, wanted, cache.store.sessions.first_active_use())
        cache.unlock(lock)
        ledger.unpin(pages)
    return wanted - entries.available()


@contextmanager
def _locked(cache: ScrCache, req: Req) -> Iterator[None]:
    """Keep the request's prefix, as SGLang does while it admits."""
    lock = cache.lock(req.last_node)
    try:
        yield
    finally:
        cache.unlock(lock)
