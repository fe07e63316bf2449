"""Time the relocation kernel against a plain device copy. This needs only torch and triton."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))  # Also where nothing is installed.

from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scrbench.results import hardware

# Attention layers, KV heads, head size, rotary width.
SHAPES = {
    "SmolLM2-135M": (30, 3, 64, 64),
    "Llama-3.1-8B": (32, 8, 128, 128),
    "Qwen3.6-27B": (16, 4, 256, 64),
}


def seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the median wall time, host work and launch included."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times = []
    for _ in range(repeats + 1):
        wait()
        started = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(name: str, tokens: int, dtype: torch.dtype, device: str) -> dict[str, float]:
    """Return the `bytes` moved, and the seconds of a copy and of each relocator that runs fast."""
    layers, heads, size, rotary = SHAPES[name]
    pool = torch.ones(2 * layers, 2 * tokens, heads, size, dtype=dtype, device=device)
    rope = Rope(tuple((1e6 ** -(torch.arange(0, rotary, 2) / rotary)).tolist()))
    kv = KVLayers(list(pool[:layers]), list(pool[layers:]), [rope] * layers)
    sources, targets = (s.contiguous() for s in torch.randperm(2 * tokens, device=device).chunk(2))
    moves = Moves(sources, targets, [tokens // 4] * 4, [-900, 17, -4000, 1])
    halves = pool.flatten().chunk(2)

    repeats = 20 if device == "cuda" else 5
    works: dict[str, Callable[[], object]] = {
        "copy": partial(halves[0].copy_, halves[1]),
        "PyTorch": partial(TorchRelocator(kv), moves),
    }
    if device == "cuda":
        works["Triton"] = partial(TritonRelocator(kv), moves)
    return {"bytes": halves[0].nbytes} | {k: seconds(work, repeats) for k, work in works.items()}


def describe(taken: dict[str, float]) -> str:
    copy = taken["copy"]
    return f"copy {copy * 1e3:8.3f} ms ({2 * taken['bytes'] / copy / 1e9:5.0f} GB/s)" + "".join(
        f"  {label} {taken[label] * 1e3:8.3f} ms ({copy / taken[label]:4.0%} of its bandwidth)"
        for label in ("PyTorch", "Triton")
        if label in taken
    )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [1_000, 8_000, 60_000] if device == "cuda" else [3_752]
    parser.add_argument("--tokens", type=int, nargs="+", default=sizes)
    dtypes = ["float32", "float16", "bfloat16", "float8_e4m3fn"]
    parser.add_argument(
        "--dtype", choices=dtypes, default="bfloat16" if device == "cuda" else "float32"
    )
    args = parser.parse_args()
    print(f"{hardware()}, {args.dtype}, scattered slots, four spans")
    if device == "cpu":
        print("No GPU, so the Triton kernel is not timed.")
    for name in SHAPES:
        for tokens in args.tokens:
            taken = measure(name, max(tokens // 4, 1) * 4, getattr(torch, args.dtype), device)
            print(f"{name:13} {tokens:6} tokens  {describe(taken)}")


if __name__ == "__main__":
    main()
