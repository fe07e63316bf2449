"""Find the session of a request that has reached the scheduler."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from scr.report import Reason
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.spans import NOWHERE
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.request.state import RequestState, tokens_of
from scr_sglang.sglang_types import Req
from scr_sglang.ticket import Ticket, take_ticket


def arrive(
    original: Callable[..., Req], scheduler: object, received: Any, *args: Any, **kwargs: Any
) -> Req:
    sent = received.sampling_params  # A pipeline passes the message on to its next stage.
    received.sampling_params = copy.copy(sent)
    ticket = take_ticket(received.sampling_params)
    req = original(scheduler, received, *args, **kwargs)
    received.sampling_params = sent
    if ticket is None:
        req.scr_state = RequestState(None, Reason.NO_SESSION)
    else:
        req.scr_state = _join_session(cache_of(scheduler), req, received, ticket)
    return req


def _join_session(cache: ScrCache, req: Req, received: Any, ticket: Ticket) -> RequestState:
    options, salts, inferred = ticket.options, (req.cache_salt, req.extra_key, req.lora_id), None
    if ticket.name is not None:
        key = SessionKey(ticket.name.session_id, *salts, *ticket.owner, ticket.name.agent)
    else:
        inferred = cache.inference.find(ticket.scope, salts, ticket.conversation, tokens_of(req))
        key = inferred.key

    # Images have yet to take the place of their placeholders.
    padded = getattr(received.mm_inputs, "padded_input_ids", None)
    prompt = tokens_of(req) if padded is None else np.asarray(padded, dtype=np.int64)
    # With `n` above 1, SGLang prefills the prompt once, and each sample its last token again.
    several = req.sampling_params.n > 1
    sample = several and req.sampling_params.max_new_tokens != 0
    sessions, fresh = cache.store.sessions, options.exact and not sample
    forgotten = sessions.nearest(key, prompt) if fresh else []  # Stock would still have these.
    hit = cache.stock.hit(forgotten, 0, len(prompt) - 1)
    cache.ticket_clock.set(ticket)
    session = sessions.join(key, ticket.issued, fresh=fresh, shadow=ticket.shadow)
    store = cache.shadow_store if session.shadow else cache.store
    settings = options.override(cache.settings)
    request = SessionRequest(store, session, settings, cache.template, sample)
    request.receipt, request.removed_tokens = ticket.receipt, ticket.removed_tokens
    request.stock, request.stock_hit = cache.stock, hit
    request.forgot_from = max((r.base for n, r in forgotten if r.base < n), default=NOWHERE)

    state = RequestState(None, Reason.EXACT if options.exact else None, inferred, ticket.received)
    if session.shadow:
        state.shadowed = request
        return state
    if received.mm_inputs is not None:
        # SGLang 1.0 would give each set of images a tree of its own, as for one of its sessions.
        req.session_id = None
    if several and cache.recurrent:
        _share_a_state(req, received, request)
    state.request = request
    state.appends_to = request.arrive(prompt[: len(prompt) - request.withheld])
    return state


def _share_a_state(req: Req, received: Any, request: SessionRequest) -> None:
    """Keep a hybrid's state from seeing the prompt's last token twice.

    The first request leaves that token out, and the samples keep nothing in place of its record.
    """
    long_enough = len(req.origin_input_ids) > max(received.logprob_start_len or 0, 1)
    if request.sample:
        request.keeps = False
    elif received.mm_inputs is None and long_enough:
        req.origin_input_ids, request.withheld = req.origin_input_ids[:-1], 1
