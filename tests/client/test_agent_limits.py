"""No output, reply or state of the context file leaves a run that cannot go on."""

import json

import httpx
import openai
import pytest

from scr.agent import POLICIES, Agent, AgentError, Run, Sandbox
from scr.agent.policies import PruneReasoning
from scrbench.ledger import bash

BUDGET = 4000
DONE = {"role": "assistant", "content": "Done."}


def at_once(*commands):
    """With one id for all that are equally long."""
    return {**bash(""), "tool_calls": [bash(command)["tool_calls"][0] for command in commands]}


class Model:
    """Its context holds the budget. A digit or a character outside ASCII is a token."""

    def __init__(self, *replies):
        self.replies, self.sent = iter([*replies, DONE]), []

    def __call__(self, body):
        text = json.dumps(body, ensure_ascii=False)
        tokens = len(text) // 4 + sum(c.isdigit() or not c.isascii() for c in text)
        if tokens > BUDGET:
            response = httpx.Response(400, request=httpx.Request("POST", "http://127.0.0.1"))
            message = "The input is longer than the model's context length."
            raise openai.BadRequestError(message, response=response, body=None)
        self.sent.append(body["messages"])
        reply = next(self.replies) if "tools" in body else DONE
        choice = reply if "message" in reply else {"message": reply}
        return {"choices": [choice], "usage": {"prompt_tokens": tokens}}


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "work").mkdir()

    def make(model, policy="clm"):
        run = Run.create(tmp_path / "run", "Task")
        chosen = PruneReasoning(len) if policy == "prune-reasoning" else POLICIES[policy]()
        return Agent(run, model, Sandbox(tmp_path / "work"), chosen, BUDGET)

    return make


def assert_finishes(agent):
    assert agent.work() == "Done."
    for version in range(agent.run.version + 1):  # Each can be resumed from.
        history = agent.run.load(version)
    assert history == agent.run.history


@pytest.mark.parametrize("policy", ["clm", "summary"])
@pytest.mark.parametrize(
    "reply",
    [
        bash("head -c 100000 /bin/ls"),
        at_once(*["seq 1 10000"] * 4),
        at_once(*["seq 1 9"] * 150),
        bash("true " + "x" * 50_000, reasoning_content="Hm. " * 20_000),
    ],
    ids=["binary", "four long results", "many calls", "a long reply"],
)
def test_a_turn_that_exceeds_the_budget_is_cut(agent, reply, policy):
    model = Model(bash("echo first"), reply, bash("true"))
    assert_finishes(running := agent(model, policy))
    assert "$ARCHIVE/" in json.dumps(
        [sent for sent in model.sent if "$CONTEXT" in str(sent)][2][2:]
    )
    assert (running.run.folder / "archive" / "result-00002").exists()


@pytest.mark.parametrize(
    "choice",
    [
        {"message": {"content": None, "reasoning_content": "Let me"}, "finish_reason": "length"},
        {"message": {"content": "The answer is 4"}, "finish_reason": "length"},
        {"message": {"content": "<think>Well</think>\n"}, "finish_reason": "stop"},
        {"message": bash("touch ran"), "finish_reason": "length"},
    ],
)
def test_a_reply_that_is_cut_off_or_empty_is_never_an_answer(agent, choice, tmp_path):
    running = agent(model := Model(*[choice] * 4))
    with pytest.raises(AgentError, match="cut off"):
        running.work()
    assert_finishes(running)
    assert "was dropped" in model.sent[-1][-1]["content"]
    assert running.run.history == [DONE]
    assert not (tmp_path / "work" / "ran").exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [{"function": {"name": "bash", "arguments": {"command": "true"}}}]},
        {"tool_calls": [{"id": 7}, {"id": 7, "function": {"arguments": "[" * 5000}}]},
        {**bash("true"), "content": [{"text": "\ud800"}], "reasoning": {"a": 1}},
    ],
)
def test_an_odd_reply_is_stored_so_that_it_opens_again(agent, fields):
    assert_finishes(agent(Model({"role": "assistant", **fields})))


@pytest.mark.parametrize("policy", POLICIES)
def test_room_is_made_with_few_passes_over_a_long_context(agent, policy, monkeypatch):
    line = json.dumps({"role": "assistant", "content": "a", "reasoning": "b"})
    passes, size = [], Agent._size
    monkeypatch.setattr(Agent, "_size", lambda *args: passes.append(1) or size(*args))
    assert_finishes(agent(Model(bash(f"yes '{line}' | head -n 20000 > $CONTEXT")), policy))
    assert 15 < len(passes) < 100


@pytest.mark.parametrize(
    "command",
    [
        "rm $CONTEXT; mkdir -p $CONTEXT/$(printf 'd/%.0s' $(seq 1500))",
        "rm $CONTEXT; mkdir -p $CONTEXT/a/b; chmod 0 $CONTEXT/a $DESK",
        """echo '{"role": "user", "content": "", "a": '$(printf '[%.0s' $(seq 600))"""
        "$(printf ']%.0s' $(seq 600))'}' > $CONTEXT",
    ],
)
def test_a_context_that_is_too_deep_is_rejected(agent, command):
    assert_finishes(agent(model := Model(bash(command), bash("cat $CONTEXT"))))
    assert "Edit rejected" in model.sent[1][-1]["content"]


def test_a_model_that_repeats_itself_is_told(agent):
    commands = ["echo a", "echo b", "echo a", "echo x >> f; cat f", "echo x >> f; cat f"]
    repeating = agent(Model(*map(bash, commands)))
    assert_finishes(repeating)
    results = [m["content"] for m in repeating.run.history if m["role"] == "tool"]
    assert ["ran this before" in text for text in results] == [False, False, True, False, False]
