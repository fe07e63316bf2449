"""Edits before a question with a right answer, and whether reuse changes what the model says."""

import tomllib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scrbench.client import Client, Reply
from scrbench.fidelity_tasks import PLACEHOLDER, Messages, Tasks, exchange

Wording = Mapping[str, Any]
WORDINGS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
THOUGHT_TOKENS, REPLY_TOKENS = 160, 64
MAKING_ROOM = ("tool output", "reasoning", "old turns", "summary", "move", "stamp")
CORRECTIONS = ("value", "number", "constraint")
ARMS = {"safe": {"reuse": "safe"}, "all": {"reuse": "all"}, "exact": {"exact": True}}

_SYSTEM = "You help with the running of a plant. Answer briefly."


@dataclass(frozen=True, slots=True)
class Decision:
    kind: str
    old: list[int]
    new: list[int]  # The edited chat, the question, and the reply up to its answer.
    answer: int  # The right one's first token.


class Decisions:
    """In each chat something is stated, later text may depend on it, and a question ends it."""

    def __init__(self, renderer: Renderer, client: Client, seed: int) -> None:
        self._renderer, self._client, self._filler = renderer, client, Tasks(renderer, seed)

    def of(self, kind: str, count: int) -> Iterator[Decision]:
        """Each wording is used with its first value, and then each with its second."""
        groups = {
            "value": ["value_rule", "field_rule", "reference"],
            "number": ["threshold"],
            "constraint": ["constraint"],
            "stamp": ["clock", "value_rule", "field_rule"],
        }.get(kind, ["value_rule", "field_rule", "reference"])
        start = MAKING_ROOM.index(kind) if kind in MAKING_ROOM and kind != "stamp" else 0
        rows = zip(*(cycle(WORDINGS[group]) for group in groups), strict=False)
        wordings = [each for row in islice(rows, start, start + count) for each in row]
        wordings = list({each["states"]: each for each in wordings}.values())
        picked = [(each, (n + turn) % 2) for turn in (0, 1) for n, each in enumerate(wordings)]
        if kind == "reasoning":  # Decoding is slow, and several at once are hardly slower.
            with ThreadPoolExecutor(count) as pool:
                yield from pool.map(lambda each: self._reasoned(*each), picked[:count])
        else:
            yield from (self._edited(kind, *each) for each in picked[:count])

    def _edited(self, kind: str, wording: Wording, right: int) -> Decision:
        now, stale = (wording["states"].format(wording["values"][n]) for n in (right, 1 - right))
        # Enough text that the repair windows leave most of it to be reused.
        rest = [*exchange(self._filler.remarks(6)), *exchange(wording["later"])]
        rest += exchange(self._filler.remarks(5))
        noise = f"An old note says: {stale} {self._filler.remarks(4)}"
        systems, asks = [_SYSTEM, _SYSTEM], wording["asks"]
        old = new = exchange(now)
        if kind == "tool output":  # It holds the value that the user then overrules.
            look = {"role": "user", "content": "Read the old notes."}
            reads = {"role": "assistant", "content": "I will read them."}
            old, new = (
                [look, reads, {"role": "tool", "content": text}, *exchange(f"That is past. {now}")]
                for text in (noise, PLACEHOLDER)
            )
        elif kind == "old turns":
            old, new = (
                exchange(noise) + exchange(f"From today: {now}"),
                exchange(f"From today: {now}"),
            )
        elif kind == "summary":  # Only the summary still has the value.
            old = exchange(noise) + exchange(f"That is past. {now}")
            new = exchange(f"Summary of the earlier conversation: {now}")
        elif kind == "move":
            old, new, systems[0], asks = [], [], f"{now} {_SYSTEM}", f"{now} {asks}"
        elif kind == "stamp" and wording in WORDINGS["clock"]:
            old, new, systems = [], [], [f"{own} {_SYSTEM}" for own in (stale, now)]
        elif kind == "stamp":
            systems = [
                f"Request id: {uuid.uuid5(uuid.NAMESPACE_OID, own)}. {_SYSTEM}"
                for own in (stale, now)
            ]
        else:
            old = exchange(stale)
        question = [*new, *rest, {"role": "user", "content": asks}]
        prompts = self._render(systems[0], [*old, *rest]), self._render(systems[1], question)
        return self._decision(kind, *prompts, wording, right)

    def _reasoned(self, wording: Wording, right: int) -> Decision:
        """The model thinks about the rule and replies. Then its reasoning is dropped."""
        now = wording["states"].format(wording["values"][right])
        task = [{"role": "user", "content": f"{now} {wording['later']} What should I do?"}]
        prompt = self._render(_SYSTEM, task, thinking=True)
        thought = self._write(prompt + self._encode("<think>\n"), THOUGHT_TOKENS)
        thought = f"<think>\n{thought.partition('</think>')[0].strip()}\n</think>\n"
        reply = self._write(prompt + self._encode(thought), REPLY_TOKENS).strip()
        rest = exchange(self._filler.remarks(9, seed=now))
        asks = {"role": "user", "content": wording["asks"]}
        old, new = (
            self._render(_SYSTEM, [*task, {"role": "assistant", "content": text}, *more], True)
            for text, more in ((thought + reply, rest), (reply, [*rest, asks]))
        )
        no_thought = self._encode("<think>\n\n</think>\n")
        return self._decision("reasoning", old, new + no_thought, wording, right)

    def _write(self, prompt: list[int], tokens: int) -> str:
        options = {"sampling_params": {"ignore_eos": False}, "return_logprob": False}
        written = self._client.generate(prompt, tokens, **options).tokens
        return self._renderer.tokenizer.decode(written, False).partition("<|")[0]

    def _decision(
        self, kind: str, old: list[int], new: list[int], wording: Wording, right: int
    ) -> Decision:
        answer = wording.get("answers", wording["values"])[right]
        return Decision(
            kind, old, new + self._encode(wording["lead"]), self._encode(f" {answer}")[0]
        )

    def _render(self, system: str, messages: Messages, thinking: bool = False) -> list[int]:
        body = {"messages": [{"role": "system", "content": system}, *messages]}
        entry = Entry(0, body | {"chat_template_kwargs": {"enable_thinking": thinking}}, None)
        return list(self._renderer.prompt(entry).tolist())

    def _encode(self, text: str) -> list[int]:
        return list(self._renderer.encode(text).tolist())


def measure(client: Client, decision: Decision) -> dict[str, dict[str, Any]]:
    """By arm: its answer, the right one's logprob, and what it reused.

    The arms share the old chat's entries, and each leaves its exact ones in the radix cache, where
    the next finds them. So one that is expected to be exact comes after the others.
    """
    row, order = {}, ("safe", "all") if decision.kind in MAKING_ROOM else ("all", "safe")
    for arm in (*order, "exact"):
        session = uuid.uuid4().hex
        client.timed(decision.old, 1, session_id=session)
        fields = {"token_ids_logprob": [decision.answer], "top_logprobs_num": 0}
        reply = client.generate(decision.new, 1, session_id=session, scr=ARMS[arm], **fields)
        client.post("/close_session", session_id=session)
        row[arm] = _outcome(reply) | {"right": reply.tokens[0] == decision.answer}
    return row


def counted(rows: Sequence[dict[str, dict[str, Any]]]) -> list[dict[str, dict[str, Any]]]:
    """The cases that an exact prefill answers as intended, and in which there is text to reuse."""
    return [row for row in rows if row["exact"]["right"] and row["all"]["reused"]]


def _outcome(reply: Reply) -> dict[str, Any]:
    ((logprob, *_),) = reply.meta["output_token_ids_logprobs"][0]
    report = reply.report
    return {
        "answer": reply.tokens[0],
        "logprob": logprob,
        "reused": report.reused_tokens,
        "edits": report.edits,
    }
