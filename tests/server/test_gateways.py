"""The recipes in docs/clients.md, with the real gateways in front of servers with no option set."""

import json
import shutil
import sys
import uuid
from contextlib import contextmanager

import httpx
import pytest
import yaml
from support import chats
from support.servers import wait_for

from scrbench import server as servers

OLD, NEW, _ = chats.MAKING_ROOM["a user's output becomes a placeholder"]
LITELLM_DATA = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS"]
LITELLM_DATA += ["POLICY_TEMPLATES"]


def asker(url, model, key):
    """Sends a chat under a system prompt of the session's own, and returns the report."""
    http = httpx.Client(base_url=url, trust_env=False, timeout=120)

    def ask(chat, session, headers, **fields):
        messages = [chats.said("system", f"Plant {session}."), *chat["messages"][1:]]
        body = {"model": model, "messages": messages, "max_tokens": 1, **fields}
        headers = {"Authorization": f"Bearer {key}", **headers}
        response = http.post("/v1/chat/completions", json=body, headers=headers)
        return response.raise_for_status().json()["sglext"]["scr"]

    return ask


def check_recipe(ask, id_header, ada, others, exact):
    """`ada`, each of `others` and `exact` are headers and body fields."""
    session = uuid.uuid4().hex

    def report(chat, *parts):
        headers = {id_header: session} | {k: v for own, _ in parts for k, v in own.items()}
        return ask(chat, session, headers, **{k: v for _, own in parts for k, v in own.items()})

    assert report(OLD, ada)["reason"] == "first_turn"
    assert report(NEW, ada)["edits"] == ["tool_output"]
    for other in others:
        assert report(NEW, ada, other)["reason"] == "first_turn"
        assert report(NEW, ada, other, exact)["reason"] == "exact"
    longer = chats.followed(OLD, "Thanks.")
    longer["messages"] = longer["messages"][:1] + longer["messages"][3:]
    assert report(longer, ada)["approximate_tokens"]
    forgotten = report(longer, ada, exact)
    assert (forgotten["reason"], forgotten["approximate_tokens"]) == ("exact", 0)


@contextmanager
def router(*workers):
    flags = ["--worker-urls", *(each.server.url for each in workers), "--policy", "manual"]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", servers.free_port()]
    spawn = servers.command(sys.executable, "-m", "sglang_router.launch_router")
    with servers.running(flags, spawn=spawn, timeout=120) as front:

        def healthy():
            listed = httpx.get(f"{front.url}/workers", trust_env=False).json()["workers"]
            return sum(worker["is_healthy"] for worker in listed) == len(workers)

        wait_for(healthy)
        yield front


def test_sglangs_router(lab):
    pytest.importorskip("sglang_router")
    flags = ["--scr-session-header", "X-SMG-Routing-Key"]
    with (
        lab.serve(*flags, reuse=None) as one,
        lab.serve(*flags, reuse=None) as two,
        router(one, two) as front,
    ):
        ask = asker(front.url, str(lab.model()), "ada's key")
        for chat, reason in ((OLD, "first_turn"), (NEW, None)):
            for session in map(str, range(21)):
                assert ask(chat, session, {"X-SMG-Routing-Key": session})["reason"] == reason
        counts = [running.client.usage()["sessions"] for running in (one, two)]
        assert (sum(counts), all(counts)) == (21, True)

        others = [({"Authorization": "Bearer bob's key"}, {}), ({}, {"safety_identifier": "bob"})]
        others += [({f"X-Request-Id-SCR-{name}": "bob"}, {}) for name in ("User", "Cache-Salt")]
        exact = {"X-Request-Id-SCR-Options": json.dumps({"exact": True})}, {}
        check_recipe(
            ask, "X-SMG-Routing-Key", ({"X-Request-Id-SCR-User": "ada"}, {}), others, exact
        )
        salted = {"X-SMG-Routing-Key": "0", "X-Request-Id-SCR-Cache-Salt": "new"}
        assert ask(OLD, "0", salted)["prefix_tokens"] == 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("litellm"), reason="needs LiteLLM's proxy on the PATH")
def test_litellm(lab, tmp_path):
    key = f"sk-{uuid.uuid4().hex}"
    with lab.serve(reuse=None) as running:
        target = {"model": "hosted_vllm/default", "api_base": f"{running.server.url}/v1"}
        config = {
            "model_list": [{"model_name": "default", "litellm_params": target}],
            "general_settings": {"master_key": key, "forward_client_headers_to_llm_api": True},
            "litellm_settings": {"add_user_information_to_llm_headers": True},
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        offline = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_DATA}
        flags, spawn = ["--config", tmp_path / "config.yaml"], servers.command("litellm")
        with servers.running(flags, offline, spawn, 300, "/health/liveliness") as front:
            ask, ada = asker(front.url, "default", key), ({}, {"user": "ada"})
            others = [({}, {field: "bob"}) for field in ("user", "safety_identifier", "cache_salt")]
            in_body, in_header = ({}, {"scr": {"exact": True}}), {"X-SCR-Options": '{"exact":true}'}
            check_recipe(ask, "X-Session-Id", ada, others, in_body)
            check_recipe(ask, "X-Claude-Code-Session-Id", ada, others, (in_header, {}))
