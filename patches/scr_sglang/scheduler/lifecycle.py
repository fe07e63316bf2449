"""These hooks serve the scheduler outside a prefill: at its start, and on control messages."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_context

from scr.sessions.anchors import AnchorRing
from scr.sessions.stock import StockCache
from scr_sglang import hooks, support
from scr_sglang.chat_template import learn_template
from scr_sglang.forward import gap_view
from scr_sglang.forward.draft import draft_runner
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.tree import lookahead
from scr_sglang.profile import loaded
from scr_sglang.releases import release
from scr_sglang.scheduler import selfcheck
from scr_sglang.sglang_types import PoolKind
from scr_sglang.support.deployments import role_of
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
        release.mend_backend(backend)
        hooks.install(hooks.attention_table(type(backend)))


def start(_: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    support.check_launch(get_context())  # Again, since building the pools may have changed flags.
    cache = cache_of(scheduler)
    for pool in cache.pools:
        pool.start(scheduler)
        hooks.install(hooks.pool_table(pool.kind))
    if role_of(get_context().resolved_server_args_dict()):
        hooks.install(hooks.prefill_table())
    cache.template = learn_template(scheduler)
    cache.capabilities = selfcheck.prove(scheduler)
    for store in (cache.store, cache.shadow_store):
        store.anchors = AnchorRing(cache.capabilities.anchor_tokens)
    rule = next(filter(None, (pool.state_rule(scheduler) for pool in cache.pools)), None)
    cache.stock = StockCache(cache.page_size, lookahead(cache), rule)
    if cache.settings.audit:
        scheduler.tp_worker.model_runner.scr_audits = cache.audits
        hooks.install(hooks.audit_table())
    cache.flops = cache.observer.flops = loaded(scheduler.tp_worker.model_runner).flops
    if scheduler.metrics_reporter.is_stats_logging_rank and scheduler.pp_group.is_first_rank:
        cache.observer.log_requests = cache.settings.log_requests
        if get_context().resolved_server_args_dict()["enable_metrics"]:
            cache.observer.export(scheduler.metrics_collector.labels, cache.settings)


def is_report_key(result: bool, streamer: Any, key: str) -> bool:
    return result or key == REPORT_KEY


def close_session(original: Callable[..., None], scheduler: Any, received: Any) -> None:
    received = copy.copy(received)  # A pipeline passes the message on to its next stage.
    received.session_id, owner = read_closing_id(received.session_id)
    cache = cache_of(scheduler)
    cache.store.sessions.end(received.session_id, *owner)
    cache.usage_changed()
    # SGLang logs an id that is not one of its own sessions, unescaped.
    if received.session_id in scheduler.session_controller:
        original(scheduler, received)


def forget_old_weights(updater: Any, *args: Any, **kwargs: Any) -> None:
    cache_of(updater.scheduler).end_sessions()


def _add_pinned(kind: PoolKind, held: int, observer: Any, *_: Any) -> int:
    return held + sum(pool.pinned for pool in cache_of(observer).pools if pool.kind is kind)


add_pinned_tokens = partial(_add_pinned, PoolKind.ENTRIES)
add_pinned_windows = partial(_add_pinned, PoolKind.WINDOWS)
add_pinned_states = partial(_add_pinned, PoolKind.STATES)


def add_settings(info: dict[str, Any], scheduler: Any) -> None:
    cache = cache_of(scheduler)
    info["scr"] = {
        **cache.settings.model_dump(),
        "sizes_repair": cache.settings.sizes_repair,
        "sizes_mentions": cache.settings.sizes_mentions,
        "max_moves": cache.capabilities.max_moves,
        "anchor_tokens": cache.capabilities.anchor_tokens,
        "replays_graphs": cache.capabilities.replays_graphs,
        "reuses_images": cache.capabilities.reuses_images,
        "flops": cache.flops and dataclasses.asdict(cache.flops),
    }


def add_usage(output: Any, scheduler: Any, received: Any) -> None:
    output.internal_state["scr"] = cache_of(scheduler).usage()
