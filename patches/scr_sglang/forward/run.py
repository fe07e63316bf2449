"""Run a batch between its transfers, and give its gaps their positions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from scr_sglang.forward import labels
from scr_sglang.forward.splice import Splice, drafts_entries
from scr_sglang.memory.pages import upload
from scr_sglang.sglang_types import Runner


@dataclass(frozen=True, slots=True)
class Pass:
    """This describes a forward pass with gaps, while it runs."""

    splice: Splice
    runner: Runner
    draft: bool
    gap_fields: dict[str, Any] = field(default_factory=dict)  # See `gap_view`.


# SGLang's runner rebuilds the batch and drops what was added to it, so this goes by context.
current: ContextVar[Pass | None] = ContextVar("pass with gaps", default=None)


@contextmanager
def running(splice: Splice, runner: Runner, *, draft: bool = False) -> Iterator[None]:
    token = current.set(Pass(splice, runner, draft) if splice.gaps else None)
    try:
        yield
    finally:
        current.reset(token)


def run(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    splice: Splice | None = getattr(batch, "scr_splice", None)  # SGLang may pass no batch.
    if splice is None:
        return original(worker, batch, *args, **kwargs)
    if not drafts_entries(batch.spec_algorithm):
        del batch.scr_splice  # The batch goes on to decode.
    if splice.before and (loads := worker.hicache_layer_transfer_counter) is not None:
        # HiCache loads layer by layer, and another request's load may be this one's source.
        loads.set_consumer(batch.hicache_consumer_index)
        loads.wait_until(loads.num_layers - 1)
    # Not earlier: the overlap scheduler's last step may still write to a page since freed.
    for transfer in splice.before:
        transfer()
    if splice.moved:
        labels.before_pass(splice.moved)
    with running(splice, worker.model_runner):
        result = original(worker, batch, *args, **kwargs)
    for transfer in splice.after:
        transfer()
    if splice.moved:
        labels.after_pass(result, splice.moved)
    if splice.keeps_logits:
        result.logits_output.next_token_logits = result.logits_output.next_token_logits.clone()
    return result


def set_positions(forward_batch: Any, *_: Any, **__: Any) -> None:
    if (now := current.get()) is None:
        return
    count = len(now.splice.positions)
    positions = upload(now.splice.positions, forward_batch.positions.device)
    if forward_batch.mrope_positions is not None:
        # A difference, so that a row with media and no spans keeps its own positions.
        shifted = forward_batch.mrope_positions.clone()
        shifted[:, :count] += positions - forward_batch.positions[:count]
        for start, own in now.splice.axes:
            shifted[:, start : start + own.shape[1]] = upload(own, shifted.device)
        forward_batch.mrope_positions = shifted
    forward_batch.positions[:count] = positions
    if now.draft:  # SGLang has shifted the tokens left, across the spans.
        ends, tokens = upload(now.splice.following, positions.device)
        forward_batch.input_ids[ends] = tokens.to(forward_batch.input_ids.dtype)
