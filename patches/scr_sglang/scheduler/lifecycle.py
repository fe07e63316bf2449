"""The scheduler's hooks outside the prefill: its start, and control messages."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context

from scr_sglang import compat, hooks, support
from scr_sglang.chat_template import learn_template
from scr_sglang.forward import gap_view
from scr_sglang.forward.draft import draft_runner
from scr_sglang.memory.cache import cache_of
from scr_sglang.scheduler.selfcheck import set_up_relocation
from scr_sglang.ticket import REPORT_KEY, read_closing_id


def prepare_attention(_: None, scheduler: Any) -> None:
    target, draft = scheduler.tp_worker.model_runner, draft_runner(scheduler)
    support.check_model(get_context(), target, draft)
    if draft is not None:
        hooks.install(hooks.draft_table())
    for runner in filter(None, (target, draft)):
        if runner.use_mla_backend:
            hooks.install(hooks.mla_table())
        backend = gap_view.prefill_backend(runner)
        gap_view.make_room(backend)
        compat.keep_windows_in_first_chunks(backend)
        hooks.install(hooks.attention_table(type(backend)))


def start(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    support.check_launch(get_context())  # Again, since building the pools may have changed flags.
    cache = cache_of(scheduler)
    if cache.states:
        cache.states.reserve_for(scheduler.max_running_requests)
        cache.states.speculates = not scheduler.spec_algorithm.is_none()
    if cache.windows:
        hooks.install(hooks.window_table())
    cache.template = learn_template(scheduler)
    set_up_relocation(scheduler)
    if scheduler.metrics_reporter.is_stats_logging_rank:
        cache.observer.log_requests = cache.settings.log_requests
        if get_context().resolved_server_args_dict()["enable_metrics"]:
            cache.observer.export(scheduler.metrics_collector.labels)


def is_report_key(result: bool, streamer: Any, key: str) -> bool:
    return result or key == REPORT_KEY


def close_session(original: Callable[..., None], scheduler: Any, received: Any) -> None:
    received.session_id, owner = read_closing_id(received.session_id)
    cache = cache_of(scheduler)
    cache.store.sessions.end(received.session_id, *owner)
    cache.observer.usage_changed()
    # SGLang logs an id that is not one of its own sessions, unescaped.
    if received.session_id in scheduler.session_controller:
        original(scheduler, received)


def forget_old_weights(updater: Any, *args: Any, **kwargs: Any) -> None:
    cache_of(updater.scheduler).end_sessions()


def add_pinned_tokens(tokens: int, observer: Any) -> int:
    return tokens + cache_of(observer).observer.usage()["pinned_slots"]


def add_pinned_states(slots: int, observer: Any) -> int:
    return slots + cache_of(observer).store.states.ledger.pinned


def add_settings(info: dict[str, Any], scheduler: Any) -> None:
    cache = cache_of(scheduler)
    info["scr"] = {
        **cache.settings.model_dump(),
        "max_moves": cache.entries.max_moves,
        "replays_graphs": cache.replays,
        "reuses_images": cache.reuses_images,
        "flops": cache.profile.flops and dataclasses.asdict(cache.profile.flops),
    }


def add_usage(output: Any, scheduler: Any, received: Any) -> None:
    output.internal_state["scr"] = cache_of(scheduler).observer.usage()
