"""Fold a stream of batches into one state, with an update script that the model writes.

A batch is archived first, and `fold.json` is then replaced whole. Both are outside the context's
versions, so no edit, rollback or kill can lose a batch or count one twice.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from scr.agent.archive import Archive, Item
from scr.agent.context import Message, input_number
from scr.agent.files import write
from scr.agent.sandbox import Sandbox
from scr.config import InvalidInputError

_ATTEMPTS, _SAMPLE_LINES = 3, 6
_REQUEST = """Write a Python script that keeps the state for this task. It has two functions:
update(state, line) applies one line of a batch to the dict state, and ends with `return True`.
test() calls update on two or three lines, from an empty dict, and asserts the state.
Answer with the script alone, in one code block, without comments."""
_STATE = (
    "[The script in $FOLD has folded {batches} batches. To replace it, write $DESK/update.py. "
    "The state is now:]\n{state}"
)


class Batch(NamedTuple):
    text: str
    source: str = ""  # If there is one, it names this batch alone.


@dataclass(frozen=True, slots=True)
class Folded:
    """`state` is what `script` makes of the first `batches` batches."""

    script: str = ""
    state: dict[str, Any] = field(default_factory=dict)
    batches: int = 0


class Fold:
    def __init__(self, folder: Path, archive: Archive) -> None:
        self._folder, self._archive, self._file = folder, archive, folder / "fold.json"
        self.done = (
            Folded(**json.loads(self._file.read_bytes())) if self._file.exists() else Folded()
        )
        self.problem = ""  # Why the first waiting batch is not folded.
        self._archive_incoming()

    def new_among(self, batches: Iterable[Batch]) -> list[Batch]:
        """Return the batches but for those whose source was added before."""
        known = {item.source: item.id for item in self._archive.items("batch") if item.source}
        new = []
        for batch in batches:
            if batch.source not in known:
                new.append(batch)
            elif _lines(self._archive.read(known[batch.source])) != _lines(batch.text):
                raise InvalidInputError(
                    f"{batch.source} came before with other lines: give a new batch a new name"
                )
        return new

    def add(self, batches: Sequence[Batch]) -> None:
        write_incoming(self._folder, batches, len(self._archive.items("batch")))
        self._archive_incoming()

    def _archive_incoming(self) -> None:
        if (file := self._folder / "incoming.json").exists():
            incoming = json.loads(file.read_bytes())
            archived = len(self._archive.items("batch")) - incoming["after"]
            for text, source in incoming["batches"][archived:]:
                self._archive.add("batch", text, source)
            file.unlink()

    def waiting(self) -> list[Item]:
        return self._archive.items("batch")[self.done.batches :]

    def catch_up(self, sandbox: Sandbox, task: str, ask: Callable[[str, str], str]) -> None:
        """Fold the waiting batches. Where the script fails, the model is asked for another."""
        script = self.done.script
        if self.waiting() and script:
            self.problem = self._run(script, self.done, sandbox)
        for _ in range(_ATTEMPTS):
            if not (waiting := self.waiting()):
                return
            sample = _lines(self._archive.read(waiting[0].id))[:_SAMPLE_LINES]
            text = "\n".join([f"Task: {task}", "Lines of a batch:", *(s[:300] for s in sample)])
            if script:
                text += f"\nThis script was refused, since {self.problem}:\n```\n{script}\n```"
            answer = ask(_REQUEST, text).rpartition("</think>")[2]
            block = re.search(r"^```\w*\n(.*?)^```", answer, re.DOTALL | re.MULTILINE)
            script = (block[1] if block else answer).strip()
            self.problem = self.replace(script, sandbox)

    def replace(self, script: str, sandbox: Sandbox) -> str:
        """Fold all batches again with another script. Return what is wrong with it, if anything."""
        return self._run(script, Folded(), sandbox)

    def _run(self, script: str, start: Folded, sandbox: Sandbox) -> str:
        items = self._archive.items("batch")[start.batches :]
        batches = [_lines(self._archive.read(item.id)) for item in items]
        given = json.dumps({"script": script, "state": start.state, "batches": batches})
        output = sandbox.python(Path(__file__).with_name("fold_driver.py").read_text(), given)
        result = None
        with suppress(ValueError, RecursionError):
            result = json.loads(output.rstrip().rpartition("\n")[2])
        match result:
            case {"folded": int(count), "state": dict(state), "problem": str(problem)}:
                reached = start.batches + count
                # A script that gets less far than the last one would bring batches back.
                if reached > self.done.batches or (reached == self.done.batches and not problem):
                    done = Folded(script, state, reached)
                    write(self._folder, self._file, json.dumps(asdict(done)))
                    self.done = done
                return problem[:500]
        return f"it did not finish: {output.strip()[-200:]}"

    def added_to(self, history: list[Message], cut: Callable[[str], str]) -> list[Message]:
        """Return the history of a request, which has the state and each waiting batch in full.

        They stand before the first input after the last batch, so later requests only append.
        """
        if not (batches := self._archive.items("batch")):
            return history
        parts = []
        if self.done.batches:
            state = cut(json.dumps(self.done.state, ensure_ascii=False))
            parts.append(_STATE.format(batches=self.done.batches, state=state))
        if waiting := batches[self.done.batches :]:
            parts.append(f"[Not in the state, since {self.problem or 'no script has run'}]")
            parts += [f"[{item.id}]\n{self._archive.read(item.id)}" for item in waiting]
        inputs = {i: number for i, m in enumerate(history) if (number := input_number(m))}
        later = (index for index, number in inputs.items() if number > batches[-1].number)
        at = next(later, max(inputs, default=0))
        return [*history[:at], {"role": "user", "content": "\n".join(parts)}, *history[at:]]


def write_incoming(folder: Path, batches: Sequence[Batch], after: int = 0) -> None:
    """Store batches in one step. `after` counts those that the archive has so far."""
    write(folder, folder / "incoming.json", json.dumps({"after": after, "batches": batches}))


def _lines(text: str) -> list[str]:
    stored = text.removeprefix("\ufeff").encode(errors="replace").decode()
    return [line for line in re.split(r"\r\n?|\n", stored) if line.strip()]
