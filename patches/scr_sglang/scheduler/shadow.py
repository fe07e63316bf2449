"""`--scr-shadow`: plan a request that is served as under stock, and note what that would save."""

from dataclasses import replace
from functools import partial

from scr.records.record import Record
from scr.report import Reason, Report
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.simulation.serving import Admitted, Request, Simulation
from scr.simulation.shadow import Shadow
from scr_sglang.media import images_of
from scr_sglang.memory.cache import ScrCache
from scr_sglang.memory.tree import find_anywhere
from scr_sglang.request.state import RequestState, tokens_of
from scr_sglang.scheduler.planning import may_reuse
from scr_sglang.sglang_types import Req


def foresee(
    cache: ScrCache, req: Req, state: RequestState, shadowed: SessionRequest, served: Report
) -> Report:
    """Return the report that the request would have had, with its saving over the `served` one."""
    if shadowed.sample:  # It continues from a prefill that has been counted.
        return replace(served, reason=Reason.PREFIX_COVERS)
    if not may_reuse(cache, req, shadowed):
        return replace(served, reason=Reason.UNSUPPORTED_REQUEST)
    prompt, key = tokens_of(req), shadowed.session.key
    request = Request(
        key,
        prompt,
        len(prompt),
        shadowed.settings,
        exact=state.refusal is Reason.EXACT,
        images=images_of(req),
        receipt=shadowed.receipt,
        limit=req._compute_max_prefix_len(len(prompt)),
    )
    prefix_len = min(served.prefix_tokens, shadowed.forgot_from)
    memory = Shadow(shadowed.store, prefix_len, partial(_held, cache, key))
    simulation = Simulation(memory, cache.capabilities.max_moves, cache.template, cache.flops)
    admitted = simulation.admit(request, shadowed.session)
    state.on_finish.append(partial(_finished, cache, simulation, request, admitted))
    return admitted.report.against(served.prefix_tokens)


def _held(cache: ScrCache, owner: SessionKey, record: Record) -> int:
    """Return how much of the record's text the real tree has."""
    return find_anywhere(cache, replace(record, base=record.length), owner)[0]


def _finished(
    cache: ScrCache, simulation: Simulation, request: Request, admitted: Admitted, req: Req
) -> None:
    tokens = tokens_of(req)
    fed = tokens[: max(len(tokens) - 1, request.prompt_len)]
    simulation.keep(replace(request, tokens=fed), admitted)
    if (record := admitted.own.kept) is not None:
        record.stock_len = min(req.kv.cache_protected_len, record.length - cache.page_size)
    cache.learn_reply(req, admitted.own.session, admitted.report)
