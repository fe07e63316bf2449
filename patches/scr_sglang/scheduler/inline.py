"""Prefill on the scheduler's own thread, while it has nothing in flight. No client sees it."""

import pkgutil
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.sampling.sampling_params import SamplingParams

from scr.sessions.registry import SessionKey
from scr.spans import Tokens
from scr_sglang.forward import labels
from scr_sglang.forward.splice import Splice, drafts_entries
from scr_sglang.memory.cache import cache_of
from scr_sglang.releases import release
from scr_sglang.scheduler import stages
from scr_sglang.sglang_types import Batch, Req


@dataclass(frozen=True, slots=True)
class Prefill:
    req: Req
    slots: torch.Tensor  # Of the tokens that the tree did not have.
    outputs: list[torch.Tensor]  # On the last stage: the logits, and a draft's hidden state.
    replayed: bool  # From a prefill graph.
    logits: Any  # SGLang's output, with the logprobs that the request has asked for.
    label: Callable[[], None]  # Writes the slots' labels, for entries that are to enter the tree.


def chunk_tokens(scheduler: Any) -> int:
    """SGLang has set memory aside for a forward pass no longer than its own chunk."""
    chunk = cache_of(scheduler).settings.refresh_chunk_tokens
    return min(chunk, scheduler.chunked_prefill_size or chunk)


@contextmanager
def prefill(
    scheduler: Any,
    tokens: Tokens,
    change: Callable[[Batch], None] | None = None,
    owner: SessionKey | None = None,
    following: int = 0,
    prepare: Callable[[Req], None] | None = None,
) -> Iterator[Prefill]:
    """Prefill `tokens`, and afterwards free their slots unless they were checkpointed.

    `prepare` may alter the request once it is matched, and `change` the batch once it is made.
    A draft takes `following` for the token after the last.
    """
    cache, params = cache_of(scheduler), SamplingParams(temperature=0, max_new_tokens=1)
    params.normalize(None)
    request_class = pkgutil.resolve_name(f"sglang.srt.{release.request_class}")
    req = request_class("scr-inline", "", array("q", tokens.tolist()), params)
    if owner is not None:
        req.extra_key, req.cache_salt = owner.extra_key, owner.cache_salt
    req.logprob_start_len = -1  # No prompt logprobs.
    req.init_next_round_input(cache)
    req.lock = cache.lock(req.last_node)
    if prepare is not None:
        prepare(req)
    req.extend_end = len(tokens)
    batch = ScheduleBatch.init_new(
        [req],
        scheduler.req_to_token_pool,
        scheduler.token_to_kv_pool_allocator,
        cache,
        scheduler.model_config,
        spec_algorithm=scheduler.spec_algorithm,
        **release.batch_options,
    )
    batch.prepare_for_extend()
    try:
        slots = batch.out_cache_loc.to(torch.int64, copy=True)
        if change is not None:
            change(batch)
        # Expert parallelism, for one, needs the token counts that this gathers.
        batch = scheduler.dp_attn_adapter.maybe_prepare_mlp_sync_batch(batch)
        with _on_the_forward_stream(scheduler):
            outputs, result = _forward(scheduler, batch, following)
        replayed, label = bool(result.can_run_cuda_graph), partial(labels.write, result, scheduler)
        yield Prefill(req, slots, outputs, replayed, result.logits_output, label)
    finally:
        release_kv_cache(req, cache, checkpoint=False)


def stand_by(scheduler: Any) -> None:
    """Under DP attention, take part in the pass of another rank's `prefill`, if there is one."""
    if (batch := scheduler.dp_attn_adapter.maybe_prepare_mlp_sync_batch(None)) is not None:
        with _on_the_forward_stream(scheduler):
            scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
        scheduler.device_module.synchronize()


@contextmanager
def _on_the_forward_stream(scheduler: Any) -> Iterator[None]:
    """HiCache makes only that stream wait for a copy out of slots that it has already freed."""
    own = scheduler.device_module.current_stream()
    scheduler.forward_stream.wait_stream(own)
    try:
        with scheduler.forward_stream_ctx:
            yield
    finally:
        own.wait_stream(scheduler.forward_stream)


def _forward(scheduler: Any, batch: Any, following: int) -> tuple[list[torch.Tensor], Any]:
    """Return the outputs on the host, and the worker's whole result."""
    batch.input_ids = batch.prefill_input_ids_cpu.to(batch.out_cache_loc.device)
    batch.prefill_input_ids_cpu = None
    if scheduler.spec_algorithm.is_eagle():
        batch.chunked_req, batch.chunked_req_next_prompt_token = batch.reqs[0], following
        batch.scr_splice = replace(getattr(batch, "scr_splice", Splice()), keeps_logits=True)
        result = scheduler.model_worker.forward_batch_generation(batch)
    else:
        result = stages.run(scheduler, batch)
    outputs = [result.logits_output.next_token_logits] if scheduler.pp_group.is_last_rank else []
    if drafts_entries(scheduler.spec_algorithm):
        outputs.append(result.next_draft_input.hidden_states)
    outputs = [output.to("cpu", torch.float32, copy=True) for output in outputs]  # This waits.
    return outputs, result
