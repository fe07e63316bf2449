"""Note the likeliest tokens at each step of a chosen request, before any sampling option."""

from functools import partial
from typing import Any

import numpy as np
import torch

from scr.audit.queue import Audit, AuditQueue, Skip, Watch, kind_of
from scr.audit.scoring import MAX_REPLY_TOKENS, TOP, Rows, served_rows
from scr.report import Report
from scr_sglang.memory.cache import ScrCache
from scr_sglang.releases import release
from scr_sglang.request.state import RequestState
from scr_sglang.sglang_types import Req
from scr_sglang.support import can_reuse


def consider(cache: ScrCache, req: Req, state: RequestState, report: Report) -> None:
    """Perhaps watch a request with a session, whose prompt ends in the next batch."""
    audits, own = cache.audits, state.request
    if not (req.sampling_params.max_new_tokens and audits.chooses()):
        return
    kind = kind_of(report, own.settings.reuse if own else "safe")
    # An adapter may be unloaded meanwhile, and no pixels are kept.
    if req.lora_id is not None or not can_reuse(req, images=False):
        cache.observer.audit_skipped(Skip.UNSUPPORTED)
    elif not audits.has_room(kind):
        cache.observer.audit_skipped(Skip.QUEUE_FULL)
    else:
        audits.watches[req.rid] = watch = Watch(kind)
        state.on_finish.append(partial(_finished, cache, watch))


def capture(output: Any, runner: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
    """Reduce the pass's logits on the device, without waiting for it."""
    audits: AuditQueue | None = getattr(runner, "scr_audits", None)  # A draft's runner has none.
    if not (audits and audits.watches):
        return
    rids, verifies = forward_batch.rids or (), forward_batch.forward_mode.is_target_verify()
    width = forward_batch.spec_info.draft_token_num if verifies else 1
    logits = output.logits_output.next_token_logits if rids else None
    if logits is None or len(logits) != len(rids) * width:  # As beside a beam search.
        return
    for row, rid in enumerate(rids):
        if (watch := audits.watches.get(rid)) is None or len(watch.passes) >= MAX_REPLY_TOKENS:
            continue
        rows = slice(row * width, (row + 1) * width)
        if verifies:
            positions = forward_batch.positions[rows].clone()
            inputs = forward_batch.input_ids[rows].clone()
        else:
            positions = inputs = forward_batch.seq_lens[rows] - 1  # No first row's input is read.
        top = release.whole_logits(output.logits_output, rows).float().log_softmax(dim=-1).topk(TOP)
        watch.passes.append((positions.long(), inputs.long(), top.indices, top.values))


def _finished(cache: ScrCache, watch: Watch, req: Req) -> None:
    audits = cache.audits
    if audits.watches.pop(req.rid, None) is not watch:  # The cache was flushed meanwhile.
        return
    if not audits.has_room(watch.kind):
        return cache.observer.audit_skipped(Skip.QUEUE_FULL)
    parts = req.origin_input_ids, req.output_ids_through_stop[:MAX_REPLY_TOKENS]
    if watch.passes and len(parts[1]):
        tokens = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        audits.waiting.append(Audit(watch.kind, tokens, len(parts[0]), watch.passes))


def served(audit: Audit) -> Rows:
    """Return the audit's rows on the host. Every pass that wrote one must have ended."""
    bounds = np.cumsum([len(each[0]) for each in audit.passes])[:-1]
    columns = (torch.cat(column).cpu().numpy() for column in zip(*audit.passes, strict=True))
    passes = map(Rows, *(np.split(column, bounds) for column in columns))
    return served_rows(passes, audit.tokens, audit.prompt_len)
