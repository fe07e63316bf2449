"""Send the scheduler a request's ticket, and take its report from the scheduler's output."""

import hashlib
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from scr.identity import clients
from scr.report import Reason, Report
from scr_sglang.api.exchange import Exchange, PromptReport, current
from scr_sglang.api.identity import SETTINGS, choose_arm
from scr_sglang.api.routes import Style
from scr_sglang.ticket import REPORT_KEY, Ticket, put_ticket


def issue_ticket(tokenized: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(obj, "session_id"):  # An embedding request.
        return
    exchange = current.get()
    if exchange is None:  # It came through SGLang's Python interface.
        exchange = Exchange(Style.NATIVE, clients.name(obj.session_id, {}, SETTINGS))
        choose_arm(exchange)
    for field, value in exchange.salts.items():  # Some routes drop these.
        setattr(tokenized, field, getattr(tokenized, field) or value or None)
    ticket = None
    if exchange.style and (exchange.name is not None or SETTINGS.infer_sessions):
        ticket = Ticket(
            name=exchange.name,
            owner=exchange.owner,
            scope=exchange.scope,
            conversation=exchange.conversation,
            options=exchange.options,
            # A built-in tool's later prompts are not what the receipt describes.
            receipt=None if exchange.prompts and exchange.harmony_request else exchange.receipt,
            removed_tokens=max(exchange.edited.removed_tokens, 0) if exchange.edited else 0,
            issued=time.monotonic(),
            received=time.time() if exchange.prompts else exchange.received,
            shadow=exchange.shadow,
        )
        # A subagent goes where its parent is.
        name = exchange.name.session_id if exchange.name else exchange.affinity
        if (
            name
            and (replicas := manager.elastic_worker_count) > 1
            and tokenized.routed_dp_rank is None
        ):
            digest = hashlib.sha256(name.encode()).digest()
            tokenized.routed_dp_rank = int.from_bytes(digest[:8]) % replicas
    put_ticket(tokenized.sampling_params, None if _only_decodes(manager) else ticket)
    obj.scr_report = PromptReport()


def attach_report(
    outputs: AsyncGenerator[Any, None], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    report = getattr(obj, "scr_report", None)
    if report is None:
        return outputs
    exchange = current.get()
    if exchange is not None and report not in exchange.prompts:
        exchange.prompts.append(report)
    if _only_decodes(manager):
        outputs = _of_the_same_prompt(outputs, manager)
    return _with_report(outputs, report)


def _only_decodes(manager: Any) -> bool:
    return bool(manager.server_args.disaggregation_mode == "decode")


async def _of_the_same_prompt(
    outputs: AsyncGenerator[Any, None], manager: Any
) -> AsyncGenerator[Any, None]:
    """Each of two servers edits the context by itself, and SGLang does not compare the results."""
    async with aclosing(outputs):
        async for output in outputs:
            meta = output["meta_info"]
            for sent in meta.get(REPORT_KEY, [])[:1]:
                if (theirs := Report.from_json(sent).prompt_tokens) != meta["prompt_tokens"]:
                    manager.abort_request(meta["id"])
                    raise ValueError(
                        f"The prefill server's prompt has {theirs} tokens, and the decode "
                        f"server's {meta['prompt_tokens']}. Give both the same --scr- flags."
                    )
            yield output


async def _with_report(
    outputs: AsyncGenerator[Any, None], report: PromptReport
) -> AsyncGenerator[Any, None]:
    own = None
    async with aclosing(outputs):
        async for output in outputs:
            meta = output["meta_info"]
            sent = meta.get(REPORT_KEY)
            if report.value is None and sent:
                report.value = sent[0]
            elif report.value is None:  # It ended before its prefill did.
                report.value = Report(meta.get("prompt_tokens", 0), 0, (), Reason.ABORTED).to_json()
            # A sample that lost the shared entries to eviction made its own, exact prefill.
            if sent and _is_exact(sent[0]) != _is_exact(report.value):
                own = sent[0]
            value = meta[REPORT_KEY] = own or report.value
            # With `n` above 1, SGLang would count what its own warm-up request computed.
            if "cached_tokens" in meta:
                meta["cached_tokens"] = value["prefix_tokens"] + value["reused_tokens"]
            yield output


def _is_exact(report: dict[str, Any]) -> bool:
    return not report["approximate_tokens"]
