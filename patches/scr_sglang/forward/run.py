"""The forward pass of a spliced batch."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from scr_sglang.memory.pages import upload

if TYPE_CHECKING:
    from scr_sglang.scheduler.shrink import Splice

# SGLang's runner rebuilds the batch and drops what was added to it, so this goes by context.
current: ContextVar[tuple["Splice", Any] | None] = ContextVar("splice and runner", default=None)


def run(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if batch is None:  # SGLang may pass a forward batch in its place.
        return original(worker, batch, *args, **kwargs)
    # The batch goes on to decode without these.
    splice, snapshots = (vars(batch).pop(name, None) for name in ("scr_splice", "scr_snapshots"))
    if splice is not None and (moves := splice.moves) is not None:
        # Not earlier: the overlap scheduler's last step may still write to a page since freed.
        batch.tree_cache.relocate(moves)
        if moves.sources.is_cuda:  # They were allocated on the scheduler's stream.
            moves.sources.record_stream(torch.cuda.current_stream())
            moves.targets.record_stream(torch.cuda.current_stream())
    token = current.set(splice and (splice, worker.model_runner))
    try:
        result = original(worker, batch, *args, **kwargs)
    finally:
        current.reset(token)
    if snapshots is not None:
        batch.tree_cache.states.copy(*snapshots)
    return result


def set_positions(forward_batch: Any, *_: Any, **__: Any) -> None:
    if (context := current.get()) is None:
        return
    count = len(context[0].positions)
    positions = upload(context[0].positions, forward_batch.positions.device)
    if forward_batch.mrope_positions is not None:
        # A difference, since rows with images count their positions in another way.
        shifted = forward_batch.mrope_positions.clone()
        shifted[:, :count] += positions - forward_batch.positions[:count]
        forward_batch.mrope_positions = shifted
    forward_batch.positions[:count] = positions


def can_run_graph(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return current.get() is None and original(*args, **kwargs)
