"""The scheduler's hooks outside the prefill: start, arrivals, control messages."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context

from scr.flops import FlopModel
from scr.report import Reason
from scr.sessions import SessionKey
from scr_sglang import hooks, support
from scr_sglang.forward import gap_view
from scr_sglang.memory.turn import REPORT_KEY, Turn, tokens_of
from scr_sglang.scheduler.selfcheck import set_up_relocation
from scr_sglang.ticket import take_ticket

_inferred_ids = itertools.count()


def prepare_attention(_: None, scheduler: Any) -> None:
    runner = scheduler.tp_worker.model_runner
    support.check_model(get_context(), runner)
    if runner.use_mla_backend:
        hooks.install(hooks.mla_table())
    backend = gap_view.prefill_backend(runner)
    gap_view.make_room(backend)
    hooks.install(hooks.attention_table(type(backend)))


def start(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    support.check_launch(get_context())  # Again, since building the pools may have changed flags.
    cache = scheduler.tree_cache
    if cache.states:
        cache.states.reserve_for(scheduler.max_running_requests)
    set_up_relocation(scheduler)
    cache.observer.flops = FlopModel.from_config(scheduler.model_config.hf_text_config.to_dict())
    if scheduler.metrics_reporter.is_stats_logging_rank:
        cache.observer.log_requests = cache.settings.log_requests
        if get_context().resolved_server_args_dict()["enable_metrics"]:
            cache.observer.export(scheduler.metrics_collector.labels)


def open_turn(
    original: Callable[..., Any], scheduler: Any, received: Any, *args: Any, **kwargs: Any
) -> Any:
    ticket = take_ticket(received.sampling_params)
    req = original(scheduler, received, *args, **kwargs)
    cache = scheduler.tree_cache
    if ticket is None:
        req.scr_turn = Turn(cache.settings, None, exact=False, reason=Reason.NO_SESSION)
        return req
    options, owner, scope = ticket.options, (req.cache_salt, req.extra_key, req.lora_id), None
    if ticket.session_id is not None:
        key = SessionKey(ticket.session_id, *owner)
    else:
        scope = ascii((ticket.user, *owner)).encode()
        found = cache.replies.find(scope, tokens_of(req))
        key = found.key if found else SessionKey(next(_inferred_ids), *owner)
    session = cache.store.join(key, ticket.issued, fresh=options.exact)
    req.scr_turn = Turn(options.override(cache.settings), session, options.exact, scope=scope)
    if req.sampling_params.n > 1:
        req.scr_turn.sample = bool(req.sampling_params.max_new_tokens)
        if cache.states:
            _share_a_snapshot(req, received)
    return req


def _share_a_snapshot(req: Any, received: Any) -> None:
    """With `n` above 1, SGLang prefills the prompt once, and each sample its last token again.

    A state must not see that token twice. So the first request leaves it out, and the samples
    keep nothing that would take the place of its record.
    """
    turn, length = req.scr_turn, len(req.origin_input_ids)
    if turn.sample:
        turn.keeps = False
    elif received.mm_inputs is None and length > max(received.logprob_start_len or 0, 1):
        req.origin_input_ids, turn.withheld = req.origin_input_ids[:-1], 1


def is_report_key(result: bool, streamer: Any, key: str) -> bool:
    return result or key == REPORT_KEY


def close_session(original: Callable[..., None], scheduler: Any, received: Any) -> None:
    scheduler.tree_cache.end_sessions(received.session_id)
    # SGLang logs an id that is not one of its own sessions, unescaped.
    if received.session_id in scheduler.session_controller:
        original(scheduler, received)


def forget_old_weights(updater: Any, *args: Any, **kwargs: Any) -> None:
    updater.scheduler.tree_cache.end_sessions()


def add_pinned_tokens(tokens: int, observer: Any) -> int:
    return int(tokens + observer.tree_cache.observer.usage()["pinned_slots"])


def add_pinned_states(slots: int, observer: Any) -> int:
    return int(slots + observer.tree_cache.store.states.ledger.pinned)


def add_settings(info: dict[str, Any], scheduler: Any) -> None:
    cache = scheduler.tree_cache
    info["scr"] = {
        **cache.settings.model_dump(),
        "max_moves": cache.max_moves,
        "replays_graphs": cache.replays,
        "flops": dataclasses.asdict(cache.observer.flops),
    }


def add_usage(output: Any, scheduler: Any, received: Any) -> None:
    output.internal_state["scr"] = scheduler.tree_cache.observer.usage()
