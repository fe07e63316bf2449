"""Move a request's spans in place, if a second copy would not fit or would cost another session.

The sources are then freed just before SGLang allocates the targets, and count as evictable until
then. Nothing writes to a slot between the allocation and the move, which may overlap.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from scr.records.match import Match
from scr.records.record import Record
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.spans import NOWHERE
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.tree import find_entries
from scr_sglang.releases import release
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import RequestState, reservation_of
from scr_sglang.scheduler.reserving import NoRoom, Plain, Reserved, reserve
from scr_sglang.sglang_types import Adder, Batch, Node, Req


def if_needed(adder: Adder, state: RequestState, first: Reservation) -> Reserved | Plain | NoRoom:
    """Return the reservation to go on with: the `first`, or one that takes its place."""
    request, match = first.request, first.match
    if not (request and match and first.moves_spans and request.replaces(match.record)):
        return Reserved(first)
    with request.store.remembering(match.record):
        return _make_room(adder, state, first, request, match)


def _make_room(
    adder: Adder, state: RequestState, first: Reservation, request: SessionRequest, match: Match
) -> Reserved | Plain | NoRoom:
    cache, req = cache_of(adder), first.req
    record, spans, owner = match.record, first.plan.spans, request.session.key
    # Eviction can take what lies before the last source only by dropping the whole record.
    end = max(span.source_end for span in spans)
    with _locked(cache, req.last_node), _holding(cache, record, end, owner):
        short = lacking = _wanted(adder, req) - int(adder.rem_total_tokens)
    if lacking > record.held - req.prefix_len:  # It has to wait in any case.
        return Reserved(first)
    if dispensable := request.can_dispense_with(match):
        wanted = _wanted(adder, req) - sum(cache.entries.lent.values())
        wanted += sum(other.extend_end - other.prefix_len for other in adder.can_run_list)
        if lacking <= 0 and wanted > cache.entries.available() and cache.store.spare_is_dead:
            with _locked(cache, req.last_node), _holding(cache, record, record.length, owner):
                cache.evict_older(cache.entries, wanted, cache.store.sessions.first_active_use())
        short = max(lacking, wanted - cache.entries.available())
    if short <= 0:
        return Reserved(first)

    most = NOWHERE if dispensable else short
    short -= cache.entries.hold_in(first).go_in_place(most)
    start = min(span.source for span in spans)
    if short <= 0 or start >= record.base:
        return Reserved(first)
    first.cancel()
    if not dispensable:
        start = max(start, min(end, record.base) - short - cache.page_size)
    with _locked(cache, req.last_node):
        cache.take(record, owner, max(start, req.prefix_len), branches=lacking > 0)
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


def _wanted(adder: Adder, req: Req) -> int:
    """Return the slots that SGLang asks for to admit the request, or a little more."""
    reply = min(req.sampling_params.max_new_tokens - len(req.output_ids), release.reply_estimate())
    prompt = len(req.full_untruncated_fill_ids) - req.prefix_len
    return prompt + max(int(reply), 0) + 2 * adder.page_size


@contextmanager
def _holding(cache: ScrCache, record: Record, end: int, owner: SessionKey) -> Iterator[None]:
    """Keep the record's entries before `end` from eviction."""
    ledger = cache.entries.table.ledger
    pages = record.pages[: max(end - record.base, 0) // cache.page_size]
    ledger.pin(pages)
    with _locked(cache, find_entries(cache, record, min(end, record.base), owner)[1]):
        yield
    ledger.unpin(pages)


@contextmanager
def _locked(cache: ScrCache, node: Node) -> Iterator[None]:
    lock = cache.lock(node)
    yield
    cache.unlock(lock)
