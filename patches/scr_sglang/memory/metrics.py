"""Prometheus metrics and the optional log line. Neither holds any text that a client sent."""

import hashlib
import logging
from collections.abc import Mapping
from functools import partial

from scr.flops import FlopModel
from scr.report import Report
from scr.store import SessionStore
from scr_sglang.memory.component import Component
from scr_sglang.memory.turn import Turn

logger = logging.getLogger(__name__)

_DIFF_BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)


class Observer:
    """Silent until told otherwise, since only one rank of a replica may count."""

    flops: FlopModel | None = None

    def __init__(
        self,
        store: SessionStore,
        entries: Component,
        states: Component | None,
        windows: Component | None,
    ) -> None:
        self._store, self._entries, self._states, self._windows = store, entries, states, windows
        self._shown: dict[str, int] = {}
        self._metrics: _Metrics | None = None
        self.log_requests = False

    def export(self, labels: Mapping[str, str]) -> None:
        self._metrics = _Metrics(labels)
        self.usage_changed()

    def usage(self) -> dict[str, int]:
        states = self._store.states.ledger
        return {
            "sessions": len(self._store.sessions),
            **_slots(self._entries, "slots"),
            **(_slots(self._windows, "window_slots") if self._windows else {}),
            "snapshots": states.idle + states.pinned,
            "parked_snapshots": _parked(self._states),
            "record_tokens": self._store.tokens,
        }

    def usage_changed(self) -> None:
        if (metrics := self._metrics) is not None and (usage := self.usage()) != self._shown:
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

    def admitted(self, turn: Turn, report: Report) -> None:
        if self.log_requests:
            session = turn.session and str(turn.session.key.names[-1]).encode(errors="replace")
            logger.info(
                "scr session=%s prefix=%d reused=%d computed=%d spans=%d reason=%s diff_ms=%.2f",
                hashlib.sha256(session).hexdigest()[:12] if session else "-",
                report.prefix_tokens,
                report.reused_tokens,
                report.computed_tokens,
                len(report.spans),
                report.reason or "-",
                turn.diff_seconds * 1000,
            )
        if (metrics := self._metrics) is None:
            return
        labels = metrics.labels
        metrics.tokens.labels(*labels, "prefix").inc(report.prefix_tokens)
        metrics.tokens.labels(*labels, "reused").inc(report.reused_tokens)
        metrics.tokens.labels(*labels, "computed").inc(report.computed_tokens)
        if report.reason is None:
            metrics.reusing.labels(*labels).inc()
            if self.flops is not None:
                metrics.flops.labels(*labels).inc(self.flops.saved(report))
        else:
            metrics.fallbacks.labels(*labels, report.reason.value).inc()
        if turn.admitted and turn.admitted.match:
            metrics.diff.labels(*labels).observe(turn.diff_seconds)
        self.usage_changed()


def _slots(pool: Component, name: str) -> dict[str, int]:
    ledger = pool.table.ledger
    return {
        f"idle_{name}": ledger.idle * pool.unit,
        f"pinned_{name}": ledger.pinned * pool.unit,
        f"parked_{name}": _parked(pool),
    }


def _parked(pool: Component | None) -> int:
    return pool.host.table.ledger.idle * pool.unit if pool and pool.host else 0


class _Metrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        # SGLang must have set up the multiprocess directory before this import.
        from prometheus_client import Counter, Gauge, Histogram

        self.labels = tuple(labels.values())
        names = list(labels)
        self.tokens = Counter(
            "sglang:scr_prompt_tokens", "Prompt tokens, by where they came from.", [*names, "kind"]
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
