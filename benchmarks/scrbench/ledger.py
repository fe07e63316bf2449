"""This is a seeded ledger task, with a script that can stand in for the agent's model."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

TASK = (
    "Keep a ledger. Every account starts at 0. You will get batches of updates, one `ACCOUNT "
    "AMOUNT` per line: answer each with the word OK, and run no command. Then you will be asked "
    "for balances: answer with the number alone."
)
_ACCOUNTS = ("amber", "birch", "cedar", "delta", "ember", "flint", "garnet", "heron")


@dataclass(frozen=True, slots=True)
class Ledger:
    batches: list[str]
    questions: dict[str, int]

    @classmethod
    def seeded(cls, seed: int, batches: int, updates: int) -> "Ledger":
        rng, balances, texts = random.Random(seed), Counter[str](), []
        for number in range(batches):
            lines = [f"Batch {number}:"]
            for _ in range(updates):
                account, amount = rng.choice(_ACCOUNTS), rng.randint(-99, 99)
                balances[account] += amount
                lines.append(f"{account} {amount:+}")
            texts.append("\n".join(lines))
        asked = rng.sample(_ACCOUNTS, 3)
        return cls(texts, {f"What is the balance of {name}?": balances[name] for name in asked})


def bash(command: str, **fields: Any) -> Json:
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call-{len(command)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def scripted_reply(body: Json) -> Json:
    """It sums the archive with awk, so a right answer shows that no batch was lost."""
    system, last = body["messages"][0]["content"], body["messages"][-1]
    if "tools" not in body:
        note = {"rules": ["Answer each batch with OK."], "state": "Earlier batches are archived."}
        return {"role": "assistant", "content": json.dumps(note)}
    if total := re.search(r"^total (-?\d+)", last["content"], re.MULTILINE):
        return {"role": "assistant", "content": total[1]}
    if asked := re.search(r"balance of (\w+)", last["content"]):
        program = f'$1 == "{asked[1]}" {{ sum += $2 }} END {{ print "total", sum + 0 }}'
        return bash(f"awk '{program}' $ARCHIVE/input-*")
    if last["role"] == "user" and "[Context:" in last["content"] and "your job" in system:
        return bash("tail -n 3 $CONTEXT | grep -v tool_call > /tmp/c; cat /tmp/c > $CONTEXT")
    thought = f"I read {last['content'][:40]!r}, and I only have to confirm that it arrived."
    return {"role": "assistant", "content": f"<think>{thought}</think>OK"}


def scripted(endpoint: Callable[[Json], Json]) -> Callable[[Json], Json]:
    """The endpoint prefills every request, and the script writes the reply."""

    def complete(body: Json) -> Json:
        response = endpoint({**body, "max_tokens": 1})
        return {**response, "choices": [{"message": scripted_reply(body)}]}

    return complete
