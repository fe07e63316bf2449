"""Measure how far reused entries move a model's next-token distribution from the exact one."""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from scr.config import DEFAULT_MODEL, PAPER, InvalidInputError, Options
from scr.naming.template import Template
from scr.replay.render import Renderer
from scrbench import decisions, fidelity_logs, results, server
from scrbench.client import Client, RequestError
from scrbench.fidelity_models import UNROTATED, Local, Outcome, Remote
from scrbench.fidelity_tasks import Case, Tasks
from scrbench.workloads import entries_of

Arms = dict[str, dict[str, Any]]
Summary = dict[str, dict[str, dict[str, Any]]]  # By task, arm and measure.

ARMS: Arms = {"exact": {"exact": True}, "paper": dict(PAPER), "default": {}}
SWEEP = ["repair_tokens=48,mention_tokens=0", "repair_tokens=0", "repair_tokens=96", "max_spans=1"]
TASKS = ["needle", "changed", "deleted", "many", "chain"]
KINDS = ["stamp", "move", "summary", "tool output", "old turns", "reasoning"]
KINDS += decisions.CORRECTIONS
_LONGEST_EDIT, _LONGEST_PRUNED = 8000, 1000  # Tokens.


def parse_arm(text: str) -> dict[str, int]:
    try:
        options = {key: int(n) for key, n in (item.split("=") for item in text.split(","))}
    except ValueError:
        raise InvalidInputError(f"--sweep: {text!r} is not OPTION=N[,OPTION=N...]") from None
    Options.parse(options)
    return options


def measures(case: Case, exact: Outcome, outcome: Outcome) -> dict[str, float]:
    p, q = exact.logprobs.double(), outcome.logprobs.double()
    values = {
        "kl": float((p.exp() * (p - q)).sum(-1).mean()),
        "top1": float((p[:, :-1].argmax(-1) == q[:, :-1].argmax(-1)).double().mean()),
        "computed": outcome.report.computed_tokens,
        "spans": len(outcome.report.spans),
    }
    if case.probe is not None:
        values["fact_logprob"] = float(outcome.chosen[case.probe].sum())
    return values


def summarise(
    cases: list[Case], rows: dict[str, list[dict[str, float]]]
) -> dict[str, dict[str, Any]]:
    """Return means with 95% intervals, from a bootstrap that draws the same cases for each arm.

    Edits of one prompt are not independent, so they are drawn together.
    """
    prompts: dict[tuple[int, ...], int] = {}
    groups = [prompts.setdefault(tuple(case.turns[0]), len(prompts)) for case in cases]
    count = len(prompts)
    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, 2000)
    weights = np.vstack([np.ones(count), draws])[:, groups]  # The first row is the sample itself.
    means = {
        arm: {name: weights @ [row[name] for row in own] / weights.sum(1) for name in own[0]}
        for arm, own in rows.items()
    }
    for own in means.values():
        own["kl_over_paper"] = own["kl"] / np.maximum(means["paper"]["kl"], 1e-12)
    return {
        arm: {
            name: {"mean": values[0], "interval": np.percentile(values, [2.5, 97.5]).tolist()}
            for name, values in own.items()
        }
        for arm, own in means.items()
    }


def table(summary: Summary, counts: dict[str, int]) -> Table:
    def show(figure: dict[str, Any] | None, style: str) -> str:
        if figure is None:
            return ""
        mean, low, high = (format(value, style) for value in (figure["mean"], *figure["interval"]))
        return mean if low == high else f"{mean} [{low}, {high}]"

    titles = ["task (cases)", "arm", "computed", "spans", "mean KL", "KL / paper's", "top-1"]
    out = Table(*titles, "fact logprob", box=box.SIMPLE, caption="mean [95% interval]")
    for task, arms in summary.items():
        for arm, row in arms.items():
            out.add_row(
                f"{task} ({counts[task]})" if arm == "exact" else "",
                arm,
                f"{row['computed']['mean']:.0f}",
                f"{row['spans']['mean']:.1f}",
                show(row["kl"], ".4f"),
                show(row["kl_over_paper"], ".2f"),
                show(row["top1"], ".1%"),
                show(row.get("fact_logprob"), ".2f"),
            )
        out.add_section()
    return out


def plot(summary: Summary, title: str, path: Path) -> None:
    figure = Figure(figsize=(3 + 3.2 * len(summary), 3.6), layout="constrained")
    panels = figure.subplots(1, len(summary), squeeze=False, sharey=True)[0]
    for axes, (task, arms) in zip(panels, summary.items(), strict=True):
        for arm, row in list(arms.items())[1:]:
            kl = row["kl"]
            errors = [[abs(end - kl["mean"])] for end in kl["interval"]]
            axes.errorbar(row["computed"]["mean"], kl["mean"], errors, fmt="o", label=arm)
        exact = arms["exact"]["computed"]["mean"]
        axes.set(title=task, xlabel=f"tokens computed (exact: {exact:.0f})", yscale="log")
    panels[0].set_ylabel("mean KL from the exact prefill")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)


def cases_of(args: argparse.Namespace, renderer: Renderer) -> dict[str, list[Case]]:
    if not args.trace:
        makers = Tasks(renderer, args.seed).all()
        # A chain costs as much as 50 other cases.
        counts = {
            task: max(args.cases // 8, 1) if task == "chain" else args.cases for task in TASKS
        }
        return {task: [makers[task]() for _ in range(counts[task])] for task in args.tasks}
    sessions = fidelity_logs.sessions_of(entries_of(args.trace), renderer)
    sessions = {"all": sessions, "even": sessions[::2], "odd": sessions[1::2]}[args.sessions]
    edits = [case for own in sessions for case in fidelity_logs.own_edits(own, renderer)]
    if edits:
        limit = args.max_tokens or _LONGEST_EDIT
        replies = [[case] for case in edits if max(map(len, case.turns)) <= limit]
        print(
            f"The log has {len(edits)} edits, and {len(replies)} are within --max-tokens {limit}."
        )
    else:
        print("The log has no edits of its own, so tool results are pruned from it.")
        limit, rng = args.max_tokens or _LONGEST_PRUNED, random.Random(args.seed)
        chats = filter(None, (own[-1].body.get("messages") for own in sessions))
        replies = [
            each for chat in chats for each in fidelity_logs.pruned(chat, renderer, limit, rng)
        ]
    if not replies:
        raise InvalidInputError(f"{args.trace} has nothing to measure")
    random.Random(args.seed).shuffle(replies)
    # Every reply gives a case before any gives another.
    order = sorted((n, reply) for reply, cases in enumerate(replies) for n in range(len(cases)))
    picked = sorted((reply, n) for n, reply in order[: args.cases])
    return {"trace": [replies[reply][n] for reply, n in picked]}


def decide(args: argparse.Namespace, client: Client, name: str, console: Console) -> None:
    cases = decisions.Decisions(Renderer(name), client, args.seed, args.padding)
    more = {text: parse_arm(text) for text in args.sweep or ()}
    titles = ["edit", "cases", "counted", "arm", "differ", "most nats moved", "mean", "computed"]
    out = Table(*titles, box=box.SIMPLE)
    rows: dict[str, list[decisions.Row]] = {}
    # Filler text is drawn kind after kind, so it is drawn for those that are left out too.
    drawn = {kind: list(cases.of(kind, args.cases)) for kind in KINDS if kind != "reasoning"}
    for kind in args.edits:
        made = drawn.get(kind) or cases.of(kind, args.cases)
        own = track(made, kind, console=console, transient=True)
        rows[kind] = [row for case in own for row in decisions.measure(client, case, more)]
        arms = decisions.ARMS | more
        results.write(Path(f"{args.out}.json"), model=name, arms=arms, decisions=rows)
        kept = decisions.counted(rows[kind])
        for arm in ("safe", "all", *more):
            differ = sum(row[arm]["answer"] != row["exact"]["answer"] for row in kept)
            nats = [abs(row[arm]["logprob"] - row["exact"]["logprob"]) for row in kept] or [0]
            computed = np.mean([row[arm]["computed"] for row in rows[kind]])
            head = (kind, len(rows[kind]), len(kept)) if arm == "safe" else ("", "", "")
            cells = *head, arm, differ, f"{max(nats):.2f}", f"{np.mean(nats):.3f}", round(computed)
            out.add_row(*map(str, cells))
    console.print(out)
    console.print(f"Wrote {args.out}.json.")


def measure(args: argparse.Namespace, console: Console) -> None:
    sweep = SWEEP if args.sweep is None else args.sweep
    arms = {**ARMS, **{text: parse_arm(text) for text in sweep}}
    # These tasks measure the repair, so every arm reuses after any edit, as the paper does.
    arms = {arm: {"reuse": "all", **options} for arm, options in arms.items()}
    if args.trace:
        arms["safe"] = {"reuse": "safe"}
    client = Client(args.url) if args.url else None
    if client and "scr" not in client.info():
        raise InvalidInputError(f"{args.url} does not serve with Suffix Cache Reuse")
    name = args.model or (client.info()["model_path"] if client else DEFAULT_MODEL)
    if args.decisions and client:
        return decide(args, client, name, console)
    if args.decisions:
        flags = ["--model-path", name, "--max-total-tokens", 4096, "--mem-fraction-static", 0.85]
        with server.running(flags) as started:
            return decide(args, Client(started.url), name, console)
    renderer = Renderer(name)
    tasks = cases_of(args, renderer)
    model = (
        Remote(client) if client else Local(name, renderer.template if args.trace else Template())
    )
    if client is None:  # No server can be asked to do this.
        arms["keys not rotated"] = {"reuse": "all", UNROTATED: True}

    summary = {}
    for task, cases in tasks.items():
        rows: dict[str, list[dict[str, float]]] = {arm: [] for arm in arms}
        for case in track(cases, task, console=console, transient=True):
            outcomes = {arm: model.run(case, options) for arm, options in arms.items()}
            for arm, outcome in outcomes.items():
                rows[arm].append(measures(case, outcomes["exact"], outcome))
        summary[task] = summarise(cases, rows)
    counts = {task: len(cases) for task, cases in tasks.items()}
    console.print(table(summary, counts))
    results.write(Path(f"{args.out}.json"), model=name, arms=arms, cases=counts, results=summary)
    plot(summary, name, Path(f"{args.out}.png"))
    console.print(f"Wrote {args.out}.json and {args.out}.png.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"run it in Transformers (default {DEFAULT_MODEL})")
    add("--url", help="ask this running `scr serve` instead")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS)
    add(
        "--decisions",
        action="store_true",
        help="instead of the tasks, on a server: count the answers that reuse changes",
    )
    add("--edits", nargs="+", choices=KINDS, default=KINDS, help="the kinds for --decisions")
    add("--padding", type=int, default=0, help="for --decisions: more sentences after each edit")
    add("--trace", metavar="FILE", help="instead of the tasks, the edits in this log or folder")
    add("--sessions", choices=["all", "even", "odd"], default="all", help="to hold half out")
    add("--max-tokens", type=int, help="longest prompt from a trace (8000; 1000 if it is pruned)")
    add("--cases", type=int, default=16, help="per task or kind; an eighth as many chains")
    add("--sweep", nargs="*", metavar="OPTION=N,...", help="more arms")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("results/fidelity"), help="writes OUT.json and OUT.png")
    args = parser.parse_args()
    if args.cases < 1:
        parser.error("--cases must be positive")
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 190)
    try:
        measure(args, console)
    except (InvalidInputError, RequestError, server.StartError, httpx.HTTPError, OSError) as error:
        sys.exit(f"fidelity: {error}")


if __name__ == "__main__":
    main()
