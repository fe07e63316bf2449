"""Make a request's record of what the tree has left of its row."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from scr.pages.ledger import NO_PAGES
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains
from scr_sglang.memory.tree import use_entries
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import tokens_of

if TYPE_CHECKING:
    from scr_sglang.sglang_types import RadixCache


def keep_prompt(tree: RadixCache, reservation: Reservation, end: int) -> None:
    """Let the session's other requests use a prompt while its reply is decoded, as under stock."""
    end = end // tree.page_size * tree.page_size
    if (lease := reservation.lease) is None or end <= reservation.req.kv.cache_protected_len:
        return
    remains = _gather(reservation, Remains(end, private=True))
    lease.extend(remains.pages)  # The request goes on reading them.
    _record(tree, reservation, replace(remains, pages=lease.borrowed))


def keep_row(tree: RadixCache, reservation: Reservation, request: SessionRequest) -> None:
    """Keep the prompt and the reply of a row that is being released."""
    req, lease = reservation.req, reservation.lease
    length = min(req.owned_kv_len(), len(req.origin_input_ids) + len(req.output_ids))
    remains = _gather(reservation, Remains(length, private=reservation.spliced))
    if remains.length:
        pages = np.concatenate([lease.borrowed if lease else NO_PAGES, remains.pages])
        _record(tree, reservation, replace(remains, pages=pages))
    request.store.pages.ledger.unpin(remains.pages)


def _gather(reservation: Reservation, remains: Remains) -> Remains:
    for hold in reservation.holds.values():
        hold.keep(remains)
    return remains


def _record(tree: RadixCache, reservation: Reservation, remains: Remains) -> None:
    req, request = reservation.req, reservation.request
    assert request is not None
    # A prefill that was cut off knows less than the record that it came from.
    match = reservation.match if reservation.prefilled else None
    request.keep(tokens_of(req), len(req.origin_input_ids), remains, match, reservation.lineage)
    if request.kept is not None and reservation.spliced and request.kept.base:
        # As a node's parent does, its part in the tree outlasts it.
        use_entries(tree, request.kept, request.session.key)
