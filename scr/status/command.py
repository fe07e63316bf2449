"""Run the command `scr status`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

from rich.console import Console
from rich.table import Table

from scr.audit.queue import EXACT, Skip
from scr.config import InvalidInputError
from scr.remote import Remote
from scr.report import Reason
from scr.status.advice import FOR_AUDITS, FOR_REQUESTS
from scr.status.samples import Samples
from scr.tables import table
from scr.text import printable

_MOST_REASONS = 5
_TTFT = "time_to_first_token_seconds"

Section = Iterator[str | Table]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="scr status", description="What a running server has saved, and what its audit found."
    )
    text = "the server; its key is SGLANG_API_KEY (default: %(default)s)"
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:30000", help=text)
    parser.add_argument(
        "--dashboard", action="store_true", help="print a Grafana dashboard instead"
    )
    args = parser.parse_args(argv)
    if args.dashboard:
        return print(files(__package__).joinpath("dashboard.json").read_text("utf-8"), end="")
    server = Remote(args.url, seconds=60)
    if not server.info.get("enable_metrics"):
        raise InvalidInputError(f"{args.url} counts nothing: start it with --enable-metrics")
    samples, settings = Samples(server.get("/metrics").text), server.info["scr"]
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(printable(str(server.info["served_model_name"])))
    console.print(
        "Since its start, with reuse {reuse}, shadow {shadow:g} and audit {audit:g}".format(
            **settings
        )
    )
    for section in (_savings(samples), _audit(samples, settings), _reasons(samples)):
        if parts := list(section):
            console.print("", *parts, sep="\n")


def _savings(samples: Samples) -> Section:
    """Requests in the shadow are also among those served, as a prefix cache computed them."""
    served, foreseen = _counts(samples, ""), _counts(samples, "shadow_")
    served["requests"] -= foreseen["requests"]
    served["computed"] -= foreseen["computed"] + foreseen["saved"]
    rows = []
    for arm, name, own in (("scr", "served", served), ("shadow", "shadow", foreseen)):
        if own["requests"]:
            stock, seconds = own["computed"] + own["saved"], samples.mean(_TTFT, arm=arm)
            share = f"{own['approximate'] / own['requests']:.0%}"
            saved = f"{own['saved']:,.0f} ({own['saved'] / stock:.0%})"
            waited = "" if seconds is None else f"{seconds:.3f} s"
            rows.append([name, f"{own['requests']:,.0f}", share, f"{stock:,.0f}", saved, waited])
    if not rows:
        yield "It has had no requests yet."
        return
    header = ["", "requests", "approx.", "stock computes", "saved", "first token"]
    yield table(header, rows)
    if foreseen["requests"]:
        yield "The shadow's row says what reuse would do, and how long stock took."
    edits = samples.by("edits_total", "kind") + samples.by("shadow_edits_total", "kind")
    if edits:
        yield "Edits: " + ", ".join(f"{kind} {count:,}" for kind, count in edits.most_common())


def _counts(samples: Samples, prefix: str) -> dict[str, float]:
    def total(name: str, **where: str) -> float:
        return samples.total(f"{prefix}{name}_total", **where)

    return {
        "requests": total("reusing_requests") + total("fallbacks"),
        "approximate": total("approximate_requests"),
        "computed": total("prompt_tokens", kind="computed"),
        "saved": total("saved_tokens") - total("extra_tokens"),
    }


def _audit(samples: Samples, settings: Mapping[str, Any]) -> Section:
    if not settings["audit"]:
        yield "The audit is off. Add --scr-audit 0.02 to see whether reuse changes answers."
        return
    rows, counts = [], samples.by("audit_kl_count", "kind")
    for kind in sorted(counts, key=lambda kind: (kind == EXACT, -counts[kind])):
        tokens = samples.total("audit_tokens_total", kind=kind)
        differs = samples.total("audit_top_differs_total", kind=kind) / tokens
        kl = samples.mean("audit_kl", kind=kind), samples.bound("audit_kl", 0.95, kind=kind)
        names = f"{kind} (the noise)" if kind == EXACT else kind, f"{counts[kind]:,}"
        rows.append([*names, *(f"{each:.2g}" for each in kl), f"{differs:.1%} of {tokens:,.0f}"])
    header = ["audited", "replies", "mean KL", "95% within", "likeliest token differs"]
    yield table(header, rows) if rows else "No audit has ended yet."
    if waiting := samples.total("waiting_audits"):
        yield f"Audits that wait: {waiting:,.0f}."
    for why, count in samples.by("audit_skipped_total", "reason").most_common():
        yield f"Not audited: {count:,} {FOR_AUDITS[Skip(why)]}."


def _reasons(samples: Samples) -> Section:
    counts = samples.by("fallbacks_total", "reason") + samples.by(
        "shadow_fallbacks_total", "reason"
    )
    del counts[Reason.SHADOW]
    rows = [
        [reason, f"{count:,}", FOR_REQUESTS[Reason(reason)]]
        for reason, count in counts.most_common(_MOST_REASONS)
    ]
    if rows:
        yield table(["no reuse", "requests", "what to do"], rows, texts=(0, 2))
