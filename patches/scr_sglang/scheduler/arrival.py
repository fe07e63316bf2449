"""A request reaches the scheduler: find its session."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from scr.recent import Recent
from scr.report import Reason
from scr.sessions import SessionKey
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.turn import Turn, tokens_of
from scr_sglang.seams import Req
from scr_sglang.ticket import take_ticket

_inferred_ids = itertools.count()
_conversations: Recent[SessionKey] = Recent()


def open_turn(
    original: Callable[..., Req], scheduler: object, received: Any, *args: Any, **kwargs: Any
) -> Req:
    ticket = take_ticket(received.sampling_params)
    req, cache = original(scheduler, received, *args, **kwargs), cache_of(scheduler)
    if ticket is None:
        req.scr_turn = Turn(cache.settings, None, Reason.NO_SESSION)
        return req
    if received.mm_inputs is not None:
        # SGLang 1.0 would give each set of images a tree of its own, as for one of its sessions.
        req.session_id = None
    options, salts, scope = ticket.options, (req.cache_salt, req.extra_key, req.lora_id), None
    if ticket.name is not None:
        key = SessionKey(ticket.name.session_id, *salts, *ticket.owner, ticket.name.agent)
    else:
        scope = ascii((ticket.scope, *salts)).encode()
        key = _inferred_key(cache, req, scope, ticket.conversation)
        if ticket.conversation is not None:
            key = _conversations.add((scope, ticket.conversation), key)

    # With `n` above 1, SGLang prefills the prompt once, and each sample its last token again.
    several = req.sampling_params.n > 1
    sample = several and req.sampling_params.max_new_tokens != 0
    # A state must not see that token twice. So the first request leaves it out, and the samples
    # keep nothing that would take the place of its record.
    shares_a_state = several and cache.states is not None
    length, withheld = len(req.origin_input_ids), 0
    if (
        shares_a_state
        and not sample
        and received.mm_inputs is None
        and length > max(received.logprob_start_len or 0, 1)
    ):
        req.origin_input_ids, withheld = req.origin_input_ids[:-1], 1

    session = cache.store.sessions.join(key, ticket.issued, fresh=options.exact and not sample)
    req.scr_turn = Turn(
        options.override(cache.settings),
        session,
        Reason.EXACT if options.exact else None,
        sample=sample,
        keeps=not (shares_a_state and sample),
        withheld=withheld,
        scope=scope,
        has_tools=ticket.conversation is not None,
    )
    if session.records:
        # Images have yet to take the place of their placeholders.
        padded = getattr(received.mm_inputs, "padded_input_ids", None)
        prompt = tokens_of(req) if padded is None else np.asarray(padded, dtype=np.int64)
        req.scr_turn.appends_to = cache.store.expect(session, prompt)
    return req


def _inferred_key(cache: ScrCache, req: Req, scope: bytes, conversation: int | None) -> SessionKey:
    if known := _conversations.get((scope, conversation)):
        return known
    if found := cache.replies.find(scope, tokens_of(req)):
        return found.key
    return SessionKey(next(_inferred_ids), req.cache_salt, req.extra_key, req.lora_id)
