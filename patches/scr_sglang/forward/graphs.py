"""Prefill graphs. The `breakable` kind runs attention eagerly between its captured parts, with
the live positions, so gaps fit into it. The others capture attention, and know nothing of gaps.
"""

from collections.abc import Callable
from typing import Any

from scr_sglang.forward.run import current
from scr_sglang.forward.splice import drafts_entries
from scr_sglang.sglang_types import Runner


def fit_gaps(model_runner: Runner) -> bool:
    """Return whether the model has a prefill graph that a batch with gaps could replay."""
    graphs = model_runner.prefill_cuda_graph_runner
    return (
        getattr(graphs, "prefill_backend_name", None) == "breakable"
        and not graphs.use_captured_attn_metadata
        and not model_runner.use_mla_backend
    )


def vote(result: bool, *, local_batch: Any, **_: Any) -> bool:
    """Ranks that gather their batches must all replay or all run eagerly."""
    splice = getattr(local_batch, "scr_splice", None)
    if splice is None or not splice.gaps:
        return result
    return bool(result and splice.replay and not drafts_entries(local_batch.spec_algorithm))


def can_run_graph(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    running = current.get()
    return (running is None or running.splice.replay) and original(*args, **kwargs)
