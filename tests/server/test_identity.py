"""Whose request it is: on every route, and by the ids that agents already send."""

import json
import uuid

import pytest

pytestmark = pytest.mark.release

TAIL = " ".join(
    f"Crate {number * 7 % 31} went to bay {number % 5} at {number}." for number in range(14)
)


@pytest.fixture(scope="module")
def server(lab):
    flags = ["--scr-session-header", "X-Gateway-Key", "--scr-session-header", "X-Session-Id"]
    flags += ["--tool-call-parser", "qwen", "--constrained-json-disable-any-whitespace"]
    flags += ["--enable-response-store", "--scr-infer-sessions"]
    with lab.serve(*flags, reuse=None) as running:
        yield running


def new():
    return uuid.uuid4().hex


def texts():
    """A text, and the same without its secret."""
    head = f"Log {uuid.uuid4().int % 10**12}. "
    return head + "The code of the vault is 4711. " * 8 + TAIL, f"{head}[removed] {TAIL}"


def body_for(route, text, model):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "model": model}
    sampling = {"sampling_params": {"max_new_tokens": 2}}
    ollama = {"model": model, "stream": False, "options": {"num_predict": 2}}
    return {
        "/generate": {"text": text, **sampling},
        "/vertex_generate": {"instances": [{"text": text}], "parameters": sampling},
        "/v1/completions": {"prompt": text, "max_tokens": 2, "model": model},
        "/v1/responses": {"input": text, "max_output_tokens": 4, "model": model},
        "/api/chat": {"messages": chat["messages"], **ollama},
        "/api/generate": {"prompt": text, **ollama},
    }.get(route, chat)


def post(running, route, text, headers=None, **fields):
    body = body_for(route, text, str(running.model)) | fields
    return running.client.http.post(route, json=body, headers=headers).raise_for_status().json()


def report(running, route, text, headers=None, **fields):
    response = post(running, route, text, headers, **fields)
    response = response["predictions"][0] if "predictions" in response else response
    return (response.get("sglext") or response["meta_info"])["scr"]


ROUTES = ["/generate", "/vertex_generate", "/v1/completions", "/v1/chat/completions"]
ROUTES += ["/invocations", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"]


@pytest.mark.parametrize("route", ROUTES)
def test_exact_forgets_on_every_route(server, route):
    for exact in ({"scr": {"exact": True}}, {"headers": {"X-SCR-Options": '{"exact": true}'}}):
        (old, edited), session = texts(), new()
        report(server, route, old, session_id=session)
        assert report(server, route, edited, session_id=session)["approximate_tokens"]
        forgotten = report(server, route, edited, session_id=session, **exact)
        assert (forgotten["reason"], forgotten["approximate_tokens"]) == ("exact", 0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_correction_is_exact_on_every_route_unless_all_is_asked_for(server, route):
    (old, _), session = texts(), new()
    report(server, route, old, session_id=session)
    corrected = report(server, route, old.replace("4711", "0815", 1), session_id=session)
    assert (corrected["reason"], corrected["edits"]) == ("correction", ["correction"])
    again = old.replace("4711", "1234", 1)
    assert report(server, route, again, session_id=session, scr={"reuse": "all"})["spans"]


@pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    "owner",
    [
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"metadata": {"user_id": name}},
        lambda name: {"headers": {"Authorization": f"Bearer {name}"}},
        lambda name: {"headers": {"x-api-key": name}},
    ],
    ids=["user", "safety_identifier", "user_id", "bearer", "x-api-key"],
)
def test_two_people_with_one_id_stay_apart(server, route, owner):
    (old, edited), session, (ada, bob) = texts(), {"session_id": "1"}, (new(), new())
    report(server, route, old, **session, **owner(ada))
    assert report(server, route, f"{edited} Hi.", **session, **owner(bob))["reason"] == "first_turn"
    report(server, route, "Hi", **session, **owner(bob), scr={"exact": True})
    closing = session | owner(bob)
    headers = closing.pop("headers", None)
    server.client.http.post("/close_session", json=closing, headers=headers).raise_for_status()
    assert report(server, route, old, **session, **owner(ada))["reason"] == "prefix_covers"
    assert ada not in server.server.output()


@pytest.mark.parametrize(
    "shared",
    [
        {"session_id": "{{CONVERSATION_ID}}"},
        {"headers": {"session-id": "default"}},
        {"headers": {"agent-session-id": "20261229_1"}},
    ],
)
def test_an_id_that_strangers_may_share_names_no_session(server, shared):
    for text in texts():
        assert not report(server, "/v1/chat/completions", text, **shared)["spans"]


def test_after_exact_the_logprobs_are_a_cold_servers(server):
    (old, edited), fields = texts(), {"logprobs": True, "top_logprobs": 5, "temperature": 0}

    def logprobs(text, **more):
        choice = post(server, "/invocations", text, **fields, **more)["choices"][0]
        return [top["logprob"] for top in choice["logprobs"]["content"][0]["top_logprobs"]]

    cold = pytest.approx(logprobs(edited, cache_salt=new()), abs=server.lab.tolerance)
    logprobs(old, session_id="vault")
    assert logprobs(edited, session_id="vault") != cold
    assert logprobs(edited, session_id="vault", scr={"exact": True}) == cold


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_nothing_crosses_a_salt_on_any_route(server, route, field):
    (old, edited), headers = texts(), {"X-Session-Id": new()}
    report(server, route, old, headers, **{field: "a"})
    other = report(server, route, edited, headers, **{field: new()})
    assert (other["reason"], other["prefix_tokens"]) == ("first_turn", 0)
    assert report(server, route, edited, headers, **{field: "a"})["spans"]


@pytest.mark.parametrize(
    ("fields", "headers", "name"),
    [
        ({"cache_salt": 7}, {}, "cache_salt"),
        ({"extra_key": ["a"]}, {}, "extra_key"),
        ({}, {"X-SCR-Options": "exact"}, "X-SCR-Options: must be a JSON object"),
        ({}, {"X-SCR-Options": '{"exakt": true}'}, "X-SCR-Options: scr.exakt"),
    ],
)
def test_bad_values_get_400(server, fields, headers, name):
    body = body_for("/v1/messages", "Hi", "any") | fields
    response = server.client.http.post("/v1/messages", json=body, headers=headers)
    assert response.status_code == 400
    assert name in response.text


@pytest.mark.parametrize(
    ("route", "names", "agent"),
    [
        ("/v1/messages", ["X-Claude-Code-Session-Id"], "x-claude-code-agent-id"),
        ("/v1/responses", ["session-id", "thread-id"], "thread-id"),
        ("/v1/responses", ["session_id"], None),
        ("/v1/chat/completions", ["X-OpenWebUI-Chat-Id"], None),
        ("/v1/chat/completions", ["x-session-affinity"], None),
        ("/v1/chat/completions", ["x-opencode-session"], None),
        ("/v1/chat/completions", ["X-Gateway-Key"], None),
    ],
    ids=["Claude Code", "Codex", "pi", "Open WebUI", "OpenCode", "OpenCode's own", "gateway"],
)
def test_an_agent_reuses_and_a_subagent_with_its_own_text_takes_nothing(
    server, route, names, agent
):
    (old, edited), headers = texts(), dict.fromkeys(names, new())
    report(server, route, old, headers)
    assert report(server, route, edited, headers)["spans"]
    if agent:
        own = report(server, route, f"Task. {edited}", headers | {agent: new()})
        assert own["reason"] == "first_turn"


@pytest.mark.variant
def test_a_flag_turns_the_known_ids_off(lab):
    with lab.serve("--scr-known-ids", "off") as running:
        headers = {"X-Claude-Code-Session-Id": new()}
        assert report(running, "/v1/messages", "Hi", headers)["reason"] == "no_session"


@pytest.mark.parametrize("stream", [False, True])
def test_previous_response_id_continues_the_session(server, stream):
    (old, edited), headers = texts(), {"X-Session-Id": new()}
    report(server, "/v1/responses", old, headers)
    body = body_for("/v1/responses", edited, str(server.model)) | {"stream": stream}
    response = server.client.http.post("/v1/responses", json=body, headers=headers)
    previous = events(response)[-1]["response"] if stream else response.json()
    for _ in range(2):
        previous = post(server, "/v1/responses", "Go on.", previous_response_id=previous["id"])
        assert previous["sglext"]["scr"]["spans"]
        assert previous["sglext"]["scr"]["computed_tokens"] < 40


def test_a_shared_prompt_cache_key_is_no_session(server):
    for text in texts():
        assert not report(server, "/v1/responses", text, prompt_cache_key="app")["spans"]


def events(response):
    lines = response.raise_for_status().text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_of_this_server_proves_a_conversation(server, stream):
    """The call is forced. It proves nothing as a reply: this chat template leaves it out."""
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": "ls", "parameters": parameters, "strict": True}}
    ]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "ls"}}}
    # Favour the end token and "}", or a random model may fill the arguments with whitespace.
    forced |= {"parallel_tool_calls": False, "temperature": 0, "logit_bias": {"2": 100, "109": 50}}
    (old, edited), route = texts(), "/v1/chat/completions"
    body = body_for(route, old, "any") | forced | {"max_tokens": 150, "stream": stream, "user": "a"}
    response = server.client.http.post(route, json=body)
    choices = [e["choices"][0] for e in events(response)] if stream else response.json()["choices"]
    calls = (c.get("delta", c.get("message")).get("tool_calls") for c in choices)
    call_id = next(filter(None, calls))[0]["id"]

    def after(call_id, user):
        call = {"id": call_id, "type": "function", "function": {"name": "ls", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": edited},
            {"role": "assistant", "tool_calls": [call]},
        ]
        messages.append({"role": "tool", "tool_call_id": call_id, "content": "a.txt"})
        return report(server, route, "", messages=messages, tools=tools, user=user)

    assert after(call_id, "a")["spans"]
    assert after(call_id, "b")["reason"] == "first_turn"
    assert after(f"call_{new()[:24]}", "a")["reason"] == "first_turn"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "route",
    ["/v1/completions", "/v1/chat/completions", "/invocations", "/v1/responses", "/v1/messages"],
)
def test_usage_counts_what_was_reused(server, route, stream):
    (old, edited), session = texts(), {"session_id": new()}
    report(server, route, old, **session)
    body = body_for(route, edited, str(server.model)) | session | {"stream": stream}
    body |= {"stream_options": {"include_usage": True}} if stream else {}
    response = server.client.http.post(route, json=body)
    documents = (
        [each.get("response", each) for each in events(response)] if stream else [response.json()]
    )
    (last,) = (each for each in documents if "scr" in (each.get("sglext") or {}))
    own, usage = last["sglext"]["scr"], last["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    assert cached == own["prefix_tokens"] + own["reused_tokens"] > own["prefix_tokens"]
    whole = usage.get("prompt_tokens") or usage["input_tokens"] + (0 if details else cached)
    assert whole == cached + own["computed_tokens"]
