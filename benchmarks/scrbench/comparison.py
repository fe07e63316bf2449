"""Make the table and the plot of `scr_vs_prefix.py`."""

import statistics
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from scr.flops import FlopModel
from scrbench.arms import Run
from scrbench.results import show, spread

Results = dict[str, dict[str, dict[str, Any]]]  # By workload, then by arm.

_COLOURS = {"prefix cache": "#8c8c8c", "SCR": "#0b6fb8", "floor": "#9ecae1", "llama.cpp": "#e08a1e"}


def summarise(runs: list[Run], flops: FlopModel | None) -> dict[str, Any]:
    """Each figure is a total or a mean within a repetition, with its spread over them."""
    rounds = [[reply for replies in run.replies for reply in replies] for run in runs]
    reports = [[reply.report for reply in replies] for replies in rounds]
    return {
        "prompt_tokens": spread([sum(r.prompt_tokens for r in own) for own in reports]),
        "computed_tokens": spread([sum(r.computed_tokens for r in own) for own in reports]),
        "modelled_flops": flops and spread([sum(map(flops.of_turn, own)) for own in reports]),
        "first_token_seconds": spread(
            [statistics.mean(reply.first_token_seconds for reply in own) for own in rounds]
        ),
        "seconds": spread([run.seconds for run in runs]),
        "requests_per_second": spread(
            [len(own) / run.seconds for own, run in zip(rounds, runs, strict=True)]
        ),
        "reasons": Counter(r.reason or "reused" for own in reports for r in own),
    }


def table(results: Results) -> Table:
    out = Table(box=box.SIMPLE, caption="median (min-max) over repetitions; FLOPs are modelled")
    out.add_column("workload")
    out.add_column("arm")
    for title in ("tokens computed", "TFLOPs", "first token, ms", "requests/s"):
        out.add_column(title, justify="right")
    for workload, arms in results.items():
        for index, (arm, row) in enumerate(arms.items()):
            out.add_row(
                "" if index else workload,
                arm,
                show(row["computed_tokens"]),
                f"{flops['median'] / 1e12:,.3f}" if (flops := row["modelled_flops"]) else "-",
                show(row["first_token_seconds"], 1000),
                show(row["requests_per_second"], digits=2),
            )
        out.add_section()
    return out


def arm_ratio(arms: dict[str, dict[str, Any]], figure: str, above: str, below: str) -> float:
    return float(arms[above][figure]["median"] / arms[below][figure]["median"])


def over_append(results: Results) -> dict[str, float]:
    """Return each small edit's time to the first token, over that of an equally long append."""
    return {
        name: arms["SCR"]["first_token_seconds"]["median"]
        / results[name.replace("edit", "append")]["prefix cache"]["first_token_seconds"]["median"]
        for name, arms in results.items()
        if name.startswith("edit ")
    }


def verdict(workload: str, arms: dict[str, dict[str, Any]], reply_tokens: int) -> str:
    ratio, time = partial(arm_ratio, arms), "first_token_seconds"
    throughput = ratio("requests_per_second", "SCR", "prefix cache")
    replies = f"; throughput {throughput:.2f}x with replies of {reply_tokens} tokens"
    floor = f" ({ratio(time, 'SCR', 'floor'):.2f}x the floor)" if "floor" in arms else ""
    return (
        f"{workload}: SCR computes {ratio('computed_tokens', 'SCR', 'prefix cache'):.1%} of the "
        f"tokens; first token {ratio(time, 'prefix cache', 'SCR'):.1f}x sooner{floor}"
        f"{replies if reply_tokens > 1 else ''}"
    )


def plot(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(results)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    measures = {
        "first_token_seconds": "time to first token, s",
        "computed_tokens": "tokens computed",
    }
    arms = list(next(iter(results.values())))
    for axes, (measure, label) in zip(panels, measures.items(), strict=True):
        height = 0.8 / len(arms)
        for index, arm in enumerate(arms):
            rows = [own[arm][measure] for own in results.values()]
            axes.barh(
                [place - 0.4 + (index + 0.5) * height for place in range(len(rows))],
                [row["median"] for row in rows],
                height,
                xerr=[[abs(row[end] - row["median"]) for row in rows] for end in ("min", "max")],
                error_kw={"linewidth": 0.8},
                color=_COLOURS[arm],
                label=arm,
            )
        axes.set_xlabel(label)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)
