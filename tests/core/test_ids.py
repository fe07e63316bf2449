import pytest

from scr import clients
from scr.config import Settings
from scr.recent import Recent

CALL = "call_" + "a1" * 12


@pytest.mark.parametrize(
    ("in_body", "headers", "expected"),
    [
        ("mine", {"session-id": "a"}, "mine"),
        (None, {"x-session-id": "mine", "session-id": "a"}, "mine"),
        (None, {"session-id": "a", "thread-id": "a"}, "a"),
        (None, {"session-id": "a", "thread-id": "b"}, "a/b"),
        (None, {"thread-id": "b", "x-claude-code-agent-id": "b"}, None),
        (None, {"session_id": ""}, None),
        (None, {"session_id": "a" * 300}, None),
    ],
)
def test_which_id_counts(in_body, headers, expected):
    assert clients.session_id(in_body, headers, Settings()) == expected


def test_subagents_stay_apart_where_the_operator_names_the_header():
    settings = Settings(session_header="X-Claude-Code-Session-Id", known_ids="off")
    headers = {"x-claude-code-session-id": "a", "x-claude-code-agent-id": "b"}
    assert clients.session_id(None, headers, settings) == "a/b"


@pytest.mark.parametrize(
    "document",
    [
        {"messages": [{"tool_calls": [{"id": CALL}]}]},
        {"choices": [{"delta": {"tool_calls": [{"id": CALL}]}}]},
        {"content": [{"type": "tool_use", "id": CALL}]},
        {"content_block": {"id": CALL}},
        {"input": [{"id": "fc_1", "call_id": CALL}]},
        {"response": {"output": [{"call_id": CALL}]}},
    ],
)
def test_calls_are_found_on_every_route(document):
    assert list(clients.call_ids(document)) == [CALL]


@pytest.mark.parametrize(
    "document",
    [
        {"content": [{"type": "tool_use", "input": {"id": CALL}}]},
        {"response": {"metadata": {"id": CALL}}},
        {"messages": [{"content": CALL, "tool_calls": [{"id": "functions.ls:0"}]}]},
    ],
)
def test_what_a_model_or_a_user_wrote_is_no_call(document):
    assert not list(clients.call_ids(document))


def test_an_index_is_bounded_and_keeps_its_first_values():
    index = Recent(3)
    assert [index.add("a", 1), index.add("a", 2)] == [1, 1]
    for number in range(10):
        index.add(number, number)
        index.get("a")
    assert (len(index), index.get("a"), index.get(7)) == (3, 1, None)
