"""Measure what context editing adds to a request's time in the HTTP process.

A stock and a patched server take turns. Their schedulers queue nothing, so each request does all
of its work in the HTTP process and is then refused.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import orjson
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from scr.editing.dialects import Json
from scrbench import coding, results, server, shapes

_CLEAR = {"type": "clear_tool_uses_20250919"}
_NEVER = _CLEAR | {"trigger": {"type": "input_tokens", "value": 1 << 20}}
CASES: dict[str, Json] = {
    "no edits": {},
    "under the trigger": {"scr": {"context_edits": [_NEVER]}},
    "clearing": {"scr": {"context_edits": "auto"}},
    "truncation": {"truncation": "auto"},
}
ROUTES = ("chat/completions", "messages", "responses")


def conversation(words: coding.Words, name: str, tokens: int, count: int) -> list[Json]:
    """Three quarters of it are tool results."""
    steps = count // 2 - 1
    reply, result = tokens // steps // 4, 3 * tokens // steps // 4
    shape = [("user", 50, 0), *[("assistant", reply, 0), ("tool", result, 0)] * steps]
    agent = coding.Agent(coding.Shape.model_validate({"messages": shape}), words, name)
    for length in agent.requests():
        agent.replied(agent.text(length))
    return agent.messages


def body(route: str, messages: list[Json]) -> Json:
    if route == "chat/completions":
        return {"messages": messages, "max_tokens": 1}
    blocks: list[Json] = []
    items: list[Json] = []
    for message in messages:
        role, text, call = message["role"], message["content"], message.get("tool_call_id")
        if role == "tool":
            result = {"type": "tool_result", "tool_use_id": call, "content": text}
            blocks.append({"role": "user", "content": [result]})
            items.append({"type": "function_call_output", "call_id": call, "output": text})
            continue
        blocks.append({"role": role, "content": [{"type": "text", "text": text}]})
        items.append({"role": role, "content": text})
        for each in message.get("tool_calls", ()):
            use = {"type": "tool_use", "id": each["id"], "name": "bash", "input": {}}
            blocks[-1]["content"].append(use)
            items.append({"type": "function_call", "call_id": each["id"], **each["function"]})
    return {"messages": blocks, "max_tokens": 1} if route == "messages" else {"input": items}


def timed(running: server.Server, http: httpx.Client, route: str, fields: Json) -> list[float]:
    """Return the seconds until the refusal, and the HTTP process's seconds on all its threads."""
    process, content = psutil.Process(running.pid), orjson.dumps(fields)
    cpu, started = sum(process.cpu_times()[:2]), time.perf_counter()
    response = http.post(f"{running.url}/v1/{route}", content=content)
    if "queue is full" not in response.text and response.status_code != 503:
        raise RuntimeError(f"{route}: {response.status_code} {response.text[:300]}")
    return [time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--messages", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("results/editing_cost.json"))
    args = parser.parse_args()
    rows = []
    with ExitStack() as stack:
        model = coding.write_model(
            "small", Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        words, room = coding.Words(model), 5 * args.tokens // 4
        flags = ["--model-path", model, *shapes.FLAGS, "--served-model-name", "m"]
        flags += ["--max-queued-requests", 0, "--skip-server-warmup"]
        flags += ["--max-total-tokens", room, "--context-length", room]
        both = [
            stack.enter_context(server.running([*flags, *own])) for own in (["--scr-disable"], [])
        ]
        headers = {"Content-Type": "application/json"}
        http = stack.enter_context(httpx.Client(headers=headers, timeout=600, trust_env=False))
        for running in both:  # SGLang does this after its warm-up.
            http.post(f"{running.url}/freeze_gc").raise_for_status()
        for route, case in ((route, case) for route in ROUTES for case in CASES):
            if case == "truncation" and route != "responses":
                continue
            times: dict[str, list[list[list[float]]]] = {"first": [[], []], "next": [[], []]}
            for repeat in range(args.repeats):
                name = f"{route} {case} {repeat}"
                messages = conversation(words, name, args.tokens, args.messages)
                for turn, own in (("first", messages[:-2]), ("next", messages)):
                    plain = body(route, own) | {"model": "m", "session_id": name}
                    tight = {"max_output_tokens": args.tokens // 3} if case == "truncation" else {}
                    for side, fields in enumerate((plain, plain | CASES[case] | tight)):
                        times[turn][side].append(timed(both[side], http, route, fields))
            rows += [{"route": route, "case": case, "turn": t, **_ratios(*times[t])} for t in times]
    table = Table("route", "case", "turn", "stock, ms", "time", "CPU time", box=box.SIMPLE_HEAD)
    for row in rows:
        shares = (f"{row[name]:.2f}x" for name in ("time", "cpu_time"))
        table.add_row(row["route"], row["case"], row["turn"], f"{row['stock_ms']:.0f}", *shares)
    Console().print(table)
    results.write(args.out, hardware=results.hardware(), results=rows)


def _ratios(stock: list[list[float]], ours: list[list[float]]) -> Json:
    """CPU time is counted in ticks, so it is summed, where the time is a median."""
    times = [own[0] / theirs[0] for theirs, own in zip(stock, ours, strict=True)]
    return {
        "stock_ms": 1000 * results.spread([seconds for seconds, _ in stock])["median"],
        "time": results.spread(times)["median"],
        "cpu_time": sum(cpu for _, cpu in ours) / sum(cpu for _, cpu in stock),
    }


if __name__ == "__main__":
    main()
