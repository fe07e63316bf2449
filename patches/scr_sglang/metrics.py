"""Export Prometheus metrics and the optional log line. Neither holds any client's text."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from functools import partial

from scr.flops import FlopModel
from scr.report import Report
from scr.sessions.request import SessionRequest

logger = logging.getLogger(__name__)

_DIFF_BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)


class Observer:
    """It is silent until told otherwise, since only one rank of a replica may count."""

    flops: FlopModel | None = None

    def __init__(self, usage: Callable[[], dict[str, int]]) -> None:
        self._usage = usage
        self._shown: dict[str, int] = {}
        self._metrics: _Metrics | None = None
        self.log_requests = False

    def export(self, labels: Mapping[str, str]) -> None:
        self._metrics = _Metrics(labels)
        self.usage_changed()

    def usage_changed(self) -> None:
        if (metrics := self._metrics) is not None and (usage := self._usage()) != self._shown:
            self._shown = usage
            metrics.parked_snapshots.labels(*metrics.labels).set(usage["parked_snapshots"])
            metrics.sessions.labels(*metrics.labels).set(usage["sessions"])
            metrics.snapshots.labels(*metrics.labels).set(usage["snapshots"])
            for state in ("idle", "pinned", "parked"):
                metrics.slots.labels(*metrics.labels, state).set(usage[f"{state}_slots"])
                if (windows := usage.get(f"{state}_window_slots")) is not None:
                    metrics.window_slots.labels(*metrics.labels, state).set(windows)

    def refreshed(self, tokens: int) -> None:
        if (metrics := self._metrics) is not None:
            metrics.refreshed.labels(*metrics.labels).inc(tokens)
        self.usage_changed()

    def admitted(self, request: SessionRequest | None, report: Report, *, diffed: bool) -> None:
        seconds = request.seconds if request else 0
        removed = request.removed_tokens if request else 0
        if self.log_requests:
            session = request and str(request.session.key.names[-1]).encode(errors="replace")
            logger.info(
                "scr session=%s prefix=%d reused=%d computed=%d spans=%d reason=%s diff_ms=%.2f%s",
                hashlib.sha256(session).hexdigest()[:12] if session else "-",
                report.prefix_tokens,
                report.reused_tokens,
                report.computed_tokens,
                len(report.spans),
                report.reason or "-",
                seconds * 1000,
                f" removed={removed}" if removed else "",
            )
        if (metrics := self._metrics) is None:
            return
        labels = metrics.labels
        metrics.tokens.labels(*labels, "prefix").inc(report.prefix_tokens)
        metrics.tokens.labels(*labels, "reused").inc(report.reused_tokens)
        metrics.tokens.labels(*labels, "computed").inc(report.computed_tokens)
        metrics.removed.labels(*labels).inc(removed)
        if report.reason is None:
            metrics.reusing.labels(*labels).inc()
            if self.flops is not None:
                metrics.flops.labels(*labels).inc(self.flops.saved(report))
        else:
            metrics.fallbacks.labels(*labels, report.reason.value).inc()
        if diffed:
            metrics.diff.labels(*labels).observe(seconds)
        self.usage_changed()


class _Metrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        # SGLang must have set up the multiprocess directory before this import.
        from prometheus_client import Counter, Gauge, Histogram

        self.labels = tuple(labels.values())
        names = list(labels)
        self.tokens = Counter(
            "sglang:scr_prompt_tokens", "Prompt tokens, by where they came from.", [*names, "kind"]
        )
        self.removed = Counter(
            "sglang:scr_removed_tokens", "Tokens that context edits took from sessions.", names
        )
        self.flops = Counter("sglang:scr_flops_saved", "Modelled FLOPs of the spans reused.", names)
        self.reusing = Counter("sglang:scr_reusing_requests", "Requests that reused a span.", names)
        self.fallbacks = Counter(
            "sglang:scr_fallbacks", "Requests that reused no span.", [*names, "reason"]
        )
        self.refreshed = Counter("sglang:scr_refresh_tokens", "Tokens computed when idle.", names)
        gauge = partial(Gauge, multiprocess_mode="mostrecent")
        self.snapshots = gauge("sglang:scr_snapshots", "States that sessions hold.", names)
        self.parked_snapshots = gauge(
            "sglang:scr_parked_snapshots", "States that sessions hold in host memory.", names
        )
        self.sessions = gauge("sglang:scr_sessions", "Sessions known.", names)
        self.slots = gauge("sglang:scr_slots", "KV slots that sessions hold.", [*names, "state"])
        self.window_slots = gauge(
            "sglang:scr_window_slots", "The same in a sliding-window pool.", [*names, "state"]
        )
        self.diff = Histogram(
            "sglang:scr_diff_seconds", "Time to diff a request.", names, buckets=_DIFF_BUCKETS
        )
