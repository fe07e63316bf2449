"""Export Prometheus metrics and the optional log line. Neither holds any client's text."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from scr.audit.queue import KINDS, Audit, Skip
from scr.config import Settings
from scr.flops import FlopModel
from scr.report import Edit, Reason, Report
from scr.sessions.request import SessionRequest

logger = logging.getLogger(__name__)

_DIFF_BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
_KL_BUCKETS = (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3)
_TTFT_BUCKETS = tuple(step * 10.0**power for power in range(-2, 3) for step in (1, 2, 3, 5, 7))
_STATES = ("idle", "pinned", "parked")


class Observer:
    """It is silent until told otherwise, since only one rank of a replica may count."""

    flops: FlopModel | None = None

    def __init__(self, usage: Callable[[], dict[str, int]]) -> None:
        self._usage = usage
        self._shown: dict[str, int] = {}
        self._metrics: _Metrics | None = None
        self.log_requests = False

    def export(self, labels: Mapping[str, str], settings: Settings) -> None:
        self._metrics = _Metrics(_Registry(labels), settings, self.flops, self._usage())
        self.usage_changed()

    def usage_changed(self) -> None:
        if (metrics := self._metrics) is not None and (usage := self._usage()) != self._shown:
            self._shown = usage
            for name, gauge in metrics.gauges.items():
                gauge.set(usage[name])

    def refreshed(self, tokens: int) -> None:
        if (metrics := self._metrics) is not None:
            metrics.refreshed.inc(tokens)
        self.usage_changed()

    def admitted(self, request: SessionRequest | None, report: Report, *, diffed: bool) -> None:
        seconds = request.seconds if request else 0
        removed = request.removed_tokens if request else 0
        if self.log_requests:
            session = request and str(request.session.key.names[-1]).encode(errors="replace")
            counts = {"saved": report.saving, "shadow_saved": report.shadow_saving}
            logger.info(
                "scr session=%s prefix=%d reused=%d computed=%d spans=%d reason=%s diff_ms=%.2f%s",
                hashlib.sha256(session).hexdigest()[:12] if session else "-",
                report.prefix_tokens,
                report.reused_tokens,
                report.computed_tokens,
                len(report.spans),
                report.reason or "-",
                seconds * 1000,
                "".join(f" {k}={n}" for k, n in (counts | {"removed": removed}).items() if n),
            )
        if (metrics := self._metrics) is None:
            return
        metrics.served.count(report)
        metrics.removed.inc(removed)
        metrics.in_place.inc(bool(request and request.in_place))
        if diffed:
            metrics.diff.observe(seconds)
        self.usage_changed()

    def foreseen(self, report: Report) -> None:
        """Count the report that a request in the shadow would have had."""
        if self._metrics and self._metrics.shadow:
            self._metrics.shadow.count(report)

    def first_token(self, seconds: float, *, shadow: bool) -> None:
        if self._metrics:
            self._metrics.first_token["shadow" if shadow else "scr"].observe(seconds)

    def audited(self, audit: Audit) -> None:
        if self._metrics and (metrics := self._metrics.audit):
            metrics.kl[audit.kind].observe(audit.score.mean_kl)
            metrics.tokens[audit.kind].inc(audit.score.tokens)
            metrics.top_differs[audit.kind].inc(audit.score.top_differs)

    def audit_skipped(self, why: Skip) -> None:
        if self._metrics and (metrics := self._metrics.audit):
            metrics.skipped[why].inc()


class _Registry:
    """It makes every series at once, since Prometheus misses a series' first increase."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels

    def counter(self, name: str, text: str, **label: Sequence[str]) -> Any:
        return self._make("Counter", name, text, label)

    def gauge(self, name: str, text: str, **label: Sequence[str]) -> Any:
        return self._make("Gauge", name, text, label, multiprocess_mode="mostrecent")

    def histogram(
        self, name: str, text: str, buckets: Sequence[float], **label: Sequence[str]
    ) -> Any:
        return self._make("Histogram", name, text, label, buckets=buckets)

    def _make(
        self, kind: str, name: str, text: str, label: Mapping[str, Sequence[str]], **options: Any
    ) -> Any:
        """Return the series, or with a `label` one for each of its values."""
        import prometheus_client  # SGLang must have set up the multiprocess directory by now.

        names, fixed = [*self._labels, *label], self._labels.values()
        metric = getattr(prometheus_client, kind)(f"sglang:scr_{name}", text, names, **options)
        if not label:
            return metric.labels(*fixed)
        (values,) = label.values()
        return {value: metric.labels(*fixed, value) for value in values}


class _Reports:
    """These add up the reports of the requests that were served, or those that were foreseen."""

    def __init__(self, registry: _Registry, prefix: str, flops: FlopModel | None) -> None:
        def counter(name: str, text: str, **label: Sequence[str]) -> Any:
            note = " As the shadow's sessions would have been served." if prefix else ""
            return registry.counter(prefix + name, text + note, **label)

        origins, reasons = ("prefix", "reused", "computed"), list(Reason)
        self._tokens = counter("prompt_tokens", "Prompt tokens, by their origin.", kind=origins)
        self._saved = counter("saved_tokens", "Tokens that only a prefix cache would compute.")
        self._extra = counter("extra_tokens", "Tokens computed beyond a prefix cache's.")
        self._reusing = counter("reusing_requests", "Requests that reused a span.")
        self._fallbacks = counter("fallbacks", "Requests that reused no span.", reason=reasons)
        self._approximate = counter("approximate_requests", "Requests with approximate entries.")
        self._edits = counter("edits", "Requests that made such an edit.", kind=list(Edit))
        self._model = flops
        if flops is not None:
            self._flops_saved = counter("flops_saved", "Modelled FLOPs below a prefix cache's.")
            self._flops_extra = counter("flops_extra", "Modelled FLOPs beyond a prefix cache's.")

    def count(self, report: Report) -> None:
        for origin, counter in self._tokens.items():
            counter.inc(getattr(report, f"{origin}_tokens"))
        self._saved.inc(report.saved_tokens)
        self._extra.inc(report.extra_tokens)
        (self._reusing if report.reason is None else self._fallbacks[report.reason]).inc()
        self._approximate.inc(report.approximate_tokens > 0)
        for edit in set(report.edits):
            self._edits[edit].inc()
        if self._model is not None and (flops := self._model.saved(report)):
            (self._flops_saved if flops > 0 else self._flops_extra).inc(abs(flops))


class _Audits:
    def __init__(self, registry: _Registry) -> None:
        text = "A reply's mean KL divergence from an exact prefill, in nats per token."
        self.kl = registry.histogram("audit_kl", text, _KL_BUCKETS, kind=KINDS)
        self.tokens = registry.counter("audit_tokens", "Tokens of audited replies.", kind=KINDS)
        text = "Audited tokens at which the likeliest token differs."
        self.top_differs = registry.counter("audit_top_differs", text, kind=KINDS)
        text = "Requests that were chosen, but not audited."
        self.skipped = registry.counter("audit_skipped", text, reason=list(Skip))


class _Metrics:
    def __init__(
        self, make: _Registry, settings: Settings, flops: FlopModel | None, usage: Mapping[str, int]
    ) -> None:
        self.served = _Reports(make, "", flops)
        self.shadow = _Reports(make, "shadow_", flops) if settings.shadow else None
        self.audit = _Audits(make) if settings.audit else None
        self.removed = make.counter("removed_tokens", "Tokens that context edits took out.")
        self.in_place = make.counter("in_place_requests", "Requests whose spans moved in place.")
        self.refreshed = make.counter("refresh_tokens", "Tokens computed when idle.")
        self.diff = make.histogram("diff_seconds", "Time to diff a request.", _DIFF_BUCKETS)
        self.first_token = make.histogram(
            "time_to_first_token_seconds",
            "Time to the first token of a request with a session.",
            _TTFT_BUCKETS,
            arm=("scr", "shadow"),
        )
        texts = {
            "sessions": "Sessions known.",
            "snapshots": "States that sessions hold.",
            "parked_snapshots": "States that sessions hold in host memory.",
            "waiting_audits": "Audits that wait or have begun.",
        }
        self.gauges = {name: make.gauge(name, text) for name, text in texts.items()}  # By usage.
        pools = {"slots": make.gauge("slots", "KV slots that sessions hold.", state=_STATES)}
        if "idle_window_slots" in usage:
            text = "The same in a sliding-window pool."
            pools["window_slots"] = make.gauge("window_slots", text, state=_STATES)
        self.gauges |= {
            f"{state}_{pool}": pools[pool][state] for pool, state in product(pools, _STATES)
        }
