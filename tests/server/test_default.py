"""With no option set: corrections are exact, making room is reused, and retries change nothing."""

import ast
import json
import subprocess
import sys
import uuid

import pytest
from support import chats
from support.other_templates import CHAT
from support.servers import ROOT
from transformers import AutoConfig

from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scrbench import screens, traffic, workloads
from traffic import FLAGS

CORRECTIONS = ["a rule deleted", "a rule inserted", "a long rule deleted", "another system prompt"]
CORRECTIONS += ["a turn retracted", "secret in the user's text", "tracker in the tool's text"]
CORRECTIONS += [f"age in the {role}'s text" for role in ("system", "user", "assistant", "tool")]
MAKING_ROOM = ["tool output becomes a placeholder", "a user's output becomes a count"]
MAKING_ROOM += ["reasoning in the content", "the oldest turns", "a labelled summary"]
MAKING_ROOM += ["a clock in the system prompt", "a UUID in a message", "a rule moves"]
MAKING_ROOM += ["short tools in the order (3, 1, 4, 2)"]
# The planner's own tests have all templates.
IN_CI = {"chatml": (), "harmony": (), "gemma": pytest.mark.release}


@pytest.fixture(scope="module")
def dense(lab):
    with lab.serve(reuse=None) as running:
        yield running


@pytest.fixture(scope="module")
def hybrid(lab):
    flags = [*FLAGS, "--context-length", 8192, "--skip-server-warmup"]
    with lab.serve(*flags, model=lab.model("qwen3_5_vision"), reuse=None) as running:
        yield running


@pytest.fixture(params=["dense", "hybrid"])
def either(request):
    running = request.getfixturevalue(request.param)
    running.client.flush()
    return running


def tokens(running, body):
    return Renderer(str(running.model)).prompt(Entry(0, body, None)).tolist()


def top(reply):
    return [value for own in reply.meta["output_top_logprobs"] for value, *_ in own]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=IN_CI.get(name, pytest.mark.slow)) for name in chats.TEMPLATES],
)
def test_chats_in_each_kind_of_template(lab, tmp_path, name):
    """Half of the servers take their template from a flag."""
    base = lab.model(vocab_size=chats.VOCABULARY)
    model, flags = chats.with_template(tmp_path / "model", base, name), []
    if name in ("gemma", "harmony"):
        flags = ["--chat-template", (model / "chat_template.jinja").rename(tmp_path / "t.jinja")]

    def ask(body, **fields):
        fields |= {"model": "any", "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
        response = running.client.post("/v1/chat/completions", **body, **fields).json()
        (first,) = response["choices"][0]["logprobs"]["content"]
        return response["sglext"]["scr"], [each["logprob"] for each in first["top_logprobs"]]

    with lab.serve(*flags, model=model, reuse=None) as running:
        for case in [*CORRECTIONS, *MAKING_ROOM]:
            old, new, kind = (chats.CORRECTIONS | chats.MAKING_ROOM)[case]
            session = {"session_id": case, "cache_salt": case, "temperature": 1}
            ask(old, **session)
            report, logprobs = ask(new, **session)
            assert report["edits"] == [kind], case
            if kind == "correction":
                _, cold = ask(new, cache_salt=uuid.uuid4().hex, temperature=1)
                assert logprobs == pytest.approx(cold, abs=lab.tolerance), case
            assert report["reason"] == ("correction" if kind == "correction" else None), case


def test_markers_are_learnt_from_templates_that_are_no_jinja_file(lab):
    found = lab.call("support.other_templates:all_parts")
    assert found["conversation"] == found["deepseek"] == CHAT
    assert found["mistral"][-3:] == CHAT[1:]


def test_a_redacted_pin_stays_forgotten(either):
    old, new, _ = chats.CORRECTIONS["secret in the user's text"]
    session = either.session()
    session.send(tokens(either, old))
    assert session.send(tokens(either, new)).reason == "correction"
    for turn in range(4):
        assert either.oracle.exact_error(session.prompt, session.reply) < either.lab.tolerance
        new = chats.followed(new, chats.prose(turn))
        assert session.send(tokens(either, new)).approximate_tokens == 0


def test_a_correction_in_an_approximate_session(either):
    def chat(output, age):
        later = chats.turn(2, chats.prose(2, 30)), chats.turn(3, f"Age: {age}.")
        return tokens(either, chats.chat(chats.turn(1, output), *later))

    session, prompt = either.session(), chat("[output cleared]", 19)
    session.send(chat(chats.log(1), 17))
    before = chat("[output cleared]", 17)
    assert session.send(before).edits == ("tool_output",)
    report = session.send(prompt)
    changed = next(
        n for n, pair in enumerate(zip(before, prompt, strict=False)) if len({*pair}) > 1
    )
    assert report.edits == ("correction",)
    assert all(span.end <= changed for span in report.spans)
    assert session.send(chat("[output cleared]", 21), scr={"reuse": "all"}).spans[-1].end > changed


def test_a_reply_that_comes_back_in_other_tokens(either, editor):
    session = either.session()
    session.send(editor.text(300), 200)
    prompt = session.tokens[:305] + editor.text(2) + session.tokens[306:]
    for _ in range(3):
        assert session.send(prompt + editor.text(30)).approximate_tokens == 0
        prompt = session.tokens


@pytest.mark.parametrize("appends", [0, 1])
def test_a_retry_gives_the_same_answer(either, editor, appends):
    """Repeated tokens count as mentions, whose repair depends on what the radix cache holds."""
    old, more, following = editor.text(200) * 2 + editor.text(500), editor.text(40), []
    old[420:440] = old[160:180]
    for tries in (1, 5):
        session, answers = either.session(cache_salt=str(tries)), []
        session.send(old)
        prompt = old[:150] + old[250:] + more
        if appends:
            session.send(prompt)
            prompt = session.tokens + more
        for _ in range(tries):
            assert session.send(prompt).approximate_tokens
            answers.append(top(session.reply))
        assert answers == [pytest.approx(answers[0], abs=either.lab.tolerance)] * tries
        session.send(session.tokens + more)
        following.append(top(session.reply))
    assert following[0] == pytest.approx(following[1], abs=either.lab.tolerance)


def test_a_subagent_borrows_its_parents_entries(either, editor):
    session, old, name = either.session(), editor.text(3000), str(uuid.uuid4())
    session.fields = {}
    try:
        either.client.http.headers.update({"session-id": name, "thread-id": name})
        session.send(old)
        session.send(old[:300] + old[500:] + editor.text(20))
        context = session.tokens
        for thread in ("one", "two", name):
            either.client.http.headers["thread-id"] = thread
            assert session.send(context + editor.text(60)).computed_tokens <= 125
    finally:
        del either.client.http.headers["session-id"], either.client.http.headers["thread-id"]
    assert either.client.usage()["sessions"] == 3
    either.client.post("/close_session", session_id=name)
    assert not any(either.client.usage().values())


@pytest.mark.cpu_only
def test_an_image_may_go_but_not_change(hybrid, editor):
    config, (a, b) = AutoConfig.from_pretrained(hybrid.model), (editor.text(200) for _ in "ab")
    image, other = (screens.tokens(config, seed, 8, 8) for seed in (1, 2))
    for middle, kind in ((editor.text(4), "image"), ([], "image"), (other, "correction")):
        session = hybrid.session(cache_salt=uuid.uuid4().hex)
        session.send(a + image + b)
        report = session.send(a + middle + b + editor.text(20))
        assert (report.edits, bool(report.spans)) == ((kind,), kind == "image")


def computed(running, turns, **fields):
    fields |= {"session_id": uuid.uuid4().hex, "cache_salt": uuid.uuid4().hex}
    return sum(running.client.timed(turn, 1, **fields).report.computed_tokens for turn in turns)


@pytest.mark.cpu_only
def test_the_screenshots_workload_is_reused_as_after_any_edit(hybrid):
    (script,) = workloads.screenshots(AutoConfig.from_pretrained(hybrid.model), 0.1, 1).scripts(0)
    unguarded = computed(hybrid, script.turns, scr={"reuse": "all"})
    assert computed(hybrid, script.turns) == pytest.approx(unguarded, rel=0.02)


def test_the_readmes_example_is_reused(dense):
    command = [sys.executable, ROOT / "examples" / "client.py", f"{dense.server.url}/v1"]
    report = ast.literal_eval(subprocess.check_output(command, text=True).strip().splitlines()[-1])
    assert (report["edits"], report["reason"]) == (["tool_output"], None)
    assert report["reused_tokens"] > report["computed_tokens"] / 2


@pytest.mark.parametrize("name", ["reference", "agent"])
def test_the_benchmarks_edits_are_reused(dense, name):
    (workload,) = workloads.synthetic(name, 0.05, 1)
    (script,) = workload.scripts(0)
    turns = [script.before, *script.turns]
    most = len(script.before) + 300 * len(script.turns)
    assert computed(dense, turns) == computed(dense, turns, scr={"reuse": "all"}) < most


def test_a_real_trace_is_reused_as_after_any_edit(dense, traces):
    def replay(*flags):
        command = [sys.executable, "-m", "scr", "replay", traces / "swe-agent.jsonl", "--json"]
        return json.loads(subprocess.check_output([*command, *flags]))["turns"]

    def computed(turns, arm):
        return [turn[arm]["computed_tokens"] for turn in turns]

    unguarded = computed(replay("--model", dense.model, "--scr-reuse", "all"), "scr")
    default = replay("--url", dense.server.url)
    assert computed(default, "live") == computed(default, "scr")
    more = [n - least for n, least in zip(computed(default, "live"), unguarded, strict=True)]
    # The difference is a file that is read again, which is new text.
    assert len(more) - more.count(0) == 1
    assert 0 < sum(more) < 250


def test_replay_sizes_the_repair_as_the_server_does(dense, editor, tmp_path):
    old = editor.text(4000)
    new = [token + (place % 150 == 75) for place, token in enumerate(old)]
    bodies = ({"session_id": "s", "prompt": each, "scr": {"reuse": "all"}} for each in (old, new))
    (tmp_path / "log").write_text("\n".join(map(json.dumps, bodies)))
    command = [sys.executable, "-m", "scr", "replay", tmp_path / "log", "--json"]
    turn = json.loads(subprocess.check_output([*command, "--url", dense.server.url]))["turns"][1]
    assert turn["scr"]["computed_tokens"] == turn["live"]["computed_tokens"] < 500


@pytest.mark.parametrize("model", ["dense", "hybrid"])
@pytest.mark.slow
def test_no_kind_of_traffic_costs_more_than_stock(request, model):
    client = request.getfixturevalue(model).client
    shares = {k.__name__: max(traffic.compare(client, k).values()) for k in traffic.LIMITS[model]}
    assert {name: share for name, share in shares.items() if share > 1.05} == {}
