"""In a loop, the agent makes room, asks the model, runs its commands and takes its edits."""

import dataclasses
import json
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import openai

from scr.agent.budget import within_budget, without_middle
from scr.agent.context import MalformedError, Message, defused, parse
from scr.agent.policies import ModelEdits, Policy, Room
from scr.agent.replies import is_whole, sendable
from scr.agent.run import Run
from scr.agent.sandbox import Sandbox
from scr.config import InvalidInputError

MAX_DEPTH = 2

_SYSTEM = """You work on a task with one tool, bash. When you are done, answer without a tool call.

The file $CONTEXT holds all messages between the task and your current reply, one JSON object per \
line. If a command changes it, the file becomes your context. A tool call and its result stay or \
go together. Lines that you leave alone cost almost nothing to keep.
$VERSIONS holds every earlier context, by number: copy one to $CONTEXT to restore it.
$ARCHIVE holds every input and tool result, by id: search it with grep, and load with cat.
To hand work to a subagent with a fresh context, write its task to $DESK/NAME.task.
"""
_PARAMETERS = {
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
}
_BASH = {
    "name": "bash",
    "description": "Run a command in the work folder.",
    "parameters": _PARAMETERS,
}
_ATTEMPTS = 3
_REMINDER = "[Your last reply was empty or cut off, and was dropped. Be brief.]"
_REPEATED = "\n[You ran this before, with the same result. Do something else, or answer.]"
_TOO_LONG = re.compile(r"context.(length|window|size)|too long|longer than|maximum.* length", re.I)


class AgentError(RuntimeError):
    """The agent cannot go on. Its run is intact, and can be resumed."""


class _CutOffError(AgentError):
    pass


@dataclass(frozen=True, slots=True)
class Step:
    run: Run
    response: dict[str, Any]
    seconds: float


@dataclass(eq=False)
class Agent:
    run: Run
    endpoint: Callable[[dict[str, Any]], dict[str, Any]]
    sandbox: Sandbox
    policy: Policy = field(default_factory=ModelEdits)
    budget: int = 32_000  # Tokens of a request.
    max_steps: int = 200  # Per call of `work`.
    on_step: Callable[[Step], None] = lambda step: None
    depth: int = 0

    def __post_init__(self) -> None:
        self.sandbox.check(self.run.folder)
        self._tokens_per_byte = 1 / 3  # Until the endpoint has counted.
        self._seen: deque[tuple[str, str]] = deque(maxlen=4)  # Commands, and their output.
        self._room = Room(self.budget, self._size, self._ask, self.run.archive)
        self.run.mend_log()
        if reply := self.run.interrupted():
            note = "[The run was interrupted. This command may have run in part.]"
            self.run.save(
                [*self.run.history, reply, *(_result(c, note) for c in reply["tool_calls"])]
            )

    def deliver(self, text: str) -> None:
        """Add input from the user. It is stored, and archived, before this returns."""
        message = {"role": "user", "content": self._archived("input", text)}
        self.run.save(self._with_notice([*self.run.history, message]))

    def work(self) -> str:
        """Go on until the model answers without a tool call, and return that answer."""
        for _ in range(self.max_steps):
            if self._answered():
                break
            with suppress(_CutOffError):  # Without a whole summary, old turns are archived.
                self.run.save(self.policy.make_room(self.run.history, self._room))
            reply = self._next_reply()
            self.run.save(self._act(reply) if "tool_calls" in reply else [*self.run.history, reply])
        if not self._answered():
            raise AgentError(f"no answer after {self.max_steps} steps")
        return str(self.run.history[-1]["content"])

    def _answered(self) -> bool:
        return bool(self.run.history) and self.run.history[-1]["role"] == "assistant"

    def _act(self, reply: Message) -> list[Message]:
        """Run the reply's commands. Returns the context as they left it, and the new turn."""
        self.run.begin(reply)
        history, results = self.run.history, []
        for call in reply["tool_calls"]:
            command = json.loads(call["function"]["arguments"]).get("command")
            if call["function"]["name"] != "bash" or not isinstance(command, str):
                results.append(_result(call, '[Call bash with {"command": text}.]'))
                continue
            self.run.show(history)
            output = self.sandbox.execute(command, self.run.folder)
            try:
                edited, note = parse(self.run.take(self.run.mirror)), ""
                if edited != history:
                    history = edited
                    note = f"\n[Context edited. It was version {self.run.version}.]"
            except MalformedError as error:
                note = f"\n[Edit rejected, and the context is unchanged: {str(error)[:300]}]"
            output += self._delegate()
            note += _REPEATED * ((command, output) in self._seen and not note)
            self._seen.append((command, output))
            shown = self._archived("result", output)
            results.append(_result(call, shown + note))
        return self._with_notice([*history, reply, *results])

    def _delegate(self) -> str:
        """Run the subagents that the last command asked for, one after another."""
        answers = ""
        for file in sorted(self.run.desk.glob("*.task")):
            try:
                task = self.run.take(file)
                if self.depth == MAX_DEPTH or not re.fullmatch(r"[\w-]{1,40}", file.stem):
                    raise AgentError(f"subagents nest {MAX_DEPTH} deep, and have one-word names")
                folder = self.run.folder / "subagents" / file.stem
                known = (folder / "run.json").exists()
                with closing(Run(folder) if known else Run.create(folder, task)) as run:
                    helper = dataclasses.replace(self, run=run, depth=self.depth + 1)
                    if task != run.task:
                        helper.deliver(task)
                    answers += f"\n[Subagent {file.stem} answered]\n{helper.work()}"
            except (MalformedError, AgentError, InvalidInputError) as error:
                answers += f"\n[Subagent {file.stem!a} failed: {error}]"
        return answers

    def _archived(self, kind: str, text: str) -> str:
        """Return `text` under its id, without its middle if it takes a quarter of the budget."""
        name, text = self.run.archive(kind, text), text.encode(errors="replace").decode()
        return f"[{name}]\n{self._cut(text, self.budget / 4, name)}"

    def _cut(self, text: str, tokens: float, name: str) -> str:
        share = tokens / (_bytes(text) * self._tokens_per_byte)
        return without_middle(text, int(share * len(text)), name)

    def _with_notice(self, history: list[Message]) -> list[Message]:
        """The notice joins the newest message, so that earlier ones stay as they were."""
        if not self._room.crowded(history):
            return history
        notice = f"\n[Context: about {self._size(history)} of {self.budget} tokens.]"
        return [*history[:-1], {**history[-1], "content": history[-1]["content"] + notice}]

    def _size(self, history: list[Message]) -> int:
        return round(_bytes(self._body(history)) * self._tokens_per_byte)

    def _body(self, history: list[Message]) -> dict[str, Any]:
        messages = _opening(_SYSTEM + self.policy.instructions, self.run.task) + history
        return {
            "messages": [defused(message) for message in messages],
            "tools": [{"type": "function", "function": _BASH}],
            "session_id": self.run.session_id,
        }

    def _next_reply(self) -> Message:
        def body(reminder: list[Message]) -> dict[str, Any]:
            if (size := self._size([])) > self.budget:
                raise AgentError(f"the task needs about {size} tokens: raise the budget")
            self.run.save(within_budget(self.run.history, self._room))
            return self._body(self.run.history + reminder)

        return self._complete(body)

    def _ask(self, instruction: str, text: str) -> str:
        def body(reminder: list[Message]) -> dict[str, Any]:
            shown = text
            if _bytes(text) * self._tokens_per_byte > 0.8 * self.budget:
                shown = self._cut(text, 0.8 * self.budget, self.run.archive("turns", text))
            messages = [defused(message) for message in _opening(instruction, shown) + reminder]
            return {"messages": messages, "session_id": f"{self.run.session_id}-notes"}

        return str(self._complete(body)["content"])

    def _complete(self, make_body: Callable[[list[Message]], dict[str, Any]]) -> Message:
        """Return a whole reply.

        The body is made again for each attempt, perhaps with a reminder.
        """
        reminder: list[Message] = []
        for attempt in range(1, _ATTEMPTS + 1):
            body, started = make_body(reminder), time.perf_counter()
            try:
                response = self.endpoint(body)
            except openai.BadRequestError as error:
                if attempt == _ATTEMPTS or not _TOO_LONG.search(str(error)):
                    raise
                # It is longer than estimated: as long as the budget at least.
                self._tokens_per_byte = 1.5 * max(self._tokens_per_byte, self.budget / _bytes(body))
                continue
            self.run.log(body, response)
            if not response.get("choices"):
                raise AgentError(f"the endpoint sent no reply: {str(response)[:300]}")
            choice = response["choices"][0]
            reply = sendable(choice.get("message") or {})
            self.on_step(Step(self.run, response, time.perf_counter() - started))
            if "tools" in body and (tokens := (response.get("usage") or {}).get("prompt_tokens")):
                self._tokens_per_byte = tokens / _bytes(body)
            if is_whole(choice, reply):
                return reply
            reminder = [{"role": "user", "content": _REMINDER}]
        raise _CutOffError("the model's replies are empty, or cut off at the endpoint's limit")


def _opening(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _result(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def _bytes(body: object) -> int:
    return len(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
