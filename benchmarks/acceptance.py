"""Check that the plugin is right and fast on this machine, in about ten minutes on a GPU.

Without a GPU it runs small, and judges no speed. Flags after `--` go to every server.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import httpx
import torch
from rich.console import Console

import kernel
import scr_vs_prefix
from scr_kernels import KVLayers, Moves, Rope, TorchRelocator, TritonRelocator
from scrbench import comparison, results, server, shapes, tiny
from scrbench.client import Client, RequestError
from scrbench.edits import Editor
from scrbench.oracle import TOLERANCES, Oracle, SessionOracle

GPU = torch.cuda.is_available()
FAMILIES = {"dense": "llama", "hybrid": "qwen3_5", "MLA": "deepseek_v3"}
FAILURES = (server.StartError, RequestError, httpx.HTTPError)


@dataclass(frozen=True, slots=True)
class Row:
    check: str
    measured: str
    wanted: str = ""
    passed: bool | None = None  # `None` if it is not judged.


def kernel_rows() -> Iterator[Row]:
    if not GPU:
        yield Row("Triton kernel", "not run: no GPU")
        return
    torch.manual_seed(0)
    ours = torch.randn(2, 4096, 8, 128, dtype=torch.bfloat16, device="cuda")
    twin, slots = ours.clone(), torch.randperm(4096, device="cuda")
    moves = Moves(slots[:2000], slots[2000:4000], [1, 1500, 499], [7, -90_000, 0])
    rope = Rope(tuple((1e6 ** -(torch.arange(64) / 64)).tolist()))
    for relocator, pool in ((TritonRelocator, ours), (TorchRelocator, twin)):
        relocator(KVLayers([pool[0]], [pool[1]], [rope]))(moves)
    error = float(((ours.float() - twin.float()).abs() / twin.float().abs().clamp(min=1)).max())
    last_place = torch.finfo(torch.bfloat16).eps
    yield Row(
        "kernel against its twin", f"{error:.1e}", f"<= {last_place:.1e}", error <= last_place
    )
    for name in ("Llama-3.1-8B", "Qwen3.6-27B"):
        for tokens in (8192, 32768):
            taken = kernel.measure(name, tokens, torch.bfloat16, "cuda")
            share = taken["copy"] / taken["Triton"]
            check = f"kernel, {name}, {tokens} tokens"
            yield Row(check, f"{share:.0%} of a copy's bandwidth", ">= 85%", share >= 0.85)
    torch.cuda.empty_cache()


def chain_row(
    kind: str,
    graphs: str,
    model: Path,
    oracle: Oracle,
    flags: list[str],
    spawn: server.Spawn | None,
) -> Row:
    """Send random edits to a tiny model, and hold each answer against Transformers."""
    dtype, check = "float16" if GPU else "float32", f"oracle chain, {kind}, graphs {graphs}"
    own = ["--model-path", model, "--dtype", dtype, "--scr-prefill-graphs", graphs]
    own += ["--scr-reuse", "all"]  # Most random edits are corrections.
    own += ["--max-total-tokens", 16384, "--max-running-requests", 4, "--mem-fraction-static", 0.6]
    session, editor = SessionOracle(oracle, TOLERANCES[dtype]), Editor(kind)
    prompt, worst, spliced, turns = editor.text(500), 0.0, 0, 20 if GPU else 6
    env = server.STRICT_MEMORY_CHECKS | server.state_dtype(dtype)
    try:
        with server.running([*own, *flags], env, spawn) as started:
            client = Client(started.url)
            for _ in range(turns):
                reply = client.generate(prompt, session_id="chain")
                worst = max(worst, session.error(prompt, reply))
                spliced += bool(reply.report.spans)
                prompt = editor.edit(prompt + reply.tokens, 500)
            info, log = client.info(), started.output()
    except FAILURES as error:
        return Row(check, last_words(error), "it runs", False)
    backend = info["prefill_attention_backend"] or info["attention_backend"]
    how = "replayed" if info["scr"]["replays_graphs"] else "eager"
    measured = f"{worst:.1e}; {spliced} of {turns} turns spliced, {how} on {backend}"
    passed = worst <= session.tolerance and spliced >= turns // 3 and "will not replay" not in log
    return Row(check, measured, f"<= {session.tolerance:.0e}", passed)


def chain_rows(folder: Path, flags: list[str], spawn: server.Spawn | None) -> list[Row]:
    chains = []
    for kind, family in FAMILIES.items():
        model = tiny.build(family, folder / family)
        for graphs in ("on", "off") if GPU and kind != "MLA" else ("off",):
            chains.append(partial(chain_row, kind, graphs, model, Oracle(model), flags, spawn))
    with ThreadPoolExecutor(len(chains) if GPU else 1) as pool:  # A start is mostly imports.
        return list(pool.map(lambda chain: chain(), chains))


def speed_rows(folder: Path, args: argparse.Namespace, spawn: server.Spawn | None) -> Iterator[Row]:
    def measure(words: str) -> comparison.Results:
        argv = [*words.split(), "--no-floor", "--url", url, "--out", str(folder / "speed")]
        return scr_vs_prefix.measure(scr_vs_prefix.parse_arguments(argv), stack, console)

    name = args.shape if GPU else "tiny"
    model = [shapes.write(name, folder / name), *shapes.FLAGS] if GPU else [folder / "llama"]
    size = "--repeats 3" if GPU else "--repeats 1 --scale 0.01 --reply-tokens 4"
    console = Console(stderr=True, markup=False, quiet=not sys.stderr.isatty())
    try:
        with ExitStack() as stack:
            flags = ["--model-path", *model, *args.server_flags]
            url = stack.enter_context(server.running(flags, spawn=spawn)).url
            single = measure(f"--workloads reference small {size}")
            busy = measure(f"--workloads agent --concurrency {8 if GPU else 2} {size} --repeats 1")
    except FAILURES as error:
        yield Row(f"speed, {name}", last_words(error), "it runs", False)
        return
    ratio = comparison.arm_ratio(single["reference"], "first_token_seconds", "prefix cache", "SCR")
    measured = f"first token {ratio:.1f}x sooner than the prefix cache's"
    yield Row(f"{name}, reference edit", measured, ">= 15x", ratio >= 15 if GPU else None)
    for edit, ratio in comparison.over_append(single).items():
        measured = f"first token in {ratio:.2f}x an append's time"
        yield Row(f"{name}, {edit}", measured, "<= 1.15x", ratio <= 1.15 if GPU else None)
    ratio = comparison.arm_ratio(busy["agent"], "requests_per_second", "SCR", "prefix cache")
    yield Row(f"{name}, editing agents", f"{ratio:.2f}x the prefix cache's throughput")


def last_words(error: Exception) -> str:
    """Return the error's end for the report, and print all of it to the terminal."""
    print(error, file=sys.stderr)
    lines = str(error).splitlines() or [repr(error)]
    return next((line for line in reversed(lines) if "Error" in line), lines[-1])[:300]


def report(rows: Sequence[Row]) -> str:
    versions = ", ".join(f"{n} {version(n)}" for n in ("sglang-scr", "sglang", "torch", "triton"))
    lines = [f"{results.hardware()}; {versions}", "", "| check | measured | wanted | result |"]
    lines.append("|---|---|---|---|")
    for row in rows:
        verdict = {True: "pass", False: "FAIL", None: "not judged"}[row.passed]
        cells = (row.check, row.measured.replace("|", "\\|"), row.wanted, verdict)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None, spawn: server.Spawn | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="qwen3-4b", help="for speed")
    parser.add_argument("--out", type=Path, default=Path("results/acceptance.md"))
    parser.add_argument("server_flags", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        rows = [*kernel_rows(), *chain_rows(Path(name), args.server_flags, spawn)]
        rows += speed_rows(Path(name), args, spawn)
    print(report(rows), end="")
    args.out.write_text(report(rows))
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
