"""Give a request its report once its last chunk is in a batch, and tell all who count it."""

import time
from dataclasses import replace
from functools import partial

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX

from scr.report import Reason, Report
from scr_sglang.memory.cache import ScrCache
from scr_sglang.request.state import RequestState
from scr_sglang.scheduler.audit import watching
from scr_sglang.scheduler.shadow import foresee
from scr_sglang.sglang_types import Req
from scr_sglang.ticket import REPORT_KEY


def publish(cache: ScrCache, req: Req, state: RequestState, report: Report, diffed: bool) -> None:
    if shadowed := state.shadowed:
        foreseen = foresee(cache, req, state, shadowed, report)
        cache.observer.foreseen(foreseen)
        report = replace(report, reason=Reason.SHADOW, shadow_saving=foreseen.saving)
    req.customized_info = {**(req.customized_info or {}), REPORT_KEY: [report.to_json()]}
    if state.received is None and req.rid.startswith(HEALTH_CHECK_RID_PREFIX):
        return  # These would pass for clients that send no id.
    cache.observer.admitted(state.request or shadowed, report, diffed=diffed)
    if state.received is not None:
        state.on_finish.append(partial(_time, cache, state.received, shadowed is not None))
        watching.consider(cache, req, state, report)


def _time(cache: ScrCache, received: float, shadow: bool, req: Req) -> None:
    if (first := req.time_stats.prefill_finished_time) and len(req.output_ids):
        seconds = time.time() - received - (time.perf_counter() - first)
        cache.observer.first_token(max(seconds, 0), shadow=shadow)
