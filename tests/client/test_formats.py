"""Each log format gives the counts of the same conversation as chat requests."""

import json

import pytest
from huggingface_hub import snapshot_download
from support import formats
from support.formats import CONVERSATION, SYSTEM, TOOLS

from scr.config import DEFAULT_MODEL
from scr.replay.entry import Entry
from scr.replay.render import Renderer

USER = {"role": "user", "content": "Hi"}
LOGS = {
    "Messages": formats.messages_log,
    "Responses": formats.responses_log,
    "LiteLLM": formats.litellm_log,
    "OpenTelemetry": formats.otel_log,
    "Claude Code": formats.claude_code_log,
    "Codex": formats.codex_log,
    "pi": formats.pi_log,
}
VARIANTS = {
    "clean": lambda lines: "\n".join(lines),
    "BOM, CRLF, blank lines": lambda lines: "\ufeff" + "\r\n\r\n".join(lines) + "\r\n",
    "other lines": lambda lines: "".join(
        f'[2026-01-01 10:00:00] INFO up {{"a": 1}}\n{{"level": "info"}}\n{line}\n' for line in lines
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    base = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"])
    folder = tmp_path_factory.mktemp("formats") / "model"
    return formats.model_with_tools(folder, base)


@pytest.fixture
def run(replay, model):
    def run(values, *flags, variant="clean"):
        lines = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return replay(VARIANTS[variant](lines), "--model", model, *flags)

    return run


def counts(result):
    return [(t["prompt_tokens"], t["generated_tokens"], t["scr"]) for t in result["turns"]]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", LOGS)
def test_one_conversation_in_each_format(run, name, variant):
    conversation = CONVERSATION[name == "pi" :]  # Its files hold no system prompt.
    result = run(LOGS[name](conversation), variant=variant)
    assert counts(result) == counts(run(formats.chat_log(conversation)))
    assert [turn["session"] for turn in result["turns"]] == ["s"] * 3
    assert any("skipped" in warning for warning in result["warnings"]) == (variant == "other lines")


@pytest.mark.parametrize("name", ["Messages", "Responses", "LiteLLM", "OpenTelemetry"])
def test_tools_count(run, name):
    expected = counts(run(formats.chat_log(CONVERSATION, TOOLS)))
    assert counts(run(LOGS[name](CONVERSATION, TOOLS))) == expected
    assert expected[0][0] > counts(run(formats.chat_log(CONVERSATION)))[0][0] + 20


def test_rendered_prompts_with_and_without_ids(run, model):
    renderer, requests = Renderer(str(model)), formats.requests(CONVERSATION)
    prompts = [renderer.prompt(Entry(1, {"messages": each}, None)).tolist() for each in requests]
    texts = [renderer.tokenizer.decode(prompt, False) for prompt in prompts]
    expected = counts(run({"messages": each, "session_id": "s"} for each in requests))
    assert counts(run({"prompt": prompt, "session_id": "s"} for prompt in prompts)) == expected
    assert counts(run([{"prompt": texts, "session_id": "s"}])) == expected
    for variant in VARIANTS:
        logged = [{"session_id": None, "text": text, "input_ids": None} for text in texts]
        events = (json.dumps({"event": "request.received", "obj": obj}) for obj in logged)
        lines = (f"[2026-01-01 10:00:00] {event}" for event in events)
        assert counts(run(lines, variant=variant)) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"event": "request.received", "obj": {"rid": "a"}}, "no prompt: .*level 3"),
        ({"event": "request.received", "obj": {"text": "a" * 1024 + "..." + "b" * 1024}}, "middle"),
        ("[10:00:00] Receive: obj=GenerateReqInput(text='a' ... 'b')", "cut short"),
        ({"scr_log": 2}, "written by a newer release"),
    ],
)
def test_a_log_that_cannot_be_counted(run, line, cause):
    with pytest.raises(SystemExit, match=f"line 2: .*{cause}"):
        run([{"messages": [USER]}, line, {"messages": [USER]}])


def test_the_system_prompt_of_a_messages_body_counts(run):
    (turn,) = run([{"system": SYSTEM, "max_tokens": 2, "messages": [USER]}])["turns"]
    assert turn["prompt_tokens"] > 90


def test_an_empty_id_is_no_id(run):
    line = {"session_id": "", "messages": [USER], "model_parameters": {}}
    assert [turn["session"] for turn in run([line, line])["turns"]] == [
        "conversation 1",
        "conversation 2",
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"session_id": "s", "model": "a"}, {"session_id": "s", "model": "b"}),
        ({"session_id": "s", "user": "ada"}, {"session_id": "s", "user": "bob"}),
        ({"extra_headers": {"X-Session-Id": "a"}}, {"extra_headers": {"x-session-id": "b"}}),
    ],
)
def test_no_reuse_between_models_or_ids_in_headers(run, one, other):
    edited = [*CONVERSATION[:3], {**CONVERSATION[3], "content": "[cleared]"}, *CONVERSATION[4:-1]]
    edited += [{"role": "user", "content": "Go on. " * 9}]
    first, second = {"messages": CONVERSATION[:-1], **one}, {"messages": edited}
    assert run([first, second | one])["turns"][1]["scr"]["edits"] == ["tool_output"]
    assert run([first, second | other])["turns"][1]["scr"]["reason"] == "first_turn"


def test_content_that_is_not_text_is_counted_in_a_warning(run):
    kinds = ["image_url", "text", "image_url", "hologram"]
    parts = ([{"type": kind, "text": "Hi"}] for kind in kinds)
    result = run({"session_id": "s", "messages": [{**USER, "content": each}]} for each in parts)
    assert result["requests"] == 4
    assert result["turns"][2]["scr"]["reason"] == "unsupported_request"
    assert [warning.split(", ")[0] for warning in result["warnings"]] == [
        "line 1 and 1 more: left out content of type 'image_url'",
        "line 4: left out content of type 'hologram'",
    ]


@pytest.mark.parametrize("name", ["Claude Code", "Codex", "pi"])
def test_a_respelt_line_of_a_session_file_is_harmless_or_named(run, name):
    log = list(LOGS[name](CONVERSATION[name == "pi" :]))
    clean = run(log)
    assert not any("left out" in warning for warning in clean["warnings"])
    for index, line in enumerate(log):
        respelt = line["type"].upper()
        changed = [*log[:index], line | {"type": respelt}, *log[index + 1 :]]
        result = run(changed)
        # pi's header is known by its type alone.
        cause = "line 1: a request needs" if respelt == "SESSION" else f"of type '{respelt}'"
        named = any(cause in each for each in result["warnings"])
        assert named or counts(result) == counts(clean), line


def test_compaction_in_session_files(run):
    summary, more = "So far: two files.", [USER, CONVERSATION[-1]]
    compacted = [{**USER, "content": summary}, *CONVERSATION[5:], *more]
    expected = counts(run(formats.chat_log(compacted)))[-1][0]

    history = [item for message in compacted[:-2] for item in formats.items(message)]
    codex = [
        *formats.codex_log(CONVERSATION),
        {"type": "compacted", "payload": {"replacement_history": history}},
    ]
    assert counts(run(codex + list(formats.codex_log(more))[1:]))[-1][0] == expected

    pi = list(formats.pi_log([*CONVERSATION[1:], *more]))
    cut = {
        "type": "compaction",
        "id": "cut",
        "parentId": "e6",
        "summary": summary,
        "firstKeptEntryId": "e4",
    }
    assert counts(run([*pi[:-2], cut, pi[-2] | {"parentId": "cut"}, pi[-1]]))[-1][0] == expected


def test_a_pool_that_never_fills_changes_nothing_and_a_small_one_is_refused(run):
    edited = [{**CONVERSATION[0], "content": "Be kind."}, *CONVERSATION[1:]]
    log = [*formats.chat_log(CONVERSATION), *formats.chat_log(edited)]
    assert counts(run(log, "--pool-tokens", 10**5)) == counts(run(log))
    with pytest.raises(SystemExit, match=r"line 2: .* do not fit into --pool-tokens"):
        run(log, "--pool-tokens", 200)
