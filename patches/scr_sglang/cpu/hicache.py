"""Run HiCache between two pools in the same memory, in its layout `page_first_direct`.

The host's buffers are `[pages, layers, page size, ...]`, and the device's `[slots, ...]`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs: Sequence[Tensor],  # The layers of each host buffer in turn.
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    layers = [layer for buffer in dst_ptrs for layer in buffer.unbind(1)]
    for device, host in zip(src_ptrs, layers, strict=True):
        _bytes(host)[dst_indices // page_size, dst_indices % page_size] = _bytes(device)[
            src_indices
        ]


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs: Sequence[Tensor],
    dst_ptrs: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    pages, offsets = src_indices // page_size, src_indices % page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        _bytes(device)[dst_indices] = _bytes(host)[pages, layer_id, offsets]


def install() -> None:
    """SGLang imports its copy kernels, and registers host memory, only for a GPU."""
    from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla

    for module in (mamba, mha, mla):
        module.transfer_kv_all_layer_direct_lf_pf = transfer_kv_all_layer_direct_lf_pf
        module.transfer_kv_per_layer_direct_pf_lf = transfer_kv_per_layer_direct_pf_lf
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 1 << 30  # Its 10 GiB are more than a laptop has free.
    common._cuda_host_register = lambda *_, **__: None
    torch.cpu.Stream.synchronize = lambda _: None  # type: ignore[attr-defined]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)  # fp8 cannot be indexed.
