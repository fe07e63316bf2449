"""Show attention each gap `[start, end)` as a sequence of its own with a prefix of `start`.

All gaps of a request read the same row of slots. A layer stores its new entries before it
attends, so later gaps see earlier ones, as if the spans had been spliced one after another.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import (
    enable_breakable_cuda_graph,
)

from scr.spans import Gap
from scr_sglang.forward.run import current
from scr_sglang.memory.pages import upload
from scr_sglang.releases import release
from scr_sglang.sglang_types import Runner

MAX_EXTRA_GAPS = 256  # Per batch, beyond one for each request.

# Buffers that backends size by the number of requests, and what a new element holds.
_INDEX_BUFFERS = {
    "kv_indptr": 0,
    "qo_indptr": 0,
    "window_kv_indptr": 0,
    "mask_indptr": 0,
    "kv_last_page_len": 1,
}


def prefill_backend(model_runner: Runner) -> Any:
    """Return the backend that attends in a prefill, inside any that only dispatches."""
    backend = model_runner.attn_backend
    if isinstance(backend, HybridLinearAttnBackend):
        backend = backend.full_attn_backend
    # By class: FlashInfer's backends have a `prefill_backend` too, which names a kernel.
    return backend.prefill_backend if isinstance(backend, HybridAttnBackend) else backend


def make_room(backend: Any) -> None:
    """Lengthen the index buffers in place, as other objects hold them too. Before any graph."""
    for name, fill in _INDEX_BUFFERS.items():
        for buffer in _tensors(getattr(backend, name, None)):
            length = len(buffer)
            buffer.resize_(length + MAX_EXTRA_GAPS)[length:] = fill


def init_forward_metadata(original: Callable[..., Any], backend: Any, forward_batch: Any) -> Any:
    # The target's backend and a draft's may be a class and its subclass, both hooked.
    if (running := current.get()) is None or hasattr(forward_batch, "scr_view"):
        return original(backend, forward_batch)
    fields = _gap_fields(forward_batch, running.splice.gaps)
    view = _laid_over(forward_batch, fields)
    running.gap_fields.update(fields, **release.rebind_indices(running.runner, view))
    with _attending_to_the_pool(backend, running.runner):
        return original(backend, view)


def forward_extend(
    original: Callable[..., Any],
    backend: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    forward_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (running := current.get()) is not None:
        forward_batch = _laid_over(forward_batch, running.gap_fields)
    return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)


def _laid_over(batch: Any, fields: Mapping[str, Any]) -> Any:
    """Return a copy for one call, since models and graphs change the batch between layers."""
    view = copy.copy(batch)
    vars(view).update(fields, scr_view=True)
    return view


def _gap_fields(batch: Any, gaps: Sequence[Sequence[Gap]]) -> dict[str, Any]:
    """Return the batch's fields that describe its sequences, with a sequence for each gap."""
    sequences = [(row, *gap) for row, own in enumerate(gaps) for gap in own]
    for row in range(len(gaps), batch.batch_size):
        start = batch.extend_prefix_lens_cpu[row]
        sequences.append((row, start, start + batch.extend_seq_lens_cpu[row]))
    rows, starts, ends = np.array(sequences, dtype=np.int64).T.copy()
    lengths = ends - starts
    table = np.stack([rows, starts, ends, lengths, lengths.cumsum() - lengths])
    on_device = upload(table, batch.seq_lens.device)

    fields = {
        "batch_size": len(rows),
        "req_pool_indices": batch.req_pool_indices[on_device[0]],
        "extend_prefix_lens_cpu": starts.tolist(),
        "extend_seq_lens_cpu": lengths.tolist(),
        "seq_lens_cpu": torch.from_numpy(ends),
        "seq_lens_sum": int(ends.sum()),
    }
    if batch.req_pool_indices_cpu is not None:
        fields["req_pool_indices_cpu"] = batch.req_pool_indices_cpu[torch.from_numpy(rows)]
    names = ("extend_prefix_lens", "seq_lens", "extend_seq_lens", "extend_start_loc")
    for name, values in zip(names, on_device[1:], strict=True):
        fields[name] = values.to(getattr(batch, name).dtype, copy=True)
    return fields


@contextmanager
def _attending_to_the_pool(backend: Any, model_runner: Runner) -> Iterator[None]:
    """FlashInfer's backends may otherwise attend to the new entries before they store them."""
    if model_runner.use_mla_backend:
        # In a graph, which these batches never replay, every MLA backend plans the absorbed path.
        with enable_breakable_cuda_graph():
            yield
    elif getattr(backend, "use_paged", True):
        yield
    else:
        backend.use_paged = True
        try:
            yield
        finally:
            backend.use_paged = False


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
