"""The agent's loop: make room, ask the model, run its commands, take its edits."""

import dataclasses
import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from scr.agent.context import MalformedError, Message, defused, dump, parse
from scr.agent.policies import ModelEdits, Policy, Room
from scr.agent.run import Run
from scr.agent.sandbox import Sandbox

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
_KEPT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class AgentError(RuntimeError):
    """The agent cannot go on. Its run is intact, and can be resumed."""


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
            self.run.save(self.policy.make_room(self.run.history, self._room))
            self.run.save(self._within_budget(self.run.history))
            body = self._body(self.run.history)
            reply, tokens = self._complete(body)
            if tokens:
                self._tokens_per_byte = tokens / _bytes(body)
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
            shown = self._archived("result", output + self._delegate())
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
            except (MalformedError, AgentError) as error:
                answers += f"\n[Subagent {file.stem!a} failed: {error}]"
        return answers

    def _within_budget(self, history: list[Message]) -> list[Message]:
        """The last resort of every policy: archive old turns, and leave a pointer."""
        if self._size(history) <= 0.9 * self.budget:  # The size is an estimate.
            return history
        old, recent = self._room.split(history)
        if old:
            text = f"[Earlier turns moved to $ARCHIVE/{self.run.archive('overflow', dump(old))}]"
            history = [{"role": "user", "content": text}, *recent]
        if (size := self._size(history)) > self.budget:
            raise AgentError(
                f"the task and the last turn need about {size} tokens: raise the budget"
            )
        return history

    def _archived(self, kind: str, text: str) -> str:
        """`text` under its id, without its middle if it would take a quarter of the budget."""
        name, text = self.run.archive(kind, text), text.encode(errors="replace").decode()
        half = int(self.budget / 8 / self._tokens_per_byte) + 1
        if len(text) > 2 * half:
            text = f"{text[:half]}\n[Cut. All of it is in $ARCHIVE/{name}]\n{text[-half:]}"
        return f"[{name}]\n{text}"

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

    def _ask(self, instruction: str, text: str) -> str:
        messages = [defused(message) for message in _opening(instruction, text)]
        body = {"messages": messages, "session_id": f"{self.run.session_id}-notes"}
        return str(self._complete(body)[0]["content"])

    def _complete(self, body: dict[str, Any]) -> tuple[Message, int | None]:
        """The reply, and the prompt's tokens if the endpoint counts them."""
        started = time.perf_counter()
        response = self.endpoint(body)
        self.run.log(body, response)
        if not response.get("choices"):
            raise AgentError(f"the endpoint sent no reply: {str(response)[:300]}")
        self.on_step(Step(self.run, response, time.perf_counter() - started))
        tokens = (response.get("usage") or {}).get("prompt_tokens")
        return _sendable(response["choices"][0]["message"]), tokens


def _sendable(given: Message) -> Message:
    """The reply as it came, but for empty fields and what an endpoint would not take back."""
    reply: Message = {"role": "assistant", "content": ""}
    reply |= {name: given[name] for name in _KEPT_FIELDS if given.get(name)}
    for call in reply.get("tool_calls", []):
        try:
            parse(dump([{**reply, "tool_calls": [call]}, _result(call, "")]))
        except MalformedError:
            call["function"]["arguments"] = json.dumps({"malformed": call["function"]["arguments"]})
    return reply


def _opening(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _result(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def _bytes(body: dict[str, Any]) -> int:
    return len(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
