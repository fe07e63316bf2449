"""Write the reports into a response: as `sglext.scr`, and into the route's ordinary `usage`."""

from typing import Any

from scr.editing.editor import Edited
from scr_sglang.api.exchange import Exchange
from scr_sglang.api.routes import Style

_DETAILS = {
    Style.CHAT: "prompt_tokens_details",
    Style.COMPLETIONS: "prompt_tokens_details",
    Style.RESPONSES: "input_tokens_details",
}


def write_reports(response: dict[str, Any], style: Style, reports: list[dict[str, Any]]) -> None:
    reports = reports if style is Style.COMPLETIONS else reports[-1:]
    own = reports if len(reports) > 1 else reports[0]
    response["sglext"] = {**(response.get("sglext") or {}), "scr": own}
    if not isinstance(usage := response.get("usage"), dict):
        return
    cached = sum(report["prefix_tokens"] + report["reused_tokens"] for report in reports)
    if style is Style.MESSAGES:  # Its `input_tokens` leave out those from the cache.
        usage |= {"input_tokens": reports[0]["computed_tokens"], "cache_read_input_tokens": cached}
    elif details := _DETAILS.get(style):
        usage[details] = {**(usage.get(details) or {}), "cached_tokens": cached}


def write_edits(response: dict[str, Any], exchange: Exchange) -> None:
    """Add what the context edits did to the report, and on Messages to Anthropic's own field."""
    edited = exchange.edited or Edited([])
    left_out = exchange.own_edits.left_out if exchange.own_edits else ()
    own = {**edited.to_json(), "left_out": left_out}
    response["sglext"]["scr"] = {**response["sglext"]["scr"], "context_edits": own}
    if exchange.style is Style.MESSAGES:
        response["context_management"] = {"applied_edits": edited.applied}
