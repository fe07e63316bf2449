"""The kernel builds for real GPUs, and moves its entries 16 bytes at a time."""

import re

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from scr_kernels import KVLayers, Rope
from scr_kernels.relocate import NUM_WARPS, kernel_constants, relocate_kernel

ACCESS = re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")


@pytest.mark.parametrize("architecture", [80, 89, 90, 100, 120])
@pytest.mark.parametrize(
    ("dtype", "size", "pairs"),
    [
        (torch.bfloat16, 128, 64),
        (torch.float16, 256, 32),
        (torch.float8_e4m3fn, 128, 64),
        (torch.bfloat16, 576, 32),
    ],
    ids=str,
)
def test_wide_accesses(monkeypatch, architecture, dtype, size, pairs):
    buffer = torch.empty(2, 8, size, dtype=dtype)
    keys, values = (buffer[..., 512:], buffer[..., :512]) if size == 576 else (buffer, buffer)
    layers = KVLayers([keys], [values], [Rope((1.0,) * pairs)])
    if dtype == torch.float8_e4m3fn:
        layers.keep_anchors_in(torch.empty(100 * layers.anchor_bytes, dtype=torch.uint8))
    layers.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(architecture, 10))
    constants = kernel_constants(layers)
    pointers = dict.fromkeys(["layer_table", "span_table", "sources", "targets"], "*i64")
    signature = {**pointers, "angles": "*fp32", "spans": "i32"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(relocate_kernel, signature, constants)
    target = GPUTarget("cuda", architecture, 32)
    ptx = triton.compile(source, target, {"num_warps": NUM_WARPS}).asm["ptx"]

    accesses = [
        (op, int(n or 1) * int(bits) // 8, int(bits)) for op, n, bits in ACCESS.findall(ptx)
    ]
    stores = [width for op, width, _ in accesses if op == "st"]
    assert set(stores) == {16}
    # Each store has its load. The other loads fetch indices and angles.
    assert sum(op == "ld" and width == 16 for op, width, _ in accesses) >= len(stores)
