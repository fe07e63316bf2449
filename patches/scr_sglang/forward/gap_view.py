"""Show attention each gap `[start, end)` as a sequence of its own with a prefix of `start`.

All gaps of a request read the same row of slots. A layer stores its new entries before it
attends, so later gaps see earlier ones, as if the spans had been spliced one after another.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from scr_sglang import compat
from scr_sglang.forward.run import current
from scr_sglang.memory.pages import upload

MAX_EXTRA_GAPS = 256  # Per batch, beyond one for each request.

# Buffers that backends size by the number of requests, and what a new element holds.
_INDEX_BUFFERS = {
    "kv_indptr": 0,
    "qo_indptr": 0,
    "window_kv_indptr": 0,
    "mask_indptr": 0,
    "kv_last_page_len": 1,
}


def prefill_backend(model_runner: Any) -> Any:
    """The backend that attends in a prefill, inside any that only dispatches."""
    backend = getattr(model_runner.attn_backend, "full_attn_backend", model_runner.attn_backend)
    return getattr(backend, "prefill_backend", backend)


def make_room(backend: Any) -> None:
    """Lengthen the index buffers in place, as other objects hold them too. Before any graph."""
    for name, fill in _INDEX_BUFFERS.items():
        for buffer in _tensors(getattr(backend, name, None)):
            length = len(buffer)
            buffer.resize_(length + MAX_EXTRA_GAPS)[length:] = fill


def init_forward_metadata(original: Callable[..., Any], backend: Any, forward_batch: Any) -> Any:
    if (context := current.get()) is None:
        return original(backend, forward_batch)
    splice, model_runner = context
    splice.view = _view(forward_batch, splice.gaps)
    compat.rebind_indices(model_runner, splice.view)
    if getattr(backend, "use_paged", True):
        return original(backend, splice.view)
    backend.use_paged = True  # Otherwise FlashInfer attends before it stores.
    try:
        return original(backend, splice.view)
    finally:
        backend.use_paged = False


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
    if (context := current.get()) is not None:
        forward_batch = context[0].view
    return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)


def _view(batch: Any, gaps: Any) -> Any:
    sequences = [(row, *gap) for row, own in enumerate(gaps) for gap in own]
    for row in range(len(gaps), batch.batch_size):
        start = batch.extend_prefix_lens_cpu[row]
        sequences.append((row, start, start + batch.extend_seq_lens_cpu[row]))
    rows, starts, ends = np.array(sequences, dtype=np.int64).T.copy()
    lengths = ends - starts
    table = np.stack([rows, starts, ends, lengths, lengths.cumsum() - lengths])
    on_device = upload(table, batch.seq_lens.device)

    view = copy.copy(batch)
    view.batch_size = len(rows)
    view.req_pool_indices = batch.req_pool_indices[on_device[0]]
    if batch.req_pool_indices_cpu is not None:
        view.req_pool_indices_cpu = batch.req_pool_indices_cpu[torch.from_numpy(rows)]
    names = ("extend_prefix_lens", "seq_lens", "extend_seq_lens", "extend_start_loc")
    for name, values in zip(names, on_device[1:], strict=True):
        setattr(view, name, values.to(getattr(batch, name).dtype, copy=True))
    view.extend_prefix_lens_cpu = starts.tolist()
    view.extend_seq_lens_cpu = lengths.tolist()
    view.seq_lens_cpu = torch.from_numpy(ends)
    view.seq_lens_sum = int(ends.sum())
    return view


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
