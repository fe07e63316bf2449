"""An agent's conversation, and what the server's edits make of it, written out by hand."""

import copy
import json
import random

from support import chats, formats

CLEARED = "[Old tool result cleared]"
TOOLS, THINKING = "clear_tool_uses_20250919", "clear_thinking_20251015"
DECLARED = [chats.tool(number)["function"] for number in range(3)]


def clear(keep=2, trigger=0, **fields):
    keep, trigger = {"type": "tool_uses", "value": keep}, {"type": "input_tokens", "value": trigger}
    return {"type": TOOLS, "keep": keep, "trigger": trigger, **fields}


def step(number, lines=12, **more):
    arguments = json.dumps({f"arg_{number % 3}": chats.prose(f"in{number}", 3)})
    function = {"name": f"tool_{number % 3}", "arguments": arguments}
    calls = [{"id": f"call_{number}", "type": "function", "function": function}]
    said = chats.said("assistant", chats.prose(number, 2), tool_calls=calls, **more)
    return [said, chats.said("tool", chats.log(number, lines), tool_call_id=f"call_{number}")]


def working(steps, lines=12):
    start = [chats.said("system", chats.SYSTEM), chats.said("user", "Mend the build.")]
    return start + [message for number in range(steps) for message in step(number, lines)]


def by_hand(messages, results=(), inputs=()):
    """The results and the inputs of the steps with those numbers are cleared."""
    messages = copy.deepcopy(messages)
    for message in messages:
        if message.get("tool_call_id") in {f"call_{number}" for number in results}:
            message["content"] = CLEARED
        for call in message.get("tool_calls", ()):
            if call["id"] in {f"call_{number}" for number in inputs}:
                call["function"]["arguments"] = "{}"
    return messages


def at_random(seed, steps=40):
    """Parallel calls, ids that recur, reasoning, and users and systems who speak at any time."""
    pick = random.Random(seed)
    messages = working(0)
    for number in range(steps):
        thought = {"reasoning_content": chats.prose(number, pick.choice([1, 40]))}
        more = thought if pick.random() < 0.4 else {}
        if pick.random() < 0.25:
            messages += [chats.said("assistant", "Done.", **more), chats.turn(number)[0]]
            continue
        own = [step(n, pick.choice([0, 3, 20]), **more) for n in range(pick.choice([1, 1, 3]))]
        calls = [said["tool_calls"][0] for said, _ in own]
        messages += [own[0][0] | {"tool_calls": calls}, *(result for _, result in own)]
        if pick.random() < 0.1:
            messages.append(chats.said(pick.choice(["user", "system"]), f"Mind rule {number}."))
    return messages


def body(route, messages):
    written = formats.ROUTES[route](messages, DECLARED)
    if route == "/v1/messages":
        for message, own in zip(messages[1:], written["messages"], strict=True):
            if thought := message.get("reasoning_content"):
                own["content"].insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
    return written
