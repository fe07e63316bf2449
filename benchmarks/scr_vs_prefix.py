"""Compare Suffix Cache Reuse with SGLang's prefix cache, on one server.

Flags after `--` go to the server that this starts.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import torch
from rich.console import Console
from rich.progress import Progress
from transformers import AutoConfig

from scr.config import DEFAULT_MODEL, InvalidInputError
from scrbench import arms, comparison, results, server, shapes, workloads
from scrbench.client import Client, RequestError

GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"  # Its context holds the reference edit.


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"default: {GPU_MODEL} on a GPU, else {DEFAULT_MODEL}")
    add("--shape", choices=shapes.SHAPES, help="a model of these sizes, with dummy weights")
    add("--url", help="use this running `scr serve`; an API key is read from SGLANG_API_KEY")
    add("--scale", type=float, help="of all sizes; default: 1 on a GPU if it fits, else 1/16")
    add("--trace", metavar="FILE", help="chat requests, as `scr replay` reads them")
    add(
        "--workloads",
        nargs="+",
        choices=workloads.NAMES,
        help="default: the trace, or the first six",
    )
    add("--concurrency", type=int, default=1, help="sessions at once (default 1)")
    add(
        "--reply-tokens",
        type=int,
        default=workloads.REPLY_TOKENS,
        help="of each reply in the workload `agent` (default %(default)s)",
    )
    add("--repeats", type=int, default=3, help="repetitions of each workload (default 3)")
    add("--no-floor", action="store_true", help="leave out the floor arm")
    add("--llama-server", metavar="PROGRAM", help="add an arm for llama.cpp with --cache-reuse")
    add("--out", type=Path, default=Path("results/scr_vs_prefix"), help="writes OUT.json, OUT.png")
    add("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    args.workloads = args.workloads or (["trace"] if args.trace else workloads.DEFAULTS)
    counts = args.concurrency, args.repeats, args.reply_tokens
    if min(counts) < 1 or (args.scale is not None and not args.scale > 0):
        parser.error("--concurrency, --repeats, --reply-tokens and --scale must be positive")
    if args.shape and (args.model or args.url or args.llama_server):
        parser.error("--shape takes the place of --model and --url, and gives llama.cpp no weights")
    if ("trace" in args.workloads) != bool(args.trace):
        parser.error("--trace and the workload `trace` go together")
    if args.llama_server and args.concurrency > 1:
        parser.error("--llama-server is compared with one session at a time")
    return args


def fitting_model() -> str:
    roomy = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 15e9
    return GPU_MODEL if roomy else DEFAULT_MODEL


def fitting_scale(info: dict[str, Any], sessions: int) -> float:
    """The arms take turns, and the pool must hold an old prompt beside another arm's."""
    longest = workloads.A + workloads.B + workloads.C
    room = min(info["max_req_input_len"] - 64, info["max_total_num_tokens"] / (2 * sessions))
    return float(1 / 16 if info["device"] == "cpu" else min(1, room / longest))


def measure(args: argparse.Namespace, stack: ExitStack, console: Console) -> comparison.Results:
    model, flags = args.model or (None if args.url else fitting_model()), args.server_flags
    if args.shape:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, flags = str(shapes.write(args.shape, folder)), [*shapes.FLAGS, *flags]
    # Before the start, so that a bad trace is refused at once.
    trace = workloads.from_trace(args.trace, model) if args.trace and model else None
    url = args.url
    if url is None:
        console.print(f"Starting a server for {args.shape or model}.")
        url = stack.enter_context(server.running(["--model-path", model, *flags])).url
    client = Client(url)
    info = client.info()
    if "scr" not in info:
        raise InvalidInputError(f"{url} does not serve with Suffix Cache Reuse")
    model, scale = model or info["model_path"], args.scale or fitting_scale(info, args.concurrency)

    chosen = []
    for name in args.workloads:
        if name == "trace":
            scripts = trace or workloads.from_trace(args.trace, model)
            chosen.append(workloads.Workload(name, lambda _, own=scripts: own))  # type: ignore[misc]
        elif name == "screenshots":
            config = AutoConfig.from_pretrained(info["model_path"])
            chosen.append(workloads.screenshots(config, scale, args.concurrency))
        else:
            chosen += workloads.synthetic(name, scale, args.concurrency, args.reply_tokens)
    longest = max(len(p) for w in chosen for s in w.scripts(0) for p in (s.before, *s.turns))
    if longest + 8 > info["max_req_input_len"]:
        limit = info["max_req_input_len"]
        raise InvalidInputError(f"a prompt has {longest} tokens, and the server takes {limit}")

    scr = arms.Scr(client)
    lineup: list[arms.Arm] = [arms.PrefixCache(client), scr]
    if not args.no_floor:
        lineup.append(arms.Floor(client, scr))
    if args.llama_server:
        from scrbench import llama_cpp

        lineup.append(
            stack.enter_context(llama_cpp.running(args.llama_server, model, longest + 64))
        )
    for arm in lineup:  # So that no arm pays for the first use of a kernel.
        arm.run(workloads.synthetic("reference", 1 / 256, 1)[0].scripts(0), 2, 1)

    flops, summary = client.flop_model(), {}
    with Progress(console=console, transient=True, refresh_per_second=0.5) as progress:
        task = progress.add_task("", total=len(chosen) * args.repeats * len(lineup))
        for workload in chosen:
            runs: dict[str, list[arms.Run]] = {arm.name: [] for arm in lineup}
            for repeat in range(args.repeats):
                for arm in lineup:
                    progress.update(task, description=f"{workload.name}: {arm.name}")
                    run = arm.run(workload.scripts(repeat), workload.new_tokens, args.concurrency)
                    runs[arm.name].append(run)
                    progress.advance(task)
            summary[workload.name] = {a: comparison.summarise(r, flops) for a, r in runs.items()}
            console.print(
                comparison.verdict(workload.name, summary[workload.name], workload.new_tokens)
            )

    for name, ratio in comparison.over_append(summary).items():
        console.print(f"{name}: SCR's first token takes {ratio:.2f}x an append's")
    model = f"{args.shape} (dummy weights)" if args.shape else model
    where = f"{info['device']} at {url}" if args.url else results.hardware()
    console.print(comparison.table(summary))
    setting = {"model": model, "hardware": where, "sglang": info["version"], "scale": scale}
    setting["reuse"] = reuse = info["scr"]["reuse"]
    results.write(Path(f"{args.out}.json"), **setting, results=summary)
    title = f"{model}, {where}; scale {scale:.4g}, concurrency {args.concurrency}, reuse {reuse}"
    comparison.plot(summary, title, Path(f"{args.out}.png"))
    console.print(f"{title}\nWrote {args.out}.json and {args.out}.png.")
    return summary


def main() -> None:
    args = parse_arguments()
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 130)
    try:
        with ExitStack() as stack:
            measure(args, stack, console)
    except (InvalidInputError, RequestError, server.StartError, httpx.HTTPError, OSError) as error:
        sys.exit(f"scr_vs_prefix: {error}")


if __name__ == "__main__":
    main()
