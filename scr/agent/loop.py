"""In a loop, the agent makes room, asks the model, runs its commands and takes its edits."""

import dataclasses
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote

from scr.agent import prompts, rules
from scr.agent.archive import USER
from scr.agent.budget import within_budget
from scr.agent.context import Message, defused
from scr.agent.fold import Batch
from scr.agent.model import AgentError, CutOffError, Json, Model, Step
from scr.agent.policies import ModelEdits, Policy
from scr.agent.room import Room
from scr.agent.run import Run
from scr.agent.sandbox import Sandbox
from scr.agent.swarm import Swarm
from scr.agent.tools import Tools
from scr.config import Reuse
from scr.identity.clients import AGENT_HEADER, OPTIONS_HEADER

_NEW_BATCHES = "[More batches have come.]"
_NOTICE = re.compile(r"\n\[Context: about \d+ of \d+ tokens.]$")


@dataclass(eq=False)
class Agent:
    run: Run
    endpoint: Callable[[Json], Json]
    sandbox: Sandbox
    policy: Policy = field(default_factory=ModelEdits)
    budget: int = 32_000  # Tokens of a request.
    max_steps: int = 200  # Per call of `work`.
    on_step: Callable[[Step], None] = lambda step: None
    reuse: Reuse | None = None  # None leaves it to the server.
    clean_output: bool = False
    max_subagents: int = 8  # Of this agent, at the same time.
    parent: "Agent | None" = None

    def __post_init__(self) -> None:
        self.sandbox.check(self.run.folder)
        parent = self.parent
        self._session: str = parent._session if parent else self.run.session_id
        self._names: list[str] = [*parent._names, self.run.folder.name] if parent else []
        self._stop: threading.Event = parent._stop if parent else threading.Event()
        self.cleaning: Counter[str] = parent.cleaning if parent else Counter()
        # Both are looked up at each request, so they can be set on an agent that exists.
        calls = (lambda body: self.endpoint(body)), (lambda step: self.on_step(step))
        self._model: Model = Model(self.run, *calls, self.budget)
        if parent:
            self._model.tokens_per_byte = parent._model.tokens_per_byte
        cleaning = self.cleaning if self.clean_output else None
        self._tools = Tools(self.run, self.sandbox, self._model, cleaning)
        self._room = Room(self.budget, self._size, self._ask, self.run)
        self.run.mend_log()
        self._tools.close_interrupted()

    def deliver(self, text: str, source: str = USER) -> None:
        """Add input. It is stored, and archived, before this returns.

        Text from another `source` than the user, such as a file or a URL, sets no rules.
        """
        name = self.run.archive.add("input", text, source)
        message = {"role": "user", "content": self._model.shown(name, text)}
        self.run.save(self._with_notice([*self.run.history, message]))

    def fold(self, batch: str, source: str = "") -> bool:
        """Add a batch of lines, once for each `source`. Return whether all batches are folded."""
        self.add_batches([Batch(batch, source)])
        self._catch_up()
        return not self.run.fold.waiting()

    def add_batches(self, batches: Iterable[Batch]) -> None:
        """Store batches, all or none. They are folded by the next `fold` or `work`."""
        if new := self.run.fold.new_among(batches):
            if self._answered():  # That answer is out of date now.
                self.run.save([*self.run.history, {"role": "user", "content": _NEW_BATCHES}])
            self.run.fold.add(new)

    def work(self) -> str:
        """Go on until the model answers without a tool call, and return that answer."""
        if not self.parent:
            self._stop.clear()
            self._catch_up()
        self._delegate()
        for _ in range(self.max_steps):
            if self._answered() or self._stop.is_set():
                break
            with suppress(CutOffError):  # Without a whole summary, old turns are archived.
                self.run.save(self.policy.make_room(self.run.history, self._room))
            if "tool_calls" in (reply := self._next_reply()):
                self.run.save(self._with_notice(self._tools.call(reply)))
                self._delegate()
            else:
                self.run.save([*self.run.history, reply])
        if self._stop.is_set():
            raise KeyboardInterrupt
        if not self._answered():
            raise AgentError(f"no answer after {self.max_steps} steps")
        return str(self.run.history[-1]["content"])

    def _answered(self) -> bool:
        return bool(self.run.history) and self.run.history[-1]["role"] == "assistant"

    def _catch_up(self) -> None:
        if self.run.fold.waiting():
            task = "\n".join([self.run.task, *rules.find(self._room.said()[1:], set())])
            with suppress(CutOffError):  # The batches stay in the context.
                self.run.fold.catch_up(self.sandbox, task, self._ask)

    def _delegate(self) -> None:
        """Run the subagents that the last reply asked for, and add their answers to its result."""
        swarm = Swarm(self.run)
        swarm.take_tasks(len(self._names))
        if not swarm.jobs:
            return
        name, history = swarm.work(self._subagent, self.max_subagents, self._stop), self.run.history
        if not any(f"[{name}]\n" in (message.get("content") or "") for message in history):
            last = {"role": "user", "content": self._model.shown(name, self.run.archive.read(name))}
            if history and history[-1]["role"] == "tool":
                *history, result = history
                text = f"{_NOTICE.sub('', result['content'])}\n{last['content']}"
                last = {**result, "content": text}
            self.run.save(self._with_notice([*history, last]))
        swarm.end()

    def _subagent(self, run: Run, task: str | None) -> str:
        helper = dataclasses.replace(self, run=run, parent=self)
        try:
            if task is not None:
                helper.deliver(task, "parent")
            return f"[Subagent {run.folder.name} answered]\n{helper.work()}"
        except AgentError as error:
            return f"[Subagent {run.folder.name!a} failed: {error}]"

    def _with_notice(self, history: list[Message]) -> list[Message]:
        """The notice joins the newest message, so that earlier ones stay as they were."""
        if not self._room.crowded(history):
            return history
        notice = f"\n[Context: about {self._size(history)} of {self.budget} tokens.]"
        return [*history[:-1], {**history[-1], "content": history[-1]["content"] + notice}]

    def _size(self, history: list[Message]) -> int:
        return round(self._model.tokens(self._body(history)))

    def _body(self, history: list[Message]) -> Json:
        system = prompts.SYSTEM + self.policy.instructions
        history = self.run.fold.added_to(history, lambda s: self._model.cut(s, 1 / 4, "$FOLD"))
        messages = [defused(message) for message in _opening(system, self.run.task) + history]
        return {"messages": messages, "tools": prompts.TOOLS, **self._ids(self._session)}

    def _ids(self, session: str) -> Json:
        headers = {AGENT_HEADER: quote("/".join(self._names))} if self._names else {}
        if self.reuse:
            headers[OPTIONS_HEADER] = json.dumps({"reuse": self.reuse})
        return {"session_id": session} | ({"extra_headers": headers} if headers else {})

    def _next_reply(self) -> Message:
        def body(reminder: list[Message]) -> Json:
            if (size := self._size([])) > self.budget:
                what = "the task needs"
                if self.run.fold.waiting():
                    what = f"batches are not folded, since {self.run.fold.problem}. They need"
                raise AgentError(f"{what} about {size} tokens: raise the budget")
            self.run.save(within_budget(self.run.history, self._room))
            return self._body(self.run.history + reminder)

        return self._model.complete(body)

    def _ask(self, instruction: str, text: str) -> str:
        def body(reminder: list[Message]) -> Json:
            shown = text
            if self._model.tokens(text) > 0.8 * self.budget:
                file = f"$ARCHIVE/{self.run.archive.add('turns', text)}"
                shown = self._model.cut(text, 0.8, file)
            # A small model continues the text, unless the instruction also comes after it.
            opening = _opening(instruction, f"{shown}\n\n{instruction}")
            messages = [defused(message) for message in opening + reminder]
            return {"messages": messages, **self._ids(f"{self._session}-notes")}

        return str(self._model.complete(body)["content"])


def _opening(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
