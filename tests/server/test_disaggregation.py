"""A prefill server and a decode server, with Mooncake's TCP transport between them."""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.servers import evicted, wait_for
from transformers import AutoConfig

from scr.cli import main
from scr_sglang.releases import release
from scrbench import drafts, pair, screens
from scrbench import server as servers
from scrbench.client import Client, RequestError

slow = pytest.mark.slow
pytestmark = [
    pytest.mark.release,
    pytest.mark.cpu_only,
    pytest.mark.skipif(not release.hands_over_reports, reason="needs SGLang 1.0.1"),
]
SMALL = ["--max-total-tokens", 3072, "--max-running-requests", 4, "--chunked-prefill-size", 128]
CLEARING = [
    "--scr-context-edits",
    '{"edits":[{"type":"clear_tool_uses_20250919","trigger":{"type":"tool_uses","value":1},"keep":{"type":"tool_uses","value":1}}]}',
]


@pytest.fixture(scope="module")
def apart(lab):
    """Only the prefill server clears results, which is a mistake that must not go unseen."""
    env = {"TEST_PATCH": "scrbench.slow_link:install"}
    flags = [*SMALL, "--page-size", 4, "--scr-session-header", "X-SMG-Routing-Key"]
    with lab.serve_apart(*flags, prefill=CLEARING, env=env) as running:
        yield running


def test_chains_of_edits_under_eviction(apart):
    apart.run_chain(10)
    apart.run_chains_until(evicted, 10, 3, 400)


def test_others_get_nothing_approximate_from_either_server(apart, editor):
    session, old = apart.session(), editor.text(600)
    session.send(old)
    assert session.send(old[:100] + old[200:]).approximate_tokens > 300
    for fields in ({}, {"session_id": "another"}):
        assert apart.assert_exact(session.prompt, **fields).report.prefix_tokens >= 100


def test_a_reply_is_computed_again_and_the_rest_is_not(apart, editor):
    session, old = apart.session(), editor.text(500)
    session.send(old)
    session.send(old[:100] + old[200:], 20)
    assert session.send(session.tokens + editor.text(10)).computed_tokens == 30


def test_aborts_during_a_transfer_leave_nothing(apart, editor):
    from scrbench.slow_link import ABORTED

    name, old, before = uuid.uuid4().hex, editor.text(500), apart.server.output().count(ABORTED)

    def send(prompt, rid):
        with suppress(RequestError):
            apart.client.generate(prompt, 200, session_id=name, rid=rid)

    def aborted_three():
        apart.client.generate(old, 1, session_id=name, scr={"exact": True})
        seen, rid = apart.server.output().count("Prefill batch"), uuid.uuid4().hex
        with ThreadPoolExecutor() as threads:
            sent = threads.submit(send, old[:50] + editor.text(9) + old[90:], rid)
            wait_for(lambda: apart.server.output().count("Prefill batch") > seen, 0.001)
            while not sent.done():
                apart.client.post("/abort_request", rid=rid)
        return apart.server.output().count(ABORTED) >= before + 3

    wait_for(aborted_three)
    apart.client.flush()
    assert not any(apart.client.usage().values())
    apart.run_chain(2)


def chat(client, messages, **more):
    body = {"model": "default", "messages": messages, "max_tokens": 3, "temperature": 0}
    return client.http.post("/v1/chat/completions", json=body, **more)


def test_prompts_that_differ_between_the_servers_are_an_error(apart):
    messages = [{"role": "user", "content": "Look."}]
    for number in "abc":
        call = {"id": number, "type": "function", "function": {"name": "see", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": number, "content": "a view, " * 12})
    response = chat(apart.client, messages)
    assert response.status_code == 400
    assert "Give both the same --scr- flags" in response.text


def test_the_report_reaches_a_client_of_sglangs_router(apart):
    pytest.importorskip("sglang_router")
    flags = ["--pd-disaggregation", "--prefill", apart.server.url, apart.bootstrap_port]
    flags += ["--decode", apart.decode.server.url, "--prefill-policy", "manual"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", servers.free_port()]
    spawn = servers.command(sys.executable, "-m", "sglang_router.launch_router")
    turns = [{"role": "user", "content": f"Note {n}: {list(range(n, n + 40))}"} for n in range(4)]
    with servers.running(flags, spawn=spawn, timeout=120) as front:
        client, headers = Client(front.url), {"X-SMG-Routing-Key": "routed"}
        wait_for(lambda: chat(client, turns, headers=headers).is_success)
        edited = chat(client, turns[:1] + turns[2:], headers=headers).json()
    report = edited["sglext"]["scr"]
    assert report["reused_tokens"] > 200
    cached = edited["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == report["prefix_tokens"] + report["reused_tokens"]


def test_a_stock_decode_server_with_a_radix_cache_gets_no_span(lab, apart, editor):
    """It is the last to use this prefill server, which then reuses nothing more."""
    both = pair.Pair()
    both.bootstrap_port = apart.bootstrap_port
    flags = [*SMALL, "--page-size", 4, *both.flags("decode"), "--scr-disable"]
    env = pair.ENV | {"SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES": "12288"}
    with lab.serve(*flags, "--disaggregation-decode-enable-radix-cache", env=env) as stock:
        client, old = both.client(apart.server.url, stock.server.url), editor.text(500)
        for prompt in (old, old[:100] + old[200:], old[:100] + old[300:]):
            reply = client.generate(prompt, session_id="stock")
            assert apart.oracle.exact_error(prompt, reply) < lab.tolerance
    assert "A decode server has a radix cache" in apart.server.output()


@slow
@pytest.mark.parametrize(
    ("family", "draft", "prefill"),
    [
        ("qwen3_5", None, ""),
        ("qwen3_5", "NEXTN", "--scr-hybrid-prefix reuse"),
        ("nemotron_h", None, "--disable-overlap-schedule"),
        ("deepseek_v3", None, ""),
        ("llama", None, "--enable-hierarchical-cache"),
        ("llama", None, "--tp-size 2"),
        ("llama", None, "--optimistic-prefill-attempts 2"),
    ],
)
def test_other_set_ups(lab, tmp_path, family, draft, prefill):
    model, flags = lab.model(family), []
    if draft:
        model, flags = drafts.build(draft, model, tmp_path)
    env = {"SGLANG_TEST_FORCE_OPTIMISTIC_PREFILL_RETRY_PROB": str(0.5 * ("optimistic" in prefill))}
    with lab.serve_apart(*flags, *SMALL, prefill=prefill.split(), model=model, env=env) as running:
        running.run_chain(8, size=500)
        running.run_chains(10, 3, 400)
        assert running.decode.client.info()["disaggregation_mode"] == "decode"


@slow
def test_an_image_is_deleted(lab, editor):
    model = lab.model("qwen3_5_vision")
    first, second = (screens.tokens(AutoConfig.from_pretrained(model), n, 8, 8) for n in (1, 2))
    start, rest = editor.text(100), editor.text(100) + second + editor.text(100)
    with lab.serve_apart(*SMALL, "--skip-server-warmup", model=model) as running:
        session = running.session()
        session.send(start + first + rest)
        assert session.send(start + rest + editor.text(20)).reused_tokens > 150


@slow
def test_the_shadow_and_the_status_of_each_server(lab, editor, capsys):
    with lab.serve_apart(*SMALL, "--scr-shadow", 1, "--enable-metrics") as running:
        old = editor.text(500)
        running.assert_exact(old, session_id="shadowed")
        report = running.assert_exact(old[:100] + old[200:], session_id="shadowed").report
        assert report.shadow_saving > 150
        main(["status", running.server.url])
        assert str(report.shadow_saving) in capsys.readouterr().out
        with pytest.raises(SystemExit, match="ask its prefill servers"):
            main(["status", running.decode.server.url])
