"""Replay edits as the server does, and the planner counts those edits as making room."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import agents, chats, formats
from support.agents import THINKING, by_hand, clear, working

from scr.config import DEFAULT_MODEL
from scrbench import coding

WITH_INPUTS = json.dumps([clear(4, clear_tool_inputs=True)])


@pytest.fixture(scope="module", params=[*chats.TEMPLATES, "no markers"])
def model(request, tmp_path_factory):
    base = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]))
    folder = tmp_path_factory.mktemp("template") / "model"
    if request.param in chats.TEMPLATES:
        return chats.with_template(folder, base, request.param)
    formats.model_with_tools(folder, base)
    source = formats.TEMPLATE.replace("<|im_start|>{{ m.role }}", "").replace("<|im_end|>", "")
    (folder / "chat_template.jinja").write_text(source.replace("<|im_start|>", ""))
    return folder


def log(*requests, route="/v1/chat/completions", **fields):
    bodies = (agents.body(route, each) | {"session_id": "s", **fields} for each in requests)
    return "\n".join(map(json.dumps, bodies))


def reports(result):
    return [turn["scr"] for turn in result["turns"]]


def test_a_policy_equals_the_log_edited_by_hand_and_is_never_a_correction(replay, model):
    requests = [working(steps) for steps in range(4, 9)]
    cleared = [by_hand(own, range(n), range(n)) for n, own in enumerate(requests)]
    ours = replay(log(*requests), "--model", model, "--context-edits", WITH_INPUTS)
    plain, theirs = (replay(log(*own), "--model", model) for own in (requests, cleared))
    assert ours["computed_tokens"]["unedited"] == plain["computed_tokens"]["prefix"]
    assert [turn["prefix"] for turn in ours["turns"]] == [t["prefix"] for t in theirs["turns"]]
    for turn in ours["turns"][1:]:
        assert set(turn["scr"]["edits"]) <= {"tool_output", "shrinking"}
        assert turn["scr"]["computed_tokens"] < 0.5 * turn["prefix"]["computed_tokens"]
    # From a client, the same change to its calls is one that nothing vouches for.
    kinds = {kind for report in reports(theirs) for kind in report["edits"]}
    assert kinds == {"shrinking"} or "correction" in kinds


@pytest.mark.parametrize("place", [0, 1, 5, 6, 7])
def test_a_clients_correction_beside_the_servers_edit_is_still_one(replay, model, place):
    """It is in the instructions, the task, the result that stays next, or the step after that."""
    old, new = working(6), working(7)
    place += 4 * (place > 1)
    old[place]["content"] = f"The limit is 17. {old[place]['content']}"
    new[place]["content"] = f"The limit is 19. {new[place]['content']}"
    _, report = reports(replay(log(old, new), "--model", model, "--context-edits", WITH_INPUTS))
    assert report["edits"][-1] == "correction"


def test_changed_instructions_do_not_hide_behind_a_receipt_but_a_clock_keeps_it(replay, tmp_path):
    base = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]))
    flags = ["--model", chats.with_template(tmp_path / "m", base, "chatml")]
    old, new = working(6), working(7)
    for messages, time in ((old, "09:41"), (new, "09:42")):
        messages[0]["content"] = f"Current time: {time}. {chats.SYSTEM}"
    _, report = reports(replay(log(old, new), *flags, "--context-edits", WITH_INPUTS))
    assert report["edits"] == ["stamp", "tool_output"]
    # This template takes a late system message in place. Others move it to the front.
    front = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    rest = formats.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    (flags[1] / "chat_template.jinja").write_text(f"<|im_start|>system\n{front}<|im_end|>\n{rest}")
    late = [*working(7), chats.said("system", "Never push.")]
    _, report = reports(replay(log(working(6), late), *flags, "--context-edits", WITH_INPUTS))
    assert report["reason"] == "correction"


@pytest.mark.parametrize("change", ["a rule before it", "new first words"])
def test_what_a_client_does_to_the_last_reply_is_not_the_servers(replay, model, change):
    reply = chats.said("assistant", chats.prose("reply", 30))
    first = {"body": json.loads(log(working(6))), "response": {"choices": [{"message": reply}]}}
    changed = {
        "a rule before it": [chats.said("user", "Never push."), reply],
        "new first words": [reply | {"content": f"This is wrong: {reply['content']}"}],
    }
    later = [*working(6), *changed[change], chats.said("user", "Go on."), *agents.step(6)]
    content = f"{json.dumps(first)}\n{log(later)}"
    _, report = reports(replay(content, "--model", model, "--context-edits", WITH_INPUTS))
    assert report["edits"][-1] == "correction"
    assert report["spans"]


def test_results_that_come_back_are_a_correction(replay, model):
    options = [{"context_edits": [clear(keep)]} for keep in (2, 6)]
    lines = (log(working(8 + n), scr=own) for n, own in enumerate(options))
    assert reports(replay("\n".join(lines), "--model", model))[1]["reason"] == "correction"


def test_a_requests_own_edits_and_truncation_need_no_flag(replay):
    own = {"edits": [{"type": "compact_20260112"}, {"type": THINKING}, clear()]}
    result = replay(log(working(5), route="/v1/messages", context_management=own))
    assert result["turns"][0]["context_edits"]["applied_edits"][0]["cleared_tool_uses"] == 3
    assert "compact_20260112" in result["warnings"][0]
    requests = [working(steps) for steps in range(8, 20)]
    content = log(*requests, route="/v1/responses", truncation="auto", max_output_tokens=100)
    result = replay(content, "--context-length", 2100)
    assert max(turn["prompt_tokens"] for turn in result["turns"]) <= 2000
    assert {kind for report in reports(result) for kind in report["edits"]} == {"old_turns"}


def test_a_policy_says_what_it_cannot_edit(replay):
    result = replay(json.dumps({"prompt": "Hello"}), "--context-edits", "auto")
    assert "rendered prompts" in result["warnings"][0]


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_recommended_policy_on_the_shapes_of_real_sessions(replay, traces, tmp_path, count):
    model, lines = coding.write_model("qwen3-4b", tmp_path / "model"), []
    for shape in coding.read_shapes(traces / "session-shapes.jsonl")[:count]:
        lines += map(json.dumps, coding.Agent(shape, coding.Words(model), str(shape.tokens)).log())
    result = replay("\n".join(lines), "--model", model, "--context-edits", "auto")
    tokens, flops = result["computed_tokens"], result["modelled_flops"]
    assert flops["scr"] <= 0.55 * flops["unedited"], flops
    assert tokens["scr"] <= 0.5 * tokens["prefix"], tokens


def test_shapes_are_read_as_people_save_them(tmp_path):
    line, file = '{"messages": [["user", 5, 0], ["assistant", 7, 2]]}', tmp_path / "shapes"
    file.write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    assert [shape.tokens for shape in coding.read_shapes(file)] == [14, 14]
    file.write_text(f"{line}\n{line.replace('user', 'User')}")
    with pytest.raises(ValueError, match=r"line 2: messages\.0\.0"):
        coding.read_shapes(file)
