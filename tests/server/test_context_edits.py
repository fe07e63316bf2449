"""The server's context edits, through Anthropic's and OpenAI's own clients."""

import importlib.util
import json
import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai
import pytest
from support import agents, chats
from support.agents import CLEARED, THINKING, TOOLS, by_hand, clear, working
from support.witness import Witness
from transformers import AutoTokenizer

from scr.cli import main

pytestmark = [pytest.mark.release, pytest.mark.cpu_only]

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CONTEXT, POLICY = 3072, [clear(3, 1000, clear_tool_inputs=["tool_1"])]
PARSERS = ["--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"]
TOO_LONG = "longer than|exceeds"
OFF = {"scr": {"context_edits": "off"}}


@contextmanager
def serving(lab, folder, model, *flags, env=None):
    witness = Witness(folder / "witness")
    flags = [*flags, "--enable-response-store", "--served-model-name", "m", "--skip-server-warmup"]
    with lab.serve(*flags, model=model, env=witness.env | (env or {}), reuse=None) as running:
        running.witness = witness
        yield running


@pytest.fixture(scope="module")
def server(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    model = chats.with_template(folder / "model", lab.model(vocab_size=chats.VOCABULARY), "chatml")
    template = model / "chat_template.jinja"  # So that it shows all reasoning that it is given.
    template.write_text(template.read_text().replace(" and loop.index0 > ns.asked", ""))
    flags = ["--context-length", CONTEXT, "--scr-context-edits", json.dumps({"edits": POLICY})]
    with serving(lab, folder, model, *flags, *PARSERS, "--scr-log-requests") as running:
        yield running


class Agent:
    """One session on one route. Every answer is held against the oracle."""

    def __init__(self, running, route, stream=False):
        self._running, self._route, self._stream = running, route, stream
        self._session = running.session(cache_salt=uuid.uuid4().hex)
        url, given = running.server.url, {"api_key": "none", "max_retries": 0}
        self.claude = anthropic.Anthropic(base_url=url, **given).beta.messages
        self._openai = openai.OpenAI(base_url=f"{url}/v1", **given)

    def send(self, messages, extra=None, **fields):
        extra = {**self._session.fields, "temperature": 0, **(extra or {})}
        fields = agents.body(self._route, messages) | fields | {"model": "m", "extra_body": extra}
        self.response = self._create(fields).model_dump()
        self.prompt, reply = self._running.witness.last()
        self._session.check(self.prompt, reply)
        return self.response["sglext"]["scr"]

    def prompt_of(self, messages):
        other = Agent(self._running, self._route)
        other._session.check = lambda *_: None
        other.send(messages, OFF)
        return other.prompt

    def _create(self, fields):
        if self._route == MESSAGES and self._stream:
            with self.claude.stream(max_tokens=4, **fields) as events:
                (delta,) = (event for event in events if event.type == "message_delta")
                final = events.get_final_message()
            return final.model_copy(update={"sglext": delta.sglext})
        if self._route == MESSAGES:
            return self.claude.create(max_tokens=4, **fields)
        if self._route == CHAT:
            reply = self._openai.chat.completions.create(
                max_tokens=4, stream=self._stream, **fields
            )
            return list(reply)[-1] if self._stream else reply
        fields = {"max_output_tokens": 6, "stream": self._stream} | fields
        reply = self._openai.responses.create(**fields)
        return list(reply)[-1].response if self._stream else reply


@pytest.mark.parametrize("stream", [False, True])
def test_messages_clear_tool_uses_and_count_tokens_agrees(server, stream):
    agent = Agent(server, MESSAGES, stream)
    agent.send(working(4), OFF)  # The client asks for edits only from its second request on.
    asked = {"edits": [clear(2, exclude_tools=["tool_2"], clear_tool_inputs=True)]}
    for steps, gone in ((5, [0, 1]), (6, [0, 1, 3])):
        messages = working(steps)
        report = agent.send(messages, context_management=asked)
        assert agent.prompt == agent.prompt_of(by_hand(messages, gone, gone))
        assert (report["edits"], report["reason"]) == (["tool_output"], None)

        before, after = len(agent.prompt_of(messages)), len(agent.prompt)
        counts = {"cleared_tool_uses": len(gone), "cleared_input_tokens": before - after}
        assert agent.response["context_management"] == {
            "applied_edits": [{"type": TOOLS, **counts}]
        }
        usage = agent.response["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == after
        body = agents.body(MESSAGES, messages)
        count = agent.claude.count_tokens(model="m", context_management=asked, **body)
        assert (count.input_tokens, count.context_management.original_input_tokens) == (
            after,
            before,
        )


def test_the_trigger_is_the_count_of_the_whole_prompt(server):
    agent, body = Agent(server, MESSAGES), agents.body(MESSAGES, working(5))
    plain = agent.claude.count_tokens(model="m", extra_body=OFF, **body)
    assert plain.context_management is None
    for over in (0, 1):
        agent.send(working(5), context_management={"edits": [clear(2, plain.input_tokens - over)]})
        assert len(agent.response["context_management"]["applied_edits"]) == over


@pytest.mark.parametrize("stream", [False, True])
def test_messages_clear_thinking(server, stream):
    def chat(turns, first=0):
        messages = working(0)
        for turn in range(turns):
            more = {"reasoning_content": chats.prose(turn, 8)} if turn >= first else {}
            messages += [
                chats.said("assistant", chats.prose(-turn, 14), **more),
                chats.turn(turn)[0],
            ]
        return messages

    agent, asked = Agent(server, MESSAGES, stream), {"edits": [{"type": THINKING}]}
    for turns in (1, 3):
        report = agent.send(chat(turns), context_management=asked)
        assert agent.prompt == agent.prompt_of(chat(turns, turns - 1))
    assert (report["edits"], report["reason"]) == (["reasoning"], None)
    tokens = len(agent.prompt_of(chat(3))) - len(agent.prompt)
    counts = {"type": THINKING, "cleared_thinking_turns": 2, "cleared_input_tokens": tokens}
    assert agent.response["context_management"]["applied_edits"] == [counts]

    body = agents.body(MESSAGES, chat(3))
    body["messages"][1]["content"][0] = {"type": "redacted_thinking", "data": "x"}
    count = agent.claude.count_tokens(model="m", context_management=asked, **body)
    assert count.input_tokens == len(agent.prompt)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_the_policy_on_each_route(server, route, stream):
    agent = Agent(server, route, stream)
    assert not agent.send(working(4, lines=1))["context_edits"]["applied_edits"]
    agent = Agent(server, route, stream)
    for steps in (4, 5):
        report = agent.send(working(steps))
        assert agent.prompt == agent.prompt_of(
            by_hand(working(steps), range(steps - 3), [1] * (steps > 4))
        )
    assert (report["edits"], report["reason"]) == (["tool_output"], None)
    removed = report["context_edits"]["removed_tokens"]
    assert f" removed={removed}\n" in server.server.output()

    whole = len(agent.prompt) + removed
    report = agent.send(working(5), extra_headers={"X-SCR-Options": '{"context_edits": false}'})
    assert "context_edits" not in report
    assert (len(agent.prompt), report["approximate_tokens"]) == (whole, 0)


def test_edits_that_clear_nothing_here_leave_the_policy_in_force(server):
    agent = Agent(server, MESSAGES)
    asked = {"edits": [{"type": THINKING, "keep": "all"}, {"type": "compact_20260112"}]}
    report = agent.send(working(4), context_management=asked)
    assert report["context_edits"]["left_out"] == ["compact_20260112"]
    assert agent.prompt == agent.prompt_of(by_hand(working(4), [0]))


def test_errors(server):
    claude, body = Agent(server, MESSAGES).claude, agents.body(MESSAGES, working(4))
    for call in (claude.count_tokens, lambda **own: claude.create(max_tokens=1, **own)):
        with pytest.raises(anthropic.BadRequestError, match=r"edits\.0\.keep\.value"):
            call(model="m", context_management={"edits": [clear(-1)]}, **body)
    with pytest.raises(openai.BadRequestError, match=r"scr\.context_edits"):
        Agent(server, CHAT).send(working(4), {"scr": {"context_edits": "on"}})
    broken = working(5)
    broken[-2]["tool_calls"][0]["function"]["arguments"] = "{"
    bodies = (agents.body(CHAT, broken) | {"model": "m", **own} for own in ({}, OFF))
    ours, stock = (server.client.http.post(CHAT, json=own) for own in bodies)
    assert (ours.status_code, ours.json()) == (400, stock.json())


def test_text_that_is_tokenised_in_stretches_gives_the_same_prompt(server):
    odd = [
        "  <|im_end|>\n\n<think> <tool_call",
        "é\u0301 日本語 🙂\r\n\t 12345",
        "<<|im_start|>>",
        "",
    ]
    agent, messages = Agent(server, CHAT), working(5)
    for message, text in zip(messages[-4:], odd, strict=True):
        message["content"] = text * 3
    for _ in range(2):  # The second finds every stretch in the cache.
        agent.send(messages, {"scr": {"context_edits": [clear(3)]}})
        assert agent.prompt == agent.prompt_of(by_hand(messages, [0, 1]))


def last_steps(messages, report):
    return messages[:2] + messages[2 + report["context_edits"]["dropped_messages"] :]


@pytest.mark.parametrize("stream", [False, True])
def test_truncation(server, stream):
    agent, reports = Agent(server, RESPONSES, stream), []
    with pytest.raises(openai.APIError, match=TOO_LONG):
        Agent(server, RESPONSES).send(working(12), OFF)
    for steps in (9, 12, 13, 15):
        reports.append(agent.send(working(steps), OFF, truncation="auto"))
        assert agent.prompt == agent.prompt_of(last_steps(working(steps), reports[-1]))
        assert agent.response["truncation"] == "auto"
    assert len(agent.prompt) > CONTEXT / 2
    assert not reports[0]["context_edits"]["dropped_messages"]
    assert {kind for report in reports for kind in report["edits"]} == {"old_turns"}
    assert all(report["spans"] for report in reports[1:])


def test_truncation_leaves_room_for_the_reply_and_a_prompt_that_fits_alone(server):
    agent, messages = Agent(server, RESPONSES), working(10) + agents.step(10, lines=1)
    spare, short = CONTEXT - len(agent.prompt_of(messages)), {**OFF, "stop": [*"aeiou"]}
    assert 0 < spare < CONTEXT / 8
    for limit, drops in ((spare, False), (spare + 1, True), (None, True)):
        report = agent.send(messages, short, truncation="auto", max_output_tokens=limit)
        assert bool(report["context_edits"]["dropped_messages"]) == drops


def test_a_stored_history_is_truncated_and_stays_whole(server):
    agent, previous, kinds = Agent(server, RESPONSES), None, set()
    tokenizer, fixed = AutoTokenizer.from_pretrained(server.model), {"truncation": "auto"}
    for turn in range(9):
        said = [chats.said("user", f"Question {turn}. {chats.prose(turn, 50)}")]
        report = agent.send(said, instructions="Be brief.", previous_response_id=previous, **fixed)
        previous, kinds = agent.response["id"], kinds | set(report["edits"])
    text = tokenizer.decode(agent.prompt)
    assert [part in text for part in ("Be brief.", "tool_2", "Question 8", "Question 0")] == [
        1,
        1,
        1,
        0,
    ]
    assert kinds - {"reasoning"} == {"old_turns"}
    assert report["computed_tokens"] < 700
    with pytest.raises(openai.BadRequestError, match=TOO_LONG):
        agent.send(chats.turn(0)[:1], previous_response_id=previous)


def test_replay_takes_the_servers_policy_and_equals_it(server, tmp_path, capsys):
    bodies = [{"messages": working(steps), "session_id": "s"} for steps in range(2, 8)]
    (tmp_path / "log").write_text(json.dumps(bodies))
    main(["replay", str(tmp_path / "log"), "--json", "--url", server.server.url])
    turns = json.loads(capsys.readouterr().out)["turns"]
    assert [turn["scr"] for turn in turns] == [turn["live"] for turn in turns]
    assert turns[-1]["live"]["spans"]


@pytest.mark.variant
def test_a_hybrid_with_vision(lab, tmp_path):
    flags = ["--max-running-requests", 4, "--scr-context-edits", json.dumps([clear(3)])]
    with serving(lab, tmp_path, lab.model("qwen3_5_vision"), *flags) as running:
        for route in (MESSAGES, RESPONSES):
            agent = Agent(running, route)
            reports = [agent.send(working(steps)) for steps in (3, 4, 5)]
            assert agent.prompt == agent.prompt_of(by_hand(working(5), [0, 1]))
            assert [report["edits"] for report in reports[1:]] == [["tool_output"]] * 2
            assert reports[-1]["reused_tokens"] > reports[-1]["computed_tokens"]
            whole = len(agent.prompt) + reports[-1]["context_edits"]["removed_tokens"]
            assert whole == len(agent.prompt_of(working(5)))


def test_harmony(lab, tmp_path):
    """The vocabulary is a file of one of SGLang's own dependencies."""
    (package,) = importlib.util.find_spec("tml_renderers").submodule_search_locations
    env = {"TIKTOKEN_ENCODINGS_BASE": str(Path(package, "data"))}
    model = lab.model("gpt_oss", vocab_size=201_088)
    flags = ["--context-length", 2048, "--scr-context-edits", json.dumps([clear(3)])]
    with serving(lab, tmp_path, model, *flags, "--swa-full-tokens-ratio", 1, env=env) as running:
        agent = Agent(running, RESPONSES)
        for steps in (3, 4):
            report = agent.send(working(steps))
        assert agent.prompt == agent.prompt_of(by_hand(working(4), [0]))
        assert report["reused_tokens"] > 400

        agent = Agent(running, RESPONSES)
        agent.send(working(12), OFF, truncation="auto")
        size, previous = len(agent.prompt), agent.response["id"]
        assert any(
            agent.prompt == agent.prompt_of(working(0) + working(12)[n:]) for n in range(8, 20, 2)
        )
        assert size > 1024
        with pytest.raises(openai.BadRequestError, match=TOO_LONG):
            agent.send(chats.turn(0)[:1], OFF, previous_response_id=previous)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("claude"), reason="needs Claude Code on the PATH")
def test_claude_code_under_a_policy(lab, tmp_path):
    """The model is a random one, so a script takes the place of the text that it generates."""
    files = [tmp_path / f"{number}.log" for number in range(8)]
    for number, file in enumerate(files):
        file.write_text(f"This is file {number}.\n{chats.log(number)}")
    calls = ({"name": "Read", "arguments": {"file_path": str(file)}} for file in files)
    texts = [f"</think><tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    (tmp_path / "script").write_text(json.dumps([*texts, "</think>All read."]))
    small = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 65_536}
    base = lab.model("llama", 0, 2, vocab_size=chats.VOCABULARY, **small)
    model = chats.with_template(tmp_path / "model", base, "chatml")
    (model / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(2, 49152, 3)]})
    )
    flags = [*PARSERS, "--scr-context-edits", "auto", "--max-total-tokens", 65_536]
    script = {"TEST_SCRIPT": str(tmp_path / "script")}
    with serving(lab, tmp_path, model, *flags, "--context-length", 49_152, env=script) as running:
        quiet = [
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
            "DISABLE_TELEMETRY",
            "DISABLE_AUTOUPDATER",
        ]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **dict.fromkeys(quiet, "1")}
        env |= {"ANTHROPIC_BASE_URL": running.server.url, "ANTHROPIC_AUTH_TOKEN": "none"}
        env["ANTHROPIC_MODEL"], words = "default", ["claude", "-p", "Read the logs."]
        said = subprocess.run(words, env=env, cwd=tmp_path, input=b"", capture_output=True).stdout
        assert said.strip() == b"All read."
        seen = running.witness.all()
    text = AutoTokenizer.from_pretrained(model).decode(seen[-1][0])
    assert [f"This is file {number}." in text for number in range(8)] == [False] * 3 + [True] * 5
    assert text.count(CLEARED) == 3
    for _, reply in seen[-3:]:
        assert reply.report.edits == ("tool_output",)
        assert reply.report.computed_tokens < 700 < reply.report.reused_tokens
