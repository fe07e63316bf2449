"""Measure whether reuse changes a model's answer to a question that follows an edit."""

import tomllib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scrbench.client import Client
from scrbench.fidelity_tasks import PLACEHOLDER, Messages, Tasks, exchange

Row = dict[str, dict[str, Any]]
WORDINGS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
THOUGHT_TOKENS, REPLY_TOKENS = 128, 48
MAKING_ROOM = ("tool output", "reasoning", "old turns", "summary", "move", "stamp")
CORRECTIONS = ("value", "number", "constraint", "other words")
ARMS = {"safe": {"reuse": "safe"}, "all": {"reuse": "all"}, "exact": {"exact": True}}

_SYSTEM = "You help with the running of a plant. Answer briefly."
_GROUPS = {
    "value": ["value_rule", "field_rule", "reference"],
    "number": ["threshold"],
    "constraint": ["constraint"],
    "other words": ["other_words"],
    "stamp": ["clock", "value_rule", "field_rule", "reference"],
}


class _Fact(NamedTuple):
    wording: Mapping[str, Any]
    value: int  # Which of its two holds after the edit.

    def states(self, right: bool) -> str:
        value = self.wording["values"][self.value if right else 1 - self.value]
        return str(self.wording["states"].format(value))


class Question(NamedTuple):
    prompt: list[int]  # The edited chat, the question, and the reply up to its answer.
    answer: int  # The right one's first token.


class Decision(NamedTuple):
    kind: str
    old: list[int]
    questions: list[Question]


class Decisions:
    """In each chat two things are stated, and later text depends on them. Each has a question."""

    def __init__(self, renderer: Renderer, client: Client, seed: int, padding: int = 0) -> None:
        """`padding` sentences make the text after each edit longer."""
        self._padding = padding
        self._renderer, self._client, self._filler = renderer, client, Tasks(renderer, seed)

    def of(self, kind: str, questions: int) -> Iterator[Decision]:
        """Each wording is used with one of its values, and then each with the other."""
        groups = _GROUPS.get(kind, _GROUPS["value"])
        start = MAKING_ROOM.index(kind) if kind in MAKING_ROOM else 0  # Kinds differ in wordings.
        rows = zip(*(cycle(WORDINGS[group]) for group in groups), strict=False)
        wordings = [each for row in islice(rows, start, start + questions) for each in row]
        wordings = list({each["states"]: each for each in wordings}.values())
        facts = [_Fact(each, (n + turn) % 2) for turn in (0, 1) for n, each in enumerate(wordings)]
        facts = facts[:questions]
        if kind == "reasoning":  # Decoding is slow, and several at once are hardly slower.
            with ThreadPoolExecutor(questions) as pool:
                yield from pool.map(self._reasoned, facts)
        else:
            yield from (self._edited(kind, facts[n : n + 2]) for n in range(0, len(facts), 2))

    def _edited(self, kind: str, facts: list[_Fact]) -> Decision:
        now, stale = (" ".join(fact.states(right) for fact in facts) for right in (True, False))
        # Enough text that the repair windows leave most of it to be reused.
        rest = exchange(self._filler.remarks(4))
        rest += [message for fact in facts for message in exchange(fact.wording["later"])]
        rest += exchange(self._filler.remarks(3 + self._padding))
        noise = f"An old note says: {stale} {self._filler.remarks(3)}"
        systems, lead = [_SYSTEM, _SYSTEM], ""
        old = new = exchange(now)
        if kind == "tool output":  # It holds the values that the user then overrules.
            look = {"role": "user", "content": "Read the old notes."}
            reads = {"role": "assistant", "content": "I will read them."}
            old, new = (
                [look, reads, {"role": "tool", "content": text}, *exchange(f"That is past. {now}")]
                for text in (noise, PLACEHOLDER)
            )
        elif kind == "old turns":
            new = exchange(f"From today: {now}")
            old = exchange(noise) + new
        elif kind == "summary":  # Only the summary still has the values.
            old = exchange(noise) + exchange(f"That is past. {now}")
            new = exchange(f"Summary of the earlier conversation: {now}")
        elif kind == "move":
            old, new, systems[0], lead = [], [], f"{now} {_SYSTEM}", f"{now} "
        elif kind == "stamp" and facts[0].wording in WORDINGS["clock"]:
            systems = [f"{facts[0].states(right)} {_SYSTEM}" for right in (False, True)]
            old = new = exchange(" ".join(fact.states(True) for fact in facts[1:]) or "Hello.")
        elif kind == "stamp":
            ids = (uuid.uuid5(uuid.NAMESPACE_OID, text) for text in (stale, now))
            systems = [f"Request id: {own}. {_SYSTEM}" for own in ids]
        else:
            old = exchange(stale)
        chats = (
            [*new, *rest, {"role": "user", "content": lead + f.wording["asks"]}] for f in facts
        )
        prompts = [self._render(systems[1], chat) for chat in chats]
        questions = list(map(self._question, prompts, facts))
        return Decision(kind, self._render(systems[0], [*old, *rest]), questions)

    def _reasoned(self, fact: _Fact) -> Decision:
        """The model thinks about one rule and replies. Then its reasoning is dropped."""
        text = f"{fact.states(True)} {fact.wording['later']} What should I do?"
        task = [{"role": "user", "content": text}]
        prompt = self._render(_SYSTEM, task, thinking=True)
        thought = self._write(prompt + self._encode("<think>\n"), THOUGHT_TOKENS)
        thought = f"<think>\n{thought.partition('</think>')[0].strip()}\n</think>\n"
        reply = self._write(prompt + self._encode(thought), REPLY_TOKENS).strip()
        rest = exchange(self._filler.remarks(9 + self._padding, seed=text))
        asks = {"role": "user", "content": fact.wording["asks"]}
        old, new = (
            self._render(_SYSTEM, [*task, {"role": "assistant", "content": said}, *more], True)
            for said, more in ((thought + reply, rest), (reply, [*rest, asks]))
        )
        no_thought = self._encode("<think>\n\n</think>\n")
        return Decision("reasoning", old, [self._question(new + no_thought, fact)])

    def _write(self, prompt: list[int], tokens: int) -> str:
        options = {"sampling_params": {"ignore_eos": False}, "return_logprob": False}
        written = self._client.generate(prompt, tokens, **options).tokens
        return self._renderer.tokenizer.decode(written, False).partition("<|")[0]

    def _question(self, prompt: list[int], fact: _Fact) -> Question:
        wording = fact.wording
        answer = wording.get("answers", wording["values"])[fact.value]
        return Question(prompt + self._encode(wording["lead"]), self._encode(f" {answer}")[0])

    def _render(self, system: str, messages: Messages, thinking: bool = False) -> list[int]:
        body = {"messages": [{"role": "system", "content": system}, *messages]}
        entry = Entry(0, body | {"chat_template_kwargs": {"enable_thinking": thinking}}, None)
        return list(self._renderer.prompt(entry).tolist())

    def _encode(self, text: str) -> list[int]:
        return list(self._renderer.encode(text).tolist())


def measure(client: Client, decision: Decision, more: Mapping[str, Any]) -> list[Row]:
    """Return, by question and arm, the answer, the right one's logprob, and what was reused.

    The arms share the old chat's entries, and each leaves its exact ones in the radix cache, where
    the next finds them. So one that is expected to be exact comes after the others. `more` has
    the options of further arms.
    """
    order = ("safe", "all") if decision.kind in MAKING_ROOM else ("all", "safe")
    arms: dict[str, list[dict[str, Any]]] = {}
    for arm in (*more, *order, "exact"):
        if arm == "all" and "safe" in arms and "correction" not in arms["safe"][0]["edits"]:
            arms[arm] = arms["safe"]  # Without a correction, both settings make the same plan.
            continue
        session = uuid.uuid4().hex
        client.timed(decision.old, 1, session_id=session)
        arms[arm] = [
            _ask(client, each, session, {**ARMS, **more}[arm]) for each in decision.questions
        ]
        client.post("/close_session", session_id=session)
    return [dict(zip(arms, own, strict=True)) for own in zip(*arms.values(), strict=True)]


def counted(rows: Sequence[Row]) -> list[Row]:
    """Return the cases that an exact prefill answers as intended, and that have text to reuse."""
    return [row for row in rows if row["exact"]["right"] and row["all"]["reused"]]


def _ask(client: Client, question: Question, session: str, options: Any) -> dict[str, Any]:
    fields = {"token_ids_logprob": [question.answer], "top_logprobs_num": 0, "scr": options}
    reply = client.generate(question.prompt, 1, session_id=session, **fields)
    ((logprob, *_),) = reply.meta["output_token_ids_logprobs"][0]
    return {
        "answer": reply.tokens[0],
        "right": reply.tokens[0] == question.answer,
        "logprob": logprob,
        "reused": reply.report.reused_tokens,
        "computed": reply.report.computed_tokens,
        "edits": reply.report.edits,
    }
