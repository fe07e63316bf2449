"""Make the edits on which to measure what reuse does to a model's next tokens."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scr.replay.entry import Entry
from scr.replay.render import Renderer

CONTINUATION_TOKENS = 40
PLACEHOLDER = "[Output removed to save space.]"

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Case:
    turns: list[list[int]]  # One session. Only its last turn is measured.
    continuation: list[int]
    probe: slice | None = None  # The tokens of the continuation that state the task's fact.


_NAMES = [
    "Amber",
    "Birch",
    "Cedar",
    "Delta",
    "Ember",
    "Flint",
    "Garnet",
    "Heron",
    "Indigo",
    "Juniper",
    "Kestrel",
    "Larch",
]
_THINGS = [
    "pump",
    "valve",
    "boiler",
    "conveyor",
    "sensor",
    "crane",
    "filter",
    "generator",
    "mixer",
    "oven",
    "press",
    "fan",
]
_EVENTS = [
    "was inspected and showed no fault",
    "ran hot, so its load was lowered",
    "was cleaned and put back to work",
    "needs a new seal before next month",
    "stopped twice during the night shift",
    "passed its pressure test",
]


class Tasks:
    """The tasks are seeded chats about a plant's maintenance log."""

    def __init__(self, renderer: Renderer, seed: int) -> None:
        self._renderer = renderer
        self._random = random.Random(seed)

    def all(self) -> dict[str, Callable[[], Case]]:
        return {
            "needle": self.needle,
            "changed": self.changed_fact,
            "deleted": self.deleted_fact,
            "many": self.many,
            "chain": self.chain,
        }

    def needle(self) -> Case:
        """The fact is inside a span that moves."""
        code = self._code()
        rest = [self.step(), self.step(f"The code of the store room is {code}."), self.step()]
        return self._case([self.step(), *rest], [self.step(removed=True), *rest], code)

    def changed_fact(self) -> Case:
        """The fact changes, and the text after it was computed when it was otherwise."""
        code = self._code()
        rest = [self.step("That code opens the store room from today on."), self.step()]
        old, new = (exchange(f"The code of the store room is {c}.") for c in (self._code(), code))
        return self._case([old, *rest], [new, *rest], code)

    def deleted_fact(self) -> Case:
        """The probe is the deleted fact, so here a higher probability is a leak."""
        code = self._code()
        rest = [self.step("That code opens the store room from today on."), self.step()]
        secret = exchange(f"The code of the store room is {code}.")
        return self._case([secret, *rest], [self.step(removed=True), *rest], code)

    def many(self, edits: int = 16) -> Case:
        """A remark is dropped before every step, as a chat template drops old reasoning."""
        code = self._code()
        steps = [self.step() for _ in range(edits)]
        steps[edits // 2] = self.step(f"The code of the store room is {code}.")
        remarks = [exchange(f"{self._sentence()} {self._sentence()}") for _ in steps]
        return self._case([a + b for a, b in zip(remarks, steps, strict=True)], steps, code)

    def chain(self, edits: int = 50) -> Case:
        """A status note at the start is rewritten every turn, so the rest outlives them all."""
        code = self._code()
        rest = [self.step(), self.step(f"The code of the store room is {code}."), self.step()]
        states = [[exchange(f"Status: {self._sentence()}"), *rest] for _ in range(edits + 1)]
        last = self._case(states[-2], states[-1], code)
        earlier = [render(self._renderer, _flat(state)) for state in states[:-2]]
        return Case(earlier + last.turns, last.continuation, last.probe)

    def _case(self, old: list[Messages], new: list[Messages], code: str) -> Case:
        question = {"role": "user", "content": "What is the code of the store room?"}
        turns = [_flat(old), [*_flat(new), question]]
        lead, fact, rest = (
            self._renderer.encode(text).tolist()
            for text in ("The code of the store room is", f" {code}", f". {self._sentence()}")
        )
        prompts = [render(self._renderer, messages) for messages in turns]
        return Case(prompts, lead + fact + rest, slice(len(lead), len(lead) + len(fact)))

    def step(self, fact: str = "", removed: bool = False) -> Messages:
        lines = [self._sentence() for _ in range(5)]
        lines.insert(3, fact)
        return exchange(PLACEHOLDER if removed else " ".join(filter(None, lines)))

    def remarks(self, count: int, seed: str | None = None) -> str:
        """With a `seed`, they do not depend on what was drawn before."""
        own = random.Random(seed) if seed else None
        return " ".join(self._sentence(own) for _ in range(count))

    def _sentence(self, source: random.Random | None = None) -> str:
        pick = (source or self._random).choice
        return f"The {pick(_THINGS)} in hall {pick(_NAMES)} {pick(_EVENTS)}."

    def _code(self) -> str:
        return str(self._random.randrange(1000, 10000))


def exchange(text: str) -> Messages:
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}]


def _flat(steps: list[Messages]) -> Messages:
    return [message for step in steps for message in step]


def render(renderer: Renderer, messages: Messages) -> list[int]:
    return list(renderer.prompt(Entry(0, {"messages": messages}, None)).tolist())
