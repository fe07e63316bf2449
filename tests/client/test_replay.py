import copy
import gc
import gzip
import json
import shutil
import sys
import tracemalloc
from html.parser import HTMLParser

import pytest
from huggingface_hub import hf_hub_download

from scr.config import DEFAULT_MODEL, Settings
from scr.replay.analysis import Analysis, Limits
from scr.replay.entry import Entry, Notes
from scr.replay.render import Renderer

MARKUP = "<script>alert(1)</script>"


def chat(name, turns=4):
    """An agent that replaces each tool result after a turn."""
    messages, bodies = [{"role": "system", "content": "Be brief. " * 20}], []
    messages.append({"role": "user", "content": f"Task of {name}"})
    for turn in range(turns):
        bodies.append({"session_id": name, "messages": copy.deepcopy(messages)})
        call = {"id": f"{name}{turn}", "function": {"name": "ls", "arguments": "{}"}}
        if turn > 1:
            messages[-3]["content"] = MARKUP
        result = " ".join(f"{name} é {turn * line}" for line in range(turn, 40))
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return bodies


def lines(bodies, end="\n"):
    return "".join(json.dumps(body, ensure_ascii=False) + end for body in bodies)


def rewritten(bodies, change):
    return [{**b, "messages": [{**m, **change(m)} for m in b["messages"]]} for b in bodies]


BODIES = [body for pair in zip(chat("a"), chat("b"), strict=True) for body in pair]


def test_counts(replay):
    result = replay(lines(BODIES))
    tokens, last = result["computed_tokens"], result["turns"][-1]
    assert tokens["none"] > tokens["prefix"] > tokens["scr"] > tokens["paper"]
    assert tokens["none"] == sum(turn["prompt_tokens"] for turn in result["turns"])
    assert result["turns"][1]["prefix"]["prefix_tokens"] > 60  # The shared system prompt.
    assert last["edits"] == [last["scr"]["prefix_tokens"]]
    assert len(last["scr"]["spans"]) == 1
    without = replay(lines(BODIES), "--scr-max-spans", 0)["computed_tokens"]
    assert without["scr"] == without["prefix"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + lines(BODIES, "\r\n\r\n"),
        json.dumps(BODIES, indent=2),
        lines({"custom_id": "1", "body": body} for body in BODIES),
        lines({"messages": body["messages"]} for body in BODIES),
        lines(rewritten(BODIES, lambda m: {"content": [{"type": "text", "text": m["content"]}]})),
        lines(rewritten(BODIES, lambda m: {"content": m["content"] or None})),
        lines(BODIES) + lines(BODIES)[:200],
        gzip.compress(lines(BODIES).encode()),
        lines(BODIES).encode("utf-16"),
    ],
    ids=["BOM, CRLF", "array", "batch", "no ids", "parts", "null", "cut off", "gzip", "UTF-16"],
)
def test_other_ways_to_save_the_same_log(replay, content):
    assert replay(content)["computed_tokens"] == replay(lines(BODIES))["computed_tokens"]


def test_a_logged_reply_is_cached(replay):
    first = {"session_id": "s", "messages": [{"role": "user", "content": "Count."}]}
    reply = {"role": "assistant", "content": "one two three " * 30}
    second = {**first, "messages": [*first["messages"], reply, {"role": "user", "content": "Ok"}]}
    logged = {"body": first, "response": {"choices": [{"message": reply}]}}
    turns = replay(lines([logged, second]))["turns"]
    assert turns[0]["generated_tokens"] > 90
    assert turns[1]["scr"]["computed_tokens"] < 16


def test_markup_stays_text_in_the_page(replay, tmp_path):
    replay(lines({**body, "session_id": MARKUP} for body in chat("a")), "--html", tmp_path / "p")
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "p").read_text())
    assert not tags & {"script", "link", "img"}
    assert sum(MARKUP in text for text in texts) == 2  # The session's name, and the edit.


def live_allocations():
    """Python's free lists and its cache of attribute names are bounded, but fill slowly."""
    gc.collect()
    sys._clear_type_cache()
    return len(tracemalloc.take_snapshot().traces)


def test_only_live_sessions_are_kept():
    entries = (Entry(1, {"messages": b["messages"]}, None) for n in range(60) for b in chat(f"{n}"))
    analysis = Analysis(Renderer(DEFAULT_MODEL), Settings(max_sessions=3), Limits(16))
    turns, held = analysis.outcomes(entries, Notes()), []
    tracemalloc.start()
    for _ in turns:
        held.append(live_allocations() if len(held) in (79, 239) else 0)
    tracemalloc.stop()
    assert held[239] - held[79] < 160  # Less than one allocation for each further request.


def test_it_imports_neither_sglang_nor_torch(imports_of, tmp_path):
    (tmp_path / "log").write_text(lines(BODIES))
    assert imports_of("replay", tmp_path / "log") == "[]"


def test_a_model_outside_the_flop_model_is_counted_in_tokens(replay, scr, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(DEFAULT_MODEL, name), tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gptj", "n_embd": 4096, "n_layer": 28}')
    result = replay(lines(BODIES), "--model", tmp_path, "--html", tmp_path / "page.html")
    assert result["computed_tokens"] == replay(lines(BODIES))["computed_tokens"]
    assert result["modelled_flops"] is None
    assert "only tokens are counted" in result["warnings"][0]
    assert "FLOPs" not in scr("replay", tmp_path / "log", "--model", tmp_path)
