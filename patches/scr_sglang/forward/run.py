"""Run a batch between its transfers, and give its gaps their positions."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from scr_sglang.forward.splice import Splice
from scr_sglang.memory.pages import upload
from scr_sglang.seams import Runner


@dataclass(frozen=True, slots=True)
class Pass:
    """A forward pass with gaps, while it runs."""

    splice: Splice
    runner: Runner
    gap_fields: dict[str, Any] = field(default_factory=dict)  # See `gap_view`.


# SGLang's runner rebuilds the batch and drops what was added to it, so this goes by context.
current: ContextVar[Pass | None] = ContextVar("pass with gaps", default=None)


def run(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    # SGLang may pass a forward batch in its place. The batch goes on to decode without a splice.
    splice: Splice | None = None if batch is None else vars(batch).pop("scr_splice", None)
    if splice is None:
        return original(worker, batch, *args, **kwargs)
    # Not earlier: the overlap scheduler's last step may still write to a page since freed.
    for transfer in splice.before:
        transfer()
    token = current.set(Pass(splice, worker.model_runner) if splice.gaps else None)
    try:
        result = original(worker, batch, *args, **kwargs)
    finally:
        current.reset(token)
    for transfer in splice.after:
        transfer()
    return result


def set_positions(forward_batch: Any, *_: Any, **__: Any) -> None:
    if (running := current.get()) is None:
        return
    count = len(running.splice.positions)
    positions = upload(running.splice.positions, forward_batch.positions.device)
    if forward_batch.mrope_positions is not None:
        # A difference, since rows with images count their positions in another way.
        shifted = forward_batch.mrope_positions.clone()
        shifted[:, :count] += positions - forward_batch.positions[:count]
        forward_batch.mrope_positions = shifted
    forward_batch.positions[:count] = positions
