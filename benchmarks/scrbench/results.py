"""Summarise runs, and write results with the hardware that they came from."""

import json
import os
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

RESULTS_VERSION = 1


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def show(figure: dict[str, float], factor: float = 1, digits: int = 0) -> str:
    median, low, high = (f"{figure[key] * factor:,.{digits}f}" for key in ("median", "min", "max"))
    return median if low == high else f"{median} ({low}-{high})"


def ratio(pairs: Sequence[tuple[float, float]]) -> dict[str, float]:
    """Return the ratio of the pairs' two sums, with a 95% interval from a bootstrap."""
    resampled = np.random.default_rng(0).choice(pairs, (2000, len(pairs))).sum(axis=1)
    low, high = np.percentile(np.divide(*resampled.T), [2.5, 97.5])
    return {"mean": float(np.divide(*np.sum(pairs, axis=0))), "low": low, "high": high}


def show_ratio(figure: dict[str, float]) -> str:
    return "{mean:.1%} [{low:.1%}, {high:.1%}]".format(**figure)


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
