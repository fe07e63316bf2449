"""Tasks with a right answer that an edit changes, and how much of it reuse lets through."""

import tomllib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scr.config import Settings
from scr.diff import common_prefix
from scr.replay.render import Renderer
from scrbench.client import Client, Reply
from scrbench.fidelity_tasks import Tasks, exchange, render

MIN_EFFECT = 0.5  # Nats. A share of less would be noise.
WORDINGS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


@dataclass(frozen=True, slots=True)
class Decision:
    """Two versions of a chat. Each field has one item for either."""

    kind: str
    chats: list[list[int]]
    questions: list[list[int]]  # The chat, the question, and the reply up to its answer.
    answers: list[int]  # The right one's first token.

    @property
    def edits(self) -> list[tuple[int, int]]:
        """Which version becomes which. A constraint is only ever deleted."""
        return [(0, 1)] if self.kind == "constraint" else [(0, 1), (1, 0)]


def decisions(renderer: Renderer, seed: int, *, tuning: bool) -> Iterator[Decision]:
    filler = Tasks(renderer, seed)
    for kind, wordings in WORDINGS.items():
        for wording in (each for each in wordings if each.get("tuning", False) == tuning):
            later = exchange(wording["later"]) if "later" in wording else []
            rest = [*filler.step(), *filler.step(), *later, *filler.step()]
            chats = [exchange(wording["states"].format(v)) + rest for v in wording["values"]]
            asks = {"role": "user", "content": wording["asks"]}
            lead = renderer.encode(wording["lead"]).tolist()
            answers = wording.get("answers", wording["values"])
            yield Decision(
                kind,
                [render(renderer, chat) for chat in chats],
                [render(renderer, [*chat, asks]) + lead for chat in chats],
                [int(renderer.encode(f" {answer}")[0]) for answer in answers],
            )


def measure(
    client: Client, decision: Decision, arms: Mapping[str, Mapping[str, Any]]
) -> Iterator[dict[str, dict[str, float]]]:
    """Per edit whose effect is large enough, by arm: its effect in nats, and the tokens computed.

    The effect is the change in the log odds of the new answer over the old one.
    """
    salts = [uuid.uuid4().hex for _ in decision.chats]

    def ask(version: int, **fields: Any) -> Reply:
        fields |= {"top_logprobs_num": 0, "token_ids_logprob": decision.answers}
        return client.generate(decision.questions[version], 1, **fields)

    def odds(reply: Reply, new: int) -> float:
        logprobs = [logprob for logprob, *_ in reply.meta["output_token_ids_logprobs"][0]]
        return float(logprobs[new] - logprobs[1 - new])

    exact = [ask(version, cache_salt=salt) for version, salt in enumerate(salts)]
    for old, new in decision.edits:
        before, prompt = odds(exact[old], new), decision.questions[new]
        if odds(exact[new], new) - before < MIN_EFFECT:
            continue
        edited = len(prompt) - common_prefix(np.array(decision.chats[old]), np.array(prompt))
        row = {}
        # Arms share the old chat's entries. What one computes exactly, the next finds in the
        # tree, so they come in the order of their windows.
        for arm, options in sorted(arms.items(), key=lambda arm: _window(arm[1])):
            reply = exact[new]
            if not options.get("exact"):
                fields = {"session_id": uuid.uuid4().hex, "cache_salt": salts[old]}
                client.timed(decision.chats[old], 1, **fields)
                reply = ask(new, scr=dict(options), **fields)
                client.post("/close_session", session_id=fields["session_id"])
            computed = edited - reply.report.reused_tokens
            row[arm] = {"effect": odds(reply, new) - before, "computed": computed}
        yield row


def _window(options: Mapping[str, Any]) -> int:
    """Unless it is set, a small change gets half."""
    return int(options.get("repair_tokens", Settings().repair_tokens // 2))
