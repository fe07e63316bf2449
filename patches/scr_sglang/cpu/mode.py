"""Switch the CPU mode on. `enter` must run before SGLang is imported."""

import os
import sys
from pathlib import Path

ATTENTION_BACKEND = "scr_cpu"

_MARKER = "SCR_CPU_MODE"
_STAND_INS = str(Path(__file__).parent / "standins")
_FLAGS = {
    "--device": "cpu",
    "--dtype": "float32",
    "--attention-backend": ATTENTION_BACKEND,
    "--sampling-backend": "pytorch",
    "--moe-runner-backend": "triton",  # Which is PyTorch here. gpt-oss would pick a GPU's.
    # SGLang lowers the second to what the first leaves room for.
    "--mem-fraction-static": "0.6",
    "--max-total-tokens": "65536",
    "--max-mamba-cache-size": "64",
    "--hicache-io-backend": "direct",
    "--hicache-mem-layout": "page_first_direct",
    "--sleep-on-idle": "",
}


def wanted(device: str | None) -> bool:
    if device is not None:
        return device == "cpu"
    import torch

    return torch.cuda.device_count() == 0


def active() -> bool:
    return _MARKER in os.environ


def enter(ranks: int, dtype: str = "float32") -> dict[str, str]:
    """Prepare this process and its children. Returns the defaults for SGLang's flags."""
    os.environ[_MARKER] = os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling needs a C++ toolchain.
    if dtype in ("float32", "float16"):  # SGLang's default is bfloat16, whatever the model's.
        os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", dtype)
    os.environ.setdefault("SGLANG_NATIVE_MOVE_KV_CACHE", "1")
    # Otherwise glibc hands each large activation back to the kernel, and faults it in again.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(256 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(512 << 20))
    sys.path.insert(0, _STAND_INS)  # Spawned children inherit the path.
    if ranks > 1:
        cores = sorted(os.sched_getaffinity(0))
        share = max(len(cores) // ranks, 1)
        groups = [[cores[(r * share + i) % len(cores)] for i in range(share)] for r in range(ranks)]
        bind = "|".join(",".join(map(str, group)) for group in groups)
        os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", bind)
        os.environ.setdefault("OMP_NUM_THREADS", str(share))
        # NCCL loads without a GPU and then fails; SGLang does without if it cannot load it.
        os.environ.setdefault("SGLANG_NCCL_SO_PATH", os.devnull)
    return dict(_FLAGS)
