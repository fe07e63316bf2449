"""Measure the whole gain of context editing, on concurrent coding agents that only append.

The arms are stock SGLang, stock with a client that clears in batches, and SCR with a policy.
Flags after `--` go to both servers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import httpx
import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from scr.config import InvalidInputError, Settings, flag_name
from scr.context_edits import AUTO, ClearToolUses, policy
from scrbench import clearing, coding, results, server, shapes
from scrbench.client import Client, RequestError

STOCK, OURS = "stock", "SCR, clearing"
CONTEXT = 262_144
_SCALED_SETTINGS = ("repair_tokens", "mention_tokens", "tail_tokens")
_FIGURES = {
    "reply_tokens_per_second": ("reply tokens a second", ",.0f"),
    "first_token_seconds": ("mean first token, s", ".2f"),
    "computed_tokens": ("tokens computed", ",.0f"),
    "mean_kv_tokens": ("mean KV slots in use", ",.0f"),
}

Arms = dict[str, dict[str, float]]


def parse_arguments() -> argparse.Namespace:
    parser, gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    add = parser.add_argument
    add("--sessions", type=Path, metavar="FILE", help="their shapes; default: modelled ones")
    add("--replay", action="store_true", help="start no server, and count with `scr replay`")
    add("--shape", choices=shapes.SHAPES, help="default: qwen3-4b, or small for a run on a CPU")
    add("--scale", type=float, help="of all lengths; default: 1, or 1/8 for a run on a CPU")
    add("--agents", type=int, default=6, help="at once, which take the shapes in turn (default 6)")
    add("--pool", type=float, default=2, help="KV pool, in longest sessions (default 2)")
    text = "tokens, at scale 1, that stock's client clears at once; the best is kept"
    add("--batches", type=int, nargs="+", default=[0, 5_000, 10_000, 20_000], help=text)
    add("--repeats", type=int, default=1, help="of SCR and the best batch; medians are kept")
    add("--out", type=Path, default=Path("results/context_edits"), help="writes OUT.json, OUT.png")
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    full = gpu or args.replay
    args.shape = args.shape or ("qwen3-4b" if full else "small")
    args.scale = (1 if full else 1 / 8) if args.scale is None else args.scale
    if not (min(args.agents, args.repeats) > 0 and 0 < args.scale <= 1 and args.pool > 1):
        parser.error("--agents and --repeats must be positive, --scale at most 1, --pool above 1")
    return args


def scaled_policy(scale: float) -> ClearToolUses:
    (edit,) = policy(AUTO, CONTEXT)
    assert isinstance(edit, ClearToolUses)
    trigger = edit.trigger.model_copy(update={"value": round(edit.trigger.value * scale)})
    return edit.model_copy(update={"trigger": trigger})


def scr_flags(scale: float) -> list[str]:
    """The repair shrinks with the messages, so that it has the share that it has at full size."""
    flags = ["--scr-context-edits", f"[{scaled_policy(scale).model_dump_json()}]"]
    for name in _SCALED_SETTINGS if scale < 1 else ():
        flags += [flag_name(name), str(max(round(Settings.model_fields[name].default * scale), 1))]
    return flags


def replay(args: argparse.Namespace, model: Path, agents: list[coding.Agent]) -> None:
    with (log := model / "log.jsonl").open("w") as file:
        file.writelines(f"{json.dumps(line)}\n" for agent in agents for line in agent.log())
    words = ["replay", str(log), "--model", str(model), *scr_flags(args.scale), *args.server_flags]
    sys.exit(subprocess.call([sys.executable, "-m", "scr", *words]))


def serve(
    args: argparse.Namespace,
    flags: list[str],
    agents: Callable[[], list[coding.Agent]],
    console: Console,
) -> Arms:
    # A GPU does not share its time with the HTTP process and the agents, so they get a core.
    cores = str(max(len(os.sched_getaffinity(0)) - 1, 1))
    env = {} if torch.cuda.is_available() else {"OMP_NUM_THREADS": cores}

    @contextmanager
    def started(*own: str) -> Iterator[Client]:
        with server.running([*flags, *own, *args.server_flags], env) as running:
            yield Client(running.url)

    runs: dict[str, list[dict[str, float]]] = {}

    def run(arm: str, client: Client, view: Callable[[], clearing.View]) -> None:
        runs.setdefault(arm, []).append(figures := clearing.play(client, agents(), view))
        console.print(f"{arm}: {figures['requests']} requests in {figures['seconds']:.0f} s")

    batches = {f"stock, clearing {f'by {n:,}' if n else 'each turn'}": n for n in args.batches}
    for repeat in range(args.repeats):
        with started(*scr_flags(args.scale)) as client:
            run(OURS, client, lambda: list)
        with started("--scr-disable") as client:
            for arm, batch in batches.items():
                edit = scaled_policy(args.scale)
                run(arm, client, partial(clearing.Batches, edit, batch * args.scale))
            if repeat == 0:
                run(STOCK, client, lambda: list)
        best = min(batches, key=lambda arm: runs[arm][0]["seconds"])
        batches = {best: batches[best]}
    return {
        arm: {name: results.spread([run[name] for run in own])["median"] for name in own[0]}
        for arm, own in sorted(runs.items(), key=lambda item: (item[0] != STOCK, item[0] == OURS))
    }


def plot(arms: Arms, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    panels = figure.subplots(1, len(_FIGURES), sharey=True)
    for axes, (name, (label, form)) in zip(panels, _FIGURES.items(), strict=True):
        values = [own[name] for own in arms.values()]
        bars = axes.barh(list(arms), values, color=["0.7", "0.45", "tab:blue"])
        axes.bar_label(bars, [format(value, form) for value in values], padding=2, fontsize=8)
        axes.set(xlabel=label, xticks=[], xlim=(0, 1.4 * max(values) or 1))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)


def measure(args: argparse.Namespace, folder: Path, console: Console) -> None:
    sessions = coding.read_shapes(args.sessions) if args.sessions else coding.modelled_shapes()
    sessions = [shape.scaled(args.scale) for shape in sessions]
    # With all of its tokenizer's words, most of the small model would be its embedding.
    model = coding.write_model(args.shape, folder, 4096 if args.shape == "small" else None)
    words = coding.Words(model)

    def agents(count: int = args.agents) -> list[coding.Agent]:
        own = enumerate(islice(cycle(sessions), count))
        return [coding.Agent(shape, words, f"agent {number}") for number, shape in own]

    if args.replay:
        replay(args, model, agents(len(sessions)))
    pool = round(args.pool * max(shape.tokens + 6 * len(shape.messages) for shape in sessions))
    flags = ["--model-path", str(model), *shapes.FLAGS, "--max-total-tokens", str(pool)]
    arms = serve(args, flags, agents, console)

    table = Table("", *(label for label, _ in _FIGURES.values()), box=box.SIMPLE_HEAD)
    for arm, own in arms.items():
        table.add_row(arm, *(format(own[name], form) for name, (_, form) in _FIGURES.items()))
    speeds = {arm: own["reply_tokens_per_second"] for arm, own in arms.items()}
    best = max(speeds.keys() - {STOCK, OURS}, key=speeds.__getitem__)
    ratios = {arm: speeds[OURS] / speeds[arm] for arm in (STOCK, best)}
    console.print(
        table, *(f"{ratio:.2f}x the throughput of {arm}." for arm, ratio in ratios.items())
    )
    setting = {"model": args.shape, "hardware": results.hardware(), "scale": args.scale}
    results.write(Path(f"{args.out}.json"), **setting, pool_tokens=pool, best=best, results=arms)
    title = f"{args.agents} agents, a pool of {pool:,}; {args.shape}, {setting['hardware']}"
    shown = {arm: arms[arm] for arm in (STOCK, best, OURS)}
    plot(shown, f"{title}; scale {args.scale:.3g}", Path(f"{args.out}.png"))
    console.print(f"Wrote {args.out}.json and {args.out}.png.")


def main() -> None:
    args = parse_arguments()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 130)
    try:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, Path(folder), console)
    except (InvalidInputError, RequestError, server.StartError, httpx.HTTPError, OSError) as error:
        sys.exit(f"context_edits: {error}")


if __name__ == "__main__":
    main()
