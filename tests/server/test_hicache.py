"""HiCache, and sessions that park in its host memory."""

import pytest

from scrbench import drafts
from scrbench.client import Client
from scrbench.edits import Editor

pytestmark = pytest.mark.cpu_only

POOL = 1536
HICACHE = ["--enable-hierarchical-cache", "--hicache-ratio", 12, "--max-total-tokens", POOL]
HICACHE += ["--max-running-requests", 2, "--max-mamba-cache-size", 12, "--enable-metrics"]
SETUPS = {
    "llama": ["--page-size", 16, "--hicache-write-policy", "write_back"],
    "qwen3_5": [],
}


@pytest.fixture(
    scope="module", params=[pytest.param("llama", marks=pytest.mark.variant), "qwen3_5"]
)
def server(request, lab):
    env = {"TEST_PATCH": "support.faults:poison_what_is_freed"}
    flags = [*HICACHE, *SETUPS[request.param], "--admin-api-key", "admin"]
    with lab.serve(*flags, model=lab.model(request.param), env=env) as running:
        running.client = Client(running.server.url, "admin")
        running.hybrid = request.param == "qwen3_5"
        yield running


def crowd_out(server, editor):
    """Fill the device with others' entries, and a hybrid's states too."""
    for size in [130] * 12 * server.hybrid + [POOL - 64]:
        server.client.generate(editor.text(size), 1)
    usage = server.client.usage()
    assert usage["idle_slots"] < 64
    return usage


@pytest.mark.release
def test_a_parked_session_is_as_one_never_evicted(server, editor):
    server.client.flush()
    session, turns = server.session(cache_salt="stays"), []
    prompt = editor.text(400)
    for cut in (40, 0, 25, 30):  # The second edit is an append.
        session.send(prompt)
        turns.append((prompt, session.reply))
        prompt = session.tokens[:90] + session.tokens[90 + cut :] + editor.text(30)
    server.client.flush()
    session = server.session(cache_salt="parks")
    for number, (prompt, expected) in enumerate(turns):
        report = session.send(prompt)
        assert bool(report.spans) == (number > 0)
        assert report == expected.report
        got, wanted = (
            [logprob for logprob, *_ in reply.meta["output_token_logprobs"]]
            for reply in (session.reply, expected)
        )
        assert got == pytest.approx(wanted, abs=1e-5)
        usage = crowd_out(server, editor)
        assert usage["parked_slots"] > 200 or not number
    assert bool(usage["parked_snapshots"]) == server.hybrid
    metrics = server.client.metrics()
    assert metrics["slots:parked"] == usage["parked_slots"]
    assert metrics["parked_snapshots"] == usage["parked_snapshots"]
    server.assert_exact(session.tokens, cache_salt="parks")  # No tier has them for others.


@pytest.mark.release
def test_a_prefix_from_the_host_is_reported(server, editor):
    session = server.session()
    session.send(editor.text(400))
    crowd_out(server, editor)
    report = session.send(session.tokens + editor.text(10))
    assert report.computed_tokens <= 32
    assert report.approximate_tokens == 0


@pytest.mark.parametrize("ending", ["exact", "close", "flush", "weights"])
def test_nothing_is_left_in_any_tier(server, editor, ending):
    server.client.flush()
    session, old = server.session(), editor.text(400)
    session.send(old)
    session.send(old[:50] + old[90:])
    assert crowd_out(server, editor)["parked_slots"] > 200
    if ending == "exact":
        server.assert_exact(session.tokens[:9], session_id=session.id, scr={"exact": True})
    elif ending == "close":
        server.client.post("/close_session", session_id=session.id)
    elif ending == "flush":
        server.client.flush()
    else:
        body = {"model_path": str(server.model), "flush_cache": False}
        server.client.post("/update_weights_from_disk", **body)
    usage = server.client.usage()
    assert usage["parked_slots"] == usage["parked_snapshots"] == 0
    assert not session.send(session.tokens).spans


def test_sessions_that_need_four_times_the_pool(server):
    def computed(order):
        server.client.flush()
        editors = [Editor(seed) for seed in range(12)]
        texts, total = [editor.text(POOL // 3) for editor in editors], 0
        for number, turn in order:
            prompt = editors[number].edit(texts[number], POOL // 3) if turn else texts[number]
            reply = server.client.generate(prompt, 1, session_id=str(number))
            texts[number] = prompt + reply.tokens
            total += reply.report.computed_tokens * bool(turn)
        return total

    one_by_one = [(number, turn) for number in range(12) for turn in range(3)]
    assert computed(sorted(one_by_one, key=lambda pair: pair[1])) <= 1.1 * computed(one_by_one)


@pytest.mark.slow
def test_a_hybrid_with_mtp_hicache_and_an_fp8_cache(lab, editor, tmp_path):
    model, flags = drafts.build("NEXTN", lab.model("qwen3_5"), tmp_path)
    flags += [*HICACHE, "--kv-cache-dtype", "fp8_e4m3"]
    with lab.serve(*flags, model=model, env={"SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": "1"}) as server:
        server.hybrid, old, replies = True, editor.text(400), []
        for parks in (False, True):
            fields = {"session_id": "one", "cache_salt": str(parks)}
            server.client.generate(old, **fields)
            first = server.client.generate(old[:50] + old[90:], **fields)
            assert first.report.reused_tokens > 200
            assert not parks or crowd_out(server, editor)["parked_snapshots"]
            replies.append(server.client.generate(old[:30] + old[90:], 24, **fields))
        assert replies[0].report == replies[1].report
        assert replies[1].report.reused_tokens > 150
        # The same drafts, so the draft's entries came back too.
        for field in ("output_token_logprobs", "spec_correct_drafts_histogram"):
            assert replies[0].meta[field] == replies[1].meta[field]


def test_relocation_waits_for_the_last_layer_of_a_load(lab, editor):
    """No CPU shows the race, so this server's loads land only when they are waited for."""
    env = {"TEST_PATCH": "support.faults:layers_load_when_waited_for"}
    with lab.serve(*HICACHE, env=env) as server:
        server.hybrid, session, old = False, server.session(), editor.text(400)
        session.send(old)
        crowd_out(server, editor)
        # SGLang loads the first prompt's prefix, and the second moves those very entries.
        _, edit = session.send_together([[*old, 7, 7, 7, 7, 7, 7], old[100:]])
        assert edit.reused_tokens > 200


def test_parking_holds_up_no_one_and_lands_before_its_slots_are_written(lab, editor):
    env = {"TEST_PATCH": "support.faults:copies_to_the_host_take_their_time"}
    with lab.serve(*HICACHE, env=env) as server:
        server.hybrid, session = False, server.session()
        session.send(editor.text(400))
        for _ in range(2):
            assert session.send(session.tokens[:50] + session.tokens[90:]).reused_tokens > 150
            assert server.client.usage()["parked_slots"] > 250  # Before any eviction.
            crowd_out(server, editor)
        assert session.send(session.tokens + editor.text(5)).computed_tokens < 10
