"""Summarise runs, and write results with the hardware that they came from."""

import json
import os
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

RESULTS_VERSION = 1


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def show(figure: dict[str, float], factor: float = 1, digits: int = 0) -> str:
    median, low, high = (f"{figure[key] * factor:,.{digits}f}" for key in ("median", "min", "max"))
    return median if low == high else f"{median} ({low}-{high})"


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def write(path: Path, **results: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"version": RESULTS_VERSION, "arguments": sys.argv[1:], **results}
    path.write_text(json.dumps(document, indent=1) + "\n")
