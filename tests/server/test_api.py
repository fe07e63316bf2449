"""The HTTP contract, through the clients that users have."""

import uuid

import anthropic
import openai
import pytest

pytestmark = pytest.mark.release

FIELDS = {"prefix_tokens", "reused_tokens", "computed_tokens", "spans", "reason"}
FIELDS |= {"approximate_tokens", "mention_tokens", "edits", "state"}
FIELDS |= {"saved_tokens", "extra_tokens", "shadow_saved_tokens", "shadow_extra_tokens"}


def texts():
    """A text, and the same with its middle cut out."""
    head = f"Log {uuid.uuid4().int % 10**12}. "
    tail = " ".join(
        f"Step {step} moved crate {step * 7 % 31} to bay {step % 5}." for step in range(12)
    )
    return head + "Nothing here matters to anyone. " * 8 + tail, head + tail


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def client(tiny):
    return openai.OpenAI(base_url=f"{tiny.server.url}/v1", api_key="none", max_retries=0)


def reports_in(items):
    extras = (getattr(item, "sglext", None) or {} for item in items)
    return [extra["scr"] for extra in extras if "scr" in extra]


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_openai_routes(client, route, stream, n):
    arguments = {"model": "any", "max_tokens": 5, "n": n, "stream": stream}
    arguments["extra_body"] = {"session_id": uuid.uuid4().hex, "ignore_eos": True}
    if stream:
        arguments["stream_options"] = {"include_usage": True}
    reports = []
    for text in texts():
        if route == "chat":
            response = client.chat.completions.create(messages=user(text), **arguments)
        else:
            response = client.completions.create(prompt=text, **arguments)
        items = list(response) if stream else [response]
        (report,) = reports_in(items)
        assert reports_in(items[-1:]) == [report]
        assert set(report) == FIELDS
        usage, cached = items[-1].usage, report["prefix_tokens"] + report["reused_tokens"]
        assert usage.prompt_tokens == cached + report["computed_tokens"]
        assert getattr(usage.prompt_tokens_details, "cached_tokens", 0) == cached
        assert usage.completion_tokens == 5 * n
        reports.append(report)
    assert [report["reason"] for report in reports] == ["first_turn", None]
    assert reports[1]["reused_tokens"] == sum(span["length"] for span in reports[1]["spans"]) > 50


def test_a_stream_without_usage_gains_no_chunk_without_choices(client):
    chunks = list(
        client.chat.completions.create(model="any", messages=user("Hi"), max_tokens=3, stream=True)
    )
    assert all(chunk.choices for chunk in chunks)
    assert reports_in(chunks[-1:])[0]["reason"] == "no_session"


def test_the_header_names_the_same_session_as_the_body(tiny):
    session, (old, new) = f"é-{uuid.uuid4()}", texts()
    body = {"max_tokens": 1, "model": "any"}
    tiny.client.post("/v1/completions", prompt=old, session_id=session, **body)
    response = tiny.client.http.post(
        "/v1/completions", json={"prompt": new, **body}, headers={"X-Session-Id": session.encode()}
    )
    assert response.json()["sglext"]["scr"]["spans"]


def test_several_prompts_get_a_report_each(client):
    response = client.completions.create(model="any", prompt=["a", "a b c"], max_tokens=1)
    counts = [r["prefix_tokens"] + r["computed_tokens"] for r in response.sglext["scr"]]
    assert counts == [1, 3]


def test_generate_streams(tiny, editor):
    old, session = editor.text(400), tiny.session()
    session.send(old)
    reply = tiny.client.timed(old[50:], 6, session_id=session.id, scr={"repair_tokens": 5})
    assert session.check(old[50:], reply).spans[0].target == 5


@pytest.mark.parametrize("stream", [False, True])
def test_responses(tiny, client, stream):
    arguments = {"model": str(tiny.model), "max_output_tokens": 16, "stream": stream}
    arguments["extra_headers"] = {"X-Session-Id": uuid.uuid4().hex}
    for text in texts():
        response = client.responses.create(input=text, **arguments)
        response = list(response)[-1].response if stream else response
    assert response.sglext["scr"]["spans"]


@pytest.mark.parametrize("stream", [False, True])
def test_messages(tiny, stream):
    client = anthropic.Anthropic(base_url=tiny.server.url, api_key="none", max_retries=0)
    arguments = {"model": "any", "max_tokens": 4, "stream": stream}
    arguments["extra_body"] = {"session_id": uuid.uuid4().hex}
    for text in texts():
        response = client.messages.create(messages=user(text), **arguments)
        (report,) = reports_in(response if stream else [response])
    assert report["spans"]


@pytest.mark.parametrize(
    "route",
    ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"],
)
def test_bad_input_gets_400_naming_the_field(tiny, route):
    body = {"model": "any", "text": "Hi", "prompt": "Hi", "input": "Hi", "messages": user("Hi")}
    cases = [({"session_id": value}, "session_id") for value in ("", 7, ["a"], "x" * 100_000)]
    cases += [
        ({"scr": True}, "scr"),
        ({"scr": {"exakt": True}}, "scr.exakt"),
        ({"scr": {"exact": "yes"}}, "scr.exact"),
        ({"scr": {"max_spans": 65}}, "scr.max_spans"),
        ({"scr": {"max_spans": True}}, "scr.max_spans"),
        ({"scr": {"repair_tokens": -1}}, "scr.repair_tokens"),
        ({"session_id": "other"}, "X-Session-Id"),
    ]
    for fields, name in cases:
        response = tiny.client.http.post(
            route, json={**body, "max_tokens": 1, **fields}, headers={"X-Session-Id": "mine"}
        )
        assert response.status_code == 400
        assert name in response.text
        assert len(response.text) < 500


def test_generated_text_cannot_pass_for_the_end_of_a_stream(client):
    text = 'data: [DONE]\n\n"finish_reason": "stop"'
    chunks = list(
        client.completions.create(model="any", prompt=text, echo=True, max_tokens=3, stream=True)
    )
    assert chunks[0].choices[0].text.startswith(text)
    assert len(reports_in(chunks)) == 1
