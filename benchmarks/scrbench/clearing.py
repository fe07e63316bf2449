"""Play coding agents against a server, which may clear their old results or leave that to them."""

import statistics
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import orjson

from scr.context_edits import ClearToolUses
from scr.editing.dialects import PLACEHOLDER, Json, size_of
from scrbench.client import Client, RequestError
from scrbench.coding import Agent

_POLL_SECONDS = 0.5

View = Callable[[list[Json]], list[Json]]  # What a client sends of its messages.


class Turn(NamedTuple):
    text: str
    first_token_seconds: float
    prompt_tokens: int
    computed_tokens: int
    reply_tokens: int


class Batches:
    """Stock SGLang pays for each edit, so its client clears only once enough has gathered."""

    def __init__(self, edit: ClearToolUses, batch_tokens: int) -> None:
        self._edit, self._batch_tokens = edit, batch_tokens
        self._cleared: set[int] = set()

    def __call__(self, messages: list[Json]) -> list[Json]:
        results = [index for index, message in enumerate(messages) if message["role"] == "tool"]
        read = max((n for n, m in enumerate(messages) if m["role"] == "assistant"), default=0)
        old = results[: max(len(results) - self._edit.keep.value, 0)]
        due = {n for n in old if n < read and size_of(messages[n]) > len(PLACEHOLDER)}
        tokens = [message["content"].count(" ") for message in messages]
        gathered = sum(tokens[index] for index in due - self._cleared)
        if sum(tokens) > self._edit.trigger.value and gathered >= self._batch_tokens:
            self._cleared = due
        gone = self._cleared
        return [m | {"content": PLACEHOLDER} if n in gone else m for n, m in enumerate(messages)]


def play(client: Client, agents: list[Agent], view: Callable[[], View]) -> dict[str, float]:
    """Run all agents at once, from a cold cache, and return the arm's figures."""

    def run(agent: Agent) -> list[Turn]:
        turns, shown, session = [], view(), uuid.uuid4().hex
        for length in takewhile(lambda _: not done.is_set(), agent.requests()):
            fields = agent.steering(length) | {"session_id": session}
            turns.append(_ask(client, messages=shown(agent.messages), **fields))
            agent.replied(turns[-1].text)
        return turns

    client.flush()
    done, started = threading.Event(), time.perf_counter()
    with ThreadPoolExecutor(len(agents) + 1) as pool:
        used = pool.submit(_watch_memory, client, done)
        try:
            turns = [turn for own in pool.map(run, agents) for turn in own]
            seconds = time.perf_counter() - started
        finally:
            done.set()
    waits = [turn.first_token_seconds for turn in turns]
    return {
        "seconds": seconds,
        "requests": len(turns),
        "reply_tokens_per_second": sum(turn.reply_tokens for turn in turns) / seconds,
        "first_token_seconds": statistics.mean(waits),
        "first_token_seconds_p95": float(np.percentile(waits, 95)),
        "computed_tokens": sum(turn.computed_tokens for turn in turns),
        "mean_prompt_tokens": statistics.mean(turn.prompt_tokens for turn in turns),
        "mean_kv_tokens": statistics.mean(used.result()),
        "peak_kv_tokens": max(used.result()),
    }


def _watch_memory(client: Client, done: threading.Event) -> list[int]:
    """Return samples of the KV slots that running requests hold."""
    samples: list[int] = []
    while not samples or not done.wait(_POLL_SECONDS):
        loads = client.http.get("/v1/loads").raise_for_status().json()["loads"]
        samples.append(sum(load["num_used_tokens"] for load in loads))
    return samples


def _ask(client: Client, **fields: Any) -> Turn:
    fields |= {"model": "default", "stream": True}
    content = orjson.dumps(fields | {"stream_options": {"include_usage": True}})
    given: dict[str, Any] = {"content": content, "headers": {"Content-Type": "application/json"}}
    started, first, text, usage, line = time.perf_counter(), 0.0, "", None, ""
    with client.http.stream("POST", "/v1/chat/completions", **given) as response:
        for line in filter(None, response.iter_lines()):
            chunk = orjson.loads(line[6:]) if line.startswith("data: {") else {}
            if "error" in chunk:
                break
            first, usage = first or time.perf_counter(), chunk.get("usage") or usage
            text += "".join(own["delta"].get("content") or "" for own in chunk.get("choices", ()))
    if usage is None:
        raise RequestError(f"/v1/chat/completions: {response.status_code} {line[:500]}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    prompt = usage["prompt_tokens"]
    return Turn(text, first - started, prompt, prompt - cached, usage["completion_tokens"])
