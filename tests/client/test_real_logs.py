"""Logs as programs write them and as disks keep them: several, out of order, cut and damaged."""

import gzip
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import chats, formats

from scr.config import DEFAULT_MODEL
from scr.replay.entry import Notes
from scr.replay.log import read_log
from scr.replay.render import Renderer

LOGS = Path(__file__).parent / "logs"
OLD, NEW, _ = chats.MAKING_ROOM["a user's output becomes a placeholder"]


def said(text, **more):
    return {"messages": [{"role": "user", "content": text}], **more}


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(*paths):
    entries = list(read_log(list(map(str, paths)), notes := Notes()))
    return entries, list(notes)


def texts(entry):
    return [message["content"] for message in entry.body["messages"]]


def column(result, name):
    return [turn[name] for turn in result["turns"]]


def test_an_older_file_of_pi():
    entries, notes = read(LOGS / "pi.jsonl")
    assert [entry.body["model"] for entry in entries] == ["small"] * 3 + ["large"] * 2
    assert [entry.usage for entry in entries] == [355, 504, 545, 594, 453]
    summary, *kept = texts(entries[-1])  # This is what pi sent after its compaction.
    assert summary.startswith("Reply 5.")
    assert kept == [texts(entries[-2])[-1], "Reply 4.", "Thanks."]
    assert len(notes) == 1  # It has no system prompt.


def test_a_folder_of_claude_code_has_the_subagent_between_its_parents_requests(scr):
    result = json.loads(scr("replay", LOGS / "claude", "--json"))
    assert ["/" in name for name in column(result, "session")] == [False, True, False]
    assert ["subagents" in name for name in column(result, "file")] == [False, True, False]
    assert column(result, "logged_prompt_tokens")[1:] == [2174, 2842]
    assert not any("skipped" in each or "left out" in each for each in result["warnings"])


def test_litellms_spend_rows(replay):
    rows = (LOGS / "litellm-spend.jsonl").read_text().splitlines()
    result = replay("\n".join(reversed(rows)))  # Its exports have the newest first.
    assert column(result, "line") == [5, 4, 3, 2, 1]
    named = ["9d1f0c1e-3b7a-4d0e-9a51-0e6f5b7f2a19", "mine"]  # By the client, in headers.
    assert column(result, "session") == ["conversation 1"] * 3 + named
    assert result["by_edit"]["tool_output"]["saved_safe"] > 100
    assert result["warnings"] == [
        "line 1 and 3 more: LiteLLM has cut long strings (litellm_truncated), so the counts are "
        "too low: raise MAX_STRING_LENGTH_PROMPT_IN_DB"
    ]


def test_three_programs_logs_of_one_chat_agree_and_are_compared_with_their_usage(replay, scr):
    names = "litellm-payloads.jsonl", "otel-console.json", "otel-otlp.json"
    results = [replay((LOGS / name).read_bytes()) for name in names]
    results.append(replay((LOGS / names[2]).read_text().replace('"chat"', '"CHAT"')))
    for result in results:
        assert column(result, "prompt_tokens") == column(results[0], "prompt_tokens")
        assert result["warnings"] == []
        assert result["usage"] == {
            "requests": 3,
            "logged_tokens": 741 + 934 + 237,
            "replayed_tokens": result["computed_tokens"]["none"],
        }
    assert "The log's usage has 1,912 prompt tokens in 3" in scr("replay", LOGS / names[0])


def test_a_proxys_envelope_with_a_number_for_an_id_and_options_in_a_header(replay):
    def logged(chat, **headers):
        request = {"body": json.dumps(chat | {"session_id": 7}), "headers": headers}
        return {"request": request, "response": {"body": {"usage": {"prompt_tokens": 5}}}}

    result = replay(lines([logged(OLD), logged(NEW)]))
    assert column(result, "session") == ["7", "7"]
    assert column(result, "logged_prompt_tokens") == [5, 5]
    assert result["turns"][1]["scr"]["spans"]
    for header, reason in [
        ({"X-SCR-Options": '{"exact": true}'}, "exact"),
        ({"x-request-id-scr-options": {"max_spans": 0}}, "max_spans"),
        ({"X-SCR-Cache-Salt": "other"}, "first_turn"),
    ]:
        assert (
            replay(lines([logged(OLD), logged(NEW, **header)]))["turns"][1]["scr"]["reason"]
            == reason
        )


def test_files_and_their_lines_are_read_in_the_order_of_time(tmp_path):
    spellings = [
        lambda n: 1_800_000_000 + n,
        lambda n: (1_800_000_000 + n) * 1000,
        lambda n: str((1_800_000_000 + n) * 10**9),
        lambda n: f"2027-01-15T08:00:{n:02}Z",
        lambda n: f"2027-01-15 10:00:{n:02}+02:00",
    ]
    values = [{"timestamp": spellings[n % 5](n), "body": said(str(n))} for n in range(60)]
    random.Random(0).shuffle(values)
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.JSONL").write_text(lines(values[:20]))
    (tmp_path / "deep" / "b.log.1").write_text(lines(values[20:40]))
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(lines(values[40:]).encode()))
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    entries, notes = read(tmp_path, tmp_path / "a.JSONL")
    assert [texts(entry) for entry in entries] == [[str(n)] for n in range(60)]
    assert [note.split(":")[0] for note in notes] == [f"{tmp_path / 'settings.json'}, line 1"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"messages": oops}', "not JSON"),
        ('{"messages": [{"role": "user", "content": "Hel', "cut off"),
        ('{"messages": [', "cut off"),
        ('{"body": ', "cut off"),
        ('{"messages": [],}', "not JSON"),
        ('{"a": ' * 5000, "nested too deeply"),
        ('INFO sent {"messages": [oops', "not JSON after its prefix"),
        ("[10:00:00] Receive: obj=GenerateReqInput(text='Hel", "cut short"),
        ('{"prompt": "\udcff"}', "not UTF-8"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"question": "x"}', "a request needs"),
        ('{"messages": [{"role": "user", "content": [{"type": "text"}]}]}', "key 'text'"),
        ('{"prompt": [1, "a"]}', "a prompt or reply must be text or tokens"),
        ('{"input": [7]}', "this request has a value of the wrong type"),
        ('{"messages": [{"role": "user"}], "scr": {"k": 1}}', "scr.k: unknown key"),
        ('{"call_type": "completion", "messages": {}}', "LiteLLM has not stored the prompt"),
        ('{"type": "message", "id": "a", "parentId": null}', "pi session lacks the key 'message'"),
        ('{"attributes": {"gen_ai.operation.name": "x", "gen_ai.input.messages": []}}', "'x'"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_line_that_cannot_be_read_is_counted_and_costs_no_other(replay, bad, cause):
    log = f"{lines([said('a')])}{bad}\n{lines([said('b')])}{bad}\n{lines([said('c')])}"
    result = replay(log.encode(errors="surrogateescape"))
    assert column(result, "line") == [1, 3, 5]
    (warning,) = result["warnings"]
    assert re.match(
        f"line 2 and 1 more: .*{cause}.*left out|line 2 and 1 more: left out.*{cause}", warning
    )
    with pytest.raises(SystemExit, match="holds no requests; line 1: "):
        replay(bad.encode(errors="surrogateescape"))


def test_a_response_that_is_cut_off_costs_only_the_reply(replay):
    result = replay(lines([{"body": said("a"), "response": '{"choices": [{"mess'}]))
    assert column(result, "generated_tokens") == [0]
    assert result["warnings"][0].startswith("line 1: its response is cut off")


def test_damage_within_an_indented_array(replay):
    text = json.dumps([said(letter) for letter in "abc"], indent=2).replace('"b"', '"b')
    result = replay(text)
    assert (column(result, "line"), len(result["warnings"])) == ([2, 18], 1)


@pytest.mark.parametrize("damage", ["trailer cut", "middle cut", "bytes changed"])
def test_a_damaged_gzip_is_read_as_far_as_it_goes(replay, damage):
    rng = random.Random(0)
    whole = gzip.compress(lines(said(rng.randbytes(60).hex()) for _ in range(200)).encode())
    half = len(whole) // 2
    content, least = {
        "trailer cut": (whole[:-8], 200),
        "middle cut": (whole[:half], 90),
        "bytes changed": (whole[:half] + b"\xff" * 64 + whole[half + 64 :], 80),
    }[damage]
    result = replay(content)
    assert column(result, "line")[:least] == list(range(1, least + 1))
    assert any("the gzip file is damaged" in warning for warning in result["warnings"])


def test_half_of_a_surrogate_pair_loses_no_request(replay):
    def log(sign):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": sign})}}
        reply = {"role": "assistant", "content": sign, "tool_calls": [call]}
        return lines([{"prompt": f"a{sign}"}, {"messages": [*said(sign)["messages"], reply]}])

    result = replay(log("\ud83d"))
    assert result["turns"][0] == replay(log("\ufffd"))["turns"][0]
    assert result["requests"] == 2
    assert "line 1 and 1 more: half of a surrogate pair is counted as U+FFFD" in result["warnings"]


def test_a_huge_request_is_left_out_within_a_small_memory(tmp_path):
    rng = random.Random(0)
    huge = " ".join(rng.randbytes(5).hex() for _ in range(2_000_000))
    (tmp_path / "log").write_text(lines([said(huge), said("Hi")]))
    command = f"ulimit -v 1500000; exec {sys.executable} -m scr replay {tmp_path / 'log'} --json"
    result = json.loads(subprocess.check_output(["bash", "-c", command]))
    assert result["warnings"] == [
        "line 1: it is over the limit of 2,097,152 tokens; it was left out"
    ]
    assert result["requests"] == 1


def test_a_long_text_has_the_same_tokens_in_pieces():
    renderer, text = Renderer(DEFAULT_MODEL), "The quick brown fox,  again.\n" * 40_000
    assert (
        renderer.encode(text).tolist()
        == renderer.tokenizer.encode(text, add_special_tokens=False).ids
    )


def test_what_the_template_drops_of_tools_is_counted(replay, tmp_path):
    base = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"])
    model = formats.model_with_tools(tmp_path / "model", base)
    conversation = json.loads(json.dumps(formats.CONVERSATION))
    conversation[2]["tool_calls"][0]["function"]["arguments"] = json.dumps({"text": "word " * 300})
    log = lines(formats.chat_log(conversation, [{**formats.TOOLS[0], "description": "cat " * 300}]))
    shown, dropped = replay(log, "--model", model), replay(log)
    for name in ("prompt_tokens", "generated_tokens"):
        assert column(dropped, name) == pytest.approx(column(shown, name), rel=0.15)
    assert shown["warnings"] == []
    assert re.search(r"drops tools .* or [67]\d% .* are counted as JSON", dropped["warnings"][0])


def test_a_little_that_the_template_drops_is_left_out_as_on_the_server_and_told(replay):
    log = lines(formats.chat_log([said("Hi " * 500)["messages"][0], *formats.CONVERSATION[2:]]))
    result, without = replay(log), replay(log.replace('"tool_calls"', '"_"'))
    assert result["computed_tokens"] == without["computed_tokens"]
    assert re.search(r"calls: \d\d tokens, or \d% .* are left out", result["warnings"][0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"index_topk": 2048}, "its sparse-attention indexer"),
        ({"text_config": {"attention_chunk_size": 8192}}, "its chunked attention"),
        ({"layer_types": ["mamba", "attention"]}, "its recurrent layers"),
        ({"rope_scaling": {"type": "longrope"}}, "its longrope position embedding"),
        ({"layer_types": ["attention"], "mamba_d_state": 128}, None),
    ],
)
def test_a_model_that_the_server_refuses(replay, tmp_path, config, cause):
    model = shutil.copytree(
        snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]),
        tmp_path / "m",
        ignore=shutil.ignore_patterns("*.safetensors"),
    )
    (model / "config.json").write_text(json.dumps(config))
    first = replay(lines([said("Hi")]), "--model", model)["warnings"][0]
    assert (f"is refused by the server for {cause}," in first) if cause else "refused" not in first


def test_the_saving_by_kind_of_edit_adds_up_under_both_policies(replay):
    wrong, right, *_ = next(iter(chats.CORRECTIONS.values()))
    log = [chat | {"session_id": "a"} for chat in (OLD, NEW, chats.followed(NEW, "Thanks."))]
    log += [chat | {"session_id": "b", "cache_salt": "b"} for chat in (wrong, right)]
    result = replay(lines(log))
    tokens, kinds = result["computed_tokens"], result["by_edit"]
    assert {kind: own["requests"] for kind, own in kinds.items()} == {
        "none": 3,
        "tool_output": 1,
        "correction": 1,
    }
    assert kinds["none"]["saved_all"] == kinds["correction"]["saved_safe"] == 0
    assert kinds["correction"]["saved_all"] > 0
    for arm in ("safe", "all"):
        assert sum(own[f"saved_{arm}"] for own in kinds.values()) == tokens["prefix"] - tokens[arm]
        assert replay(lines(log), "--scr-reuse", arm)["computed_tokens"] == tokens | {
            "scr": tokens[arm]
        }
