"""An arm is a way to serve a script. Each has its own `cache_salt`, so none warms another."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from scr.diff import common_prefix
from scrbench.client import Client, Reply
from scrbench.edits import Editor
from scrbench.workloads import Script


@dataclass(frozen=True, slots=True)
class Run:
    """A run is one repetition of a workload on one arm."""

    replies: list[list[Reply]]  # By script, then by turn.
    seconds: float


class Arm(Protocol):
    name: str

    def run(self, scripts: list[Script], new_tokens: int, concurrency: int) -> Run: ...


def in_parallel(count: int, concurrency: int, play: Callable[[int], list[Reply]]) -> Run:
    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        replies = list(pool.map(play, range(count)))
    return Run(replies, time.perf_counter() - started)


class PrefixCache:
    """This arm sends no session id, so SGLang's radix cache alone serves it."""

    name = "prefix cache"

    def __init__(self, client: Client) -> None:
        self._client = client

    def run(self, scripts: list[Script], new_tokens: int, concurrency: int) -> Run:
        salt = uuid.uuid4().hex
        for script in scripts:
            # Of the earlier prompt, this is all that a prefix cache can use.
            old, new = (np.array(p, dtype=np.int64) for p in (script.before, script.turns[0]))
            if usable := script.before[: common_prefix(old, new)]:
                self._client.timed(usable, 1, cache_salt=salt)

        def play(index: int) -> list[Reply]:
            turns = scripts[index].turns
            return [self._client.timed(turn, new_tokens, cache_salt=salt) for turn in turns]

        return in_parallel(len(scripts), concurrency, play)


class Scr:
    name = "SCR"

    def __init__(self, client: Client) -> None:
        self._client = client
        self._salt = uuid.uuid4().hex
        self.last: Run | None = None

    def run(self, scripts: list[Script], new_tokens: int, concurrency: int) -> Run:
        # Earlier prompts may come from the tree, to save time. A trace must start cold.
        salt = self._salt if scripts[0].before else uuid.uuid4().hex
        fields: list[dict[str, Any]] = [{"session_id": uuid.uuid4().hex} for _ in scripts]
        for script, own in zip(scripts, fields, strict=True):
            own |= {"cache_salt": salt, "scr": {"reuse": "all"} if script.corrects else {}}
            if script.before:
                self._client.timed(script.before, 1, **own)

        def play(index: int) -> list[Reply]:
            turns = scripts[index].turns
            return [self._client.timed(turn, new_tokens, **fields[index]) for turn in turns]

        self.last = in_parallel(len(scripts), concurrency, play)
        for own in fields:
            self._client.post("/close_session", session_id=own["session_id"])
        return self.last


class Floor:
    """This arm sends plain prefix hits as long as SCR's last prompts, which compute as much."""

    name = "floor"

    def __init__(self, client: Client, scr: Scr) -> None:
        self._client, self._scr = client, scr
        self._salt = uuid.uuid4().hex
        self._fresh = Editor("floor")

    def run(self, scripts: list[Script], new_tokens: int, concurrency: int) -> Run:
        assert self._scr.last is not None
        reports = [[reply.report for reply in replies] for replies in self._scr.last.replies]
        cached = max(r.prompt_tokens - r.computed_tokens for own in reports for r in own)
        shared = Editor("cached").text(cached + 1)
        self._client.timed(shared, 1, cache_salt=self._salt)
        prompts = [
            [
                shared[: r.prompt_tokens - r.computed_tokens] + self._fresh.text(r.computed_tokens)
                for r in own
            ]
            for own in reports
        ]

        def play(index: int) -> list[Reply]:
            return [
                self._client.timed(p, new_tokens, cache_salt=self._salt) for p in prompts[index]
            ]

        return in_parallel(len(scripts), concurrency, play)
