"""The server's context edits, as pure functions. Here a token is a word."""

import copy
import json
from itertools import pairwise

import pytest
from support import agents, chats, formats
from support.agents import CLEARED, THINKING, TOOLS, by_hand, clear, working

from scr import context_edits
from scr.config import InvalidInputError, Options, Settings
from scr.editing.conversation import Conversation, Ruler
from scr.editing.dialects import BlockDialect, ChatDialect
from scr.editing.editor import Orders, edit
from scr.editing.receipts import receipt_for

SEEDS = range(12)


def words(messages):
    """Like many templates, this shows only the reasoning after the last user's message."""
    asked = max(n for n, message in enumerate(messages) if message["role"] == "user")
    shown = [m | {"reasoning_content": ""} if n < asked else m for n, m in enumerate(messages)]
    return len(json.dumps(shown).split())


RULER = Ruler(words, lambda text: len(text.split()))


def edited(messages, *edits, room=None, by_policy=False, dialect=ChatDialect, ruler=RULER):
    before, own = copy.deepcopy(messages), context_edits.parse({"edits": list(edits)})
    result = edit(Conversation(messages, dialect()), Orders(own.edits, by_policy, room), ruler)
    assert messages == before
    result.rendered(words(result.messages))
    return result


@pytest.mark.parametrize(
    ("fields", "results", "inputs"),
    [
        ({}, [0, 1, 2, 3], []),
        ({"keep": 0}, range(6), []),
        ({"keep": 6}, [], []),
        ({"keep": 99}, [], []),
        ({"exclude_tools": ["tool_0", "tool_2"]}, [1], []),
        ({"clear_tool_inputs": True, "exclude_tools": ["tool_1"]}, [0, 2, 3], [0, 2, 3]),
        ({"clear_tool_inputs": ["tool_0"]}, [0, 1, 2, 3], [0, 3]),
        ({"clear_tool_inputs": None, "clear_at_least": None}, [0, 1, 2, 3], []),
    ],
)
def test_each_field_of_clearing_tool_uses_in_both_dialects(fields, results, inputs):
    messages, expected = working(6), by_hand(working(6), results, inputs)
    result = edited(messages, clear(**fields))
    assert result.messages == expected
    tokens = words(messages) - words(expected)
    applied = {"type": TOOLS, "cleared_tool_uses": len(results), "cleared_input_tokens": tokens}
    assert result.applied == ([applied] if results else [])
    blocks, wanted = (agents.body("/v1/messages", own)["messages"] for own in (messages, expected))
    assert edited(blocks, clear(**fields), dialect=BlockDialect).messages == wanted


def test_thresholds_are_exact():
    messages = working(6)
    size, gain = words(messages), edited(messages, clear()).removed_tokens
    for over in (0, 1):
        least = {"type": "input_tokens", "value": gain + 1 - over}
        uses = {"trigger": {"type": "tool_uses", "value": 6 - over}}
        for each in (clear(trigger=size - over), clear(clear_at_least=least), clear() | uses):
            assert bool(edited(messages, each).applied) == over, each


def test_the_defaults_are_anthropics():
    for size, results in ((100_000, []), (100_001, [0, 1, 2])):
        ruler = RULER._replace(prompt=lambda _, size=size: size)
        assert edited(working(6), {"type": TOOLS}, ruler=ruler).messages == by_hand(
            working(6), results
        )


def test_nothing_is_measured_if_nothing_could_be_cleared():
    assert not edited(working(2), clear(), {"type": THINKING}, ruler=Ruler(None, None)).applied


def test_a_policy_spares_results_that_the_model_has_not_read():
    messages, parallel = working(2), [agents.step(number) for number in range(2, 7)]
    messages.append(
        chats.said("assistant", "", tool_calls=[s["tool_calls"][0] for s, _ in parallel])
    )
    messages += [result for _, result in parallel]
    assert edited(messages, clear(), by_policy=True).messages == by_hand(messages, [0, 1])
    assert edited(messages, clear()).messages == by_hand(messages, range(5))


def test_results_that_are_short_or_load_a_tool_stay_and_images_go():
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    loading = [{"type": "text", "text": "x" * 99}, {"type": "tool_reference", "tool_name": "a"}]
    blocks = agents.body("/v1/messages", working(6))["messages"]
    results = [message["content"][0] for message in blocks[2::2]]
    for result, content in zip(results, ["ok", None, loading, [image]], strict=False):
        result |= {"content": content, "is_error": True}
    after = edited(blocks, clear(), dialect=BlockDialect)
    assert after.messages[:8] == blocks[:8]
    assert after.messages[8]["content"] == [results[3] | {"content": CLEARED}]
    assert after.applied[0]["cleared_tool_uses"] == 1


@pytest.mark.parametrize(("keep", "cleared"), [(None, 2), (2, 1), (3, 0)])
def test_a_thinking_turn_spans_its_tool_loop_and_the_reminders_in_it(keep, cleared):
    def chat(first):
        messages = working(0)
        for turn in range(3):
            more = {"reasoning_content": f"Thought {turn}."} if turn >= first else {}
            messages += [*agents.step(turn, **more), chats.said("user", "A reminder.")]
            messages += [chats.said("assistant", "Done.", **more), *chats.turn(turn)]
            messages.append(chats.said("user", "Go on."))
        return messages

    given = {"type": THINKING, "keep": keep and {"type": "thinking_turns", "value": keep}}
    result = edited(chat(0), given)
    assert result.messages == chat(cleared)
    assert [each["cleared_thinking_turns"] for each in result.applied] == [cleared] * bool(cleared)
    blocks, wanted = (agents.body("/v1/messages", chat(n))["messages"] for n in (0, cleared))
    assert edited(blocks, given, dialect=BlockDialect).messages == wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_cleared_stays_cleared_although_prompts_shrink(seed):
    requests = formats.requests(agents.at_random(seed))
    sizes = list(map(words, requests))
    peaks = [size for size, later in pairwise(sizes) if later < size]
    for trigger in [500, *(peak - 1 for peak in peaks)]:
        earlier = {}
        for request in requests:
            removed = edited(request, {"type": THINKING}, clear(1, trigger)).removed
            assert all(pieces <= removed.get(kind, set()) for kind, pieces in earlier.items())
            earlier = removed
        assert earlier


@pytest.mark.parametrize("seed", SEEDS)
def test_truncation_fits_keeps_what_it_must_and_cuts_seldom(seed):
    room, cuts = 3000, []
    for request in formats.requests(agents.at_random(seed, 90)):
        result = edited(request, room=room)
        left = [n for n in range(len(request)) if n not in result.dropped]
        assert result.messages == [request[n] for n in left]
        assert words(result.messages) <= room
        assert bool(result.dropped) == (words(request) > room)
        asked = max(n for n, message in enumerate(request) if message["role"] == "user")
        system = {n for n, message in enumerate(request) if message["role"] == "system"}
        assert {asked, len(request) - 1, *system} <= set(left)
        assert next(m for m in result.messages if m["role"] != "system")["role"] == "user"
        calls = [call["id"] for m in result.messages for call in m.get("tool_calls", ())]
        assert calls == [m["tool_call_id"] for m in result.messages if m["role"] == "tool"]
        if result.dropped:
            assert words(result.messages) > room / 4
            cuts.append(max(result.dropped))
    assert cuts == sorted(cuts)
    assert 2 < len(set(cuts)) < len(cuts) / 3


def test_truncation_measures_few_prompts_even_if_nothing_fits():
    measured = []
    ruler = RULER._replace(prompt=lambda messages: measured.append(1) or words(messages))
    messages = working(500, lines=1)
    assert edited(messages, room=5, ruler=ruler).messages == [*messages[:2], *messages[-2:]]
    assert len(measured) < 15


def test_whose_edits_count():
    policy = context_edits.policy(json.dumps({"edits": [{"type": THINKING}, clear()]}), 0)

    def orders(*own):
        return Orders.of(context_edits.parse({"edits": list(own)}), policy, None)

    assert orders().edits == orders({"type": "compact_20260112"}).edits == policy
    for keep in ("all", {"type": "all"}):
        assert orders({"type": THINKING, "keep": keep}) == Orders(policy[1:], True)
    assert [each.keep.value for each in orders(clear(7)).edits] == [7]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ([], "context_management:"),
        ({"edit": []}, "context_management:"),
        ({"edits": {}}, "edits: must be a list"),
        ({"edits": [clear()] * 9}, "at most 8"),
        ({"edits": ["x"]}, "edits.0.type"),
        ({"edits": [clear(), clear(-1)]}, "edits.1.keep.value"),
        ({"edits": [clear(True)]}, "keep.value"),
        ({"edits": [clear(trigger="9")]}, "trigger.value"),
        ({"edits": [clear() | {"trigger": 9}]}, "trigger: must be a JSON object"),
        ({"edits": [clear() | {"keep": {"type": "input_tokens", "value": 1}}]}, "keep.type"),
        ({"edits": [clear(exclude_tools="a")]}, "exclude_tools"),
        ({"edits": [clear(clear_tool_inputs=[1])]}, "clear_tool_inputs: must be true"),
        ({"edits": [clear(keeep=1)]}, "keeep: unknown key"),
        ({"edits": [{"type": THINKING, "keep": "none"}]}, "edits.0.keep"),
        ({"edits": [{"type": THINKING, "keep": "all", "x": 1}]}, "x: unknown key"),
        ({"edits": [{"type": THINKING, "keep": {"type": "thinking_turns", "value": 0}}]}, "value"),
    ],
)
def test_a_bad_value_is_named(value, named):
    with pytest.raises(ValueError, match=named):
        context_edits.parse(value)


def test_a_policy_is_checked_where_it_is_set():
    assert [context_edits.policy(" Auto\n", n)[0].trigger.value for n in (8192, 1 << 20)] == [
        2048,
        32_768,
    ]
    assert Options.parse({"context_edits": False}).context_edits == "off"
    for bad, cause in [("{", "or JSON"), ("\ufeff{}", "BOM"), ('[{"type": "x"}]', "'x' is unk")]:
        with pytest.raises(InvalidInputError, match=f"--scr-context-edits.*{cause}"):
            Settings.load(context_edits=bad)
    with pytest.raises(InvalidInputError, match=r"scr\.context_edits: .*keep\.value"):
        Options.parse({"context_edits": {"edits": [clear(-1)]}})


def test_a_receipt_vouches_only_for_a_client_that_appends():
    def receipt(messages, keep=2, **body):
        result = edited(messages, clear(keep), dialect=BlockDialect)
        return receipt_for(body, Conversation(messages, BlockDialect()), result)

    old, new = (agents.body("/v1/messages", working(n))["messages"] for n in (5, 6))
    old[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    new[0]["content"] = new[0]["content"][0]["text"]
    earlier = receipt(old, max_tokens=1).to_keep()
    assert receipt(new).made_room_since(earlier) == "tool_output"
    assert receipt(new, max_tokens=2).setup == earlier.setup != receipt(new, system="x").setup
    assert receipt([*new, chats.said("system", "A rule.")]).setup != earlier.setup
    assert receipt(new, keep=3).made_room_since(earlier) is None  # Nothing more has gone.
    assert receipt(new, keep=4).made_room_since(earlier) is None  # A result is back.
    scoped = receipt([*old, chats.said("system", "A rule.", clear_at="next_user_message")])
    assert receipt(new).made_room_since(scoped.to_keep()) is None
    new[3]["content"][0]["text"] += " Not so."
    assert receipt(new).made_room_since(earlier) is None
