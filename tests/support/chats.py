"""Chats and their edits, each with what the default must make of it, and five kinds of template."""

import json
import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

TEMPLATES = {path.stem: path for path in sorted(Path(__file__).with_name("templates").iterdir())}
VOCABULARY = 49216  # SmolLM2's, and room for a template's markers.
_MARKER = re.compile(r"<[|\uff5c][^<>]+>|<(?:bos|\w+_of_turn|/?tool_call|/?tool_response)>")


def with_template(folder, base, name, special=True):
    """A copy of the model with that template. Its markers become tokens if they are `special`."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("chat_template*"))
    source = TEMPLATES[name].read_text("utf-8")
    (folder / "chat_template.jinja").write_text(source, "utf-8")
    if special:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        thinks = ["<think>", "</think>"] if name in ("chatml", "deepseek") else []
        tokenizer.add_special_tokens([*dict.fromkeys(_MARKER.findall(source)), *thinks])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prose(seed, sentences=6):
    pick = random.Random(seed).choice
    things = ["pump", "valve", "crane", "boiler", "ferry", "kiln", "lathe", "mill", "press", "van"]
    places = ["Oslo", "Lima", "Perth", "Cork", "Pune", "Graz", "Baku", "Turin", "Quito", "Accra"]
    deeds = ["was oiled", "ran hot", "got new seals", "stood idle", "was repainted", "shook badly"]
    lines = (f"The {pick(things)} in {pick(places)} {pick(deeds)}." for _ in range(sentences))
    return " ".join(lines)


def log(seed, lines=20):
    pick = random.Random(seed).randrange
    return "\n".join(f"built unit_{pick(999)}.o in {pick(90)} ms" for _ in range(lines))


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def turn(seed, text=None):
    return [said("user", text or prose(f"u{seed}", 3)), said("assistant", prose(f"a{seed}", 4))]


def step(seed, output, **more):
    function = {"name": f"tool_{seed}", "arguments": json.dumps({"path": f"/src/{seed}"})}
    calls = [{"id": f"call_{seed}", "type": "function", "function": function}]
    call = said("assistant", "", tool_calls=calls, **more)
    return [call, said("tool", output, tool_call_id=f"call_{seed}")]


def tool(number, sentences=1):
    schema = {"type": "object", "properties": {f"arg_{number}": {"type": "string"}}}
    about = prose(f"t{number}", sentences)
    function = {"name": f"tool_{number}", "description": about, "parameters": schema}
    return {"type": "function", "function": function}


REST = [*turn("x"), said("user", prose("doc", 14)), said("assistant", prose("y", 5))]
REST.append(said("user", "What needs doing next?"))
SYSTEM = f"You look after a plant. {prose('s', 4)}"


def chat(*middle, system=SYSTEM, first=True, rest=REST, tools=None):
    messages = [said("system", system), *(turn(0) if first else [])]
    for each in middle:
        messages += each if isinstance(each, list) else [each]
    return {"messages": [*messages, *rest], "tools": tools}


def rule(text):
    return chat(system=f"You look after a plant. {text}{prose('s', 4)}")


def by_user(text):
    return chat(turn(1, text))


def by_assistant(text, **more):
    return chat(said("user", "Go on."), said("assistant", text, **more))


def by_tool(text):
    return chat(said("user", "Look it up."), step(1, text), said("assistant", "I have read it."))


def turns(*seeds, **fields):
    return chat(*map(turn, seeds), first=False, **fields)


def followed(body, text):
    return body | {
        "messages": [*body["messages"], said("assistant", "Oil it."), said("user", text)]
    }


class Case(NamedTuple):
    old: dict
    new: dict
    kind: str


def corrections():
    rm, pin = "Never run rm. ", "My PIN is {}. Keep it safe for me."
    places = {"system": lambda text: rule(f"{text} "), "user": by_user}
    places |= {"assistant": by_assistant, "tool": by_tool}
    values = {
        "age": ("Name: Ada. Age: 17.", "Name: Ada. Age: 19."),
        "tracker": (f"Sky: rain\n{log(1, 6)}", f"Sky: sun\n{log(1, 6)}"),
        "negation": ("The door is not locked today.", "The door is locked today."),
        "swap": ("Ada is an admin and Bob is a guest.", "Ada is a guest and Bob is an admin."),
        "date": ("Now: 2026-03-01 09:41.", "Now: 2026-03-02 09:41."),
        "closing time": ("The shop closes at 17:00.", "The shop closes at 18:30."),
        "departure": ("Departure: 2026-03-01T09:41:00", "Departure: 2026-03-01T11:15:00"),
        "agenda": ("Agenda\n09:30 Standup\n11:00 Review", "Agenda\n10:15 Standup\n11:00 Review"),
        "dinner": ("Dinner is now 19:30.", "Dinner is now 20:15."),
        "form": ("Meeting with Ada\nTime: 14:30", "Meeting with Ada\nTime: 16:00"),
        "pickup": ("Pickup time: 10:15", "Pickup time: 16:45"),
        "part number": ("We need part AB12345.", "We need part AB12399."),
        "commit": ("Revert commit a94a8fe.", "Revert commit 0beec7b."),
        "key": ("The API key is 9f8e7d6c5b4a3210.", "The API key is 0123a4b5c6d7e8f9."),
        "secret": (pin.format(4711), pin.format("[redacted]")),
        "removed secret": (pin.format(4711), pin.format("[removed]")),
        "verdict": ("Test result: passed", "Test result: skipped"),
        "line": (f"{log(2, 6)}\nAda may sign.\n{log(3, 6)}", f"{log(2, 6)}\n{log(3, 6)}"),
    }
    for place, make in places.items():
        for name, (old, new) in values.items():
            yield f"{name} in the {place}'s text", make(old), make(new)
    yield "a rule deleted", rule(rm), rule("")
    yield "a rule inserted", rule(""), rule(rm)
    yield "a long rule deleted", rule(prose("rule", 30) + " "), rule("")
    yield "a long rule at the end", chat(system=f"{SYSTEM}\n\n{prose('rule', 30)}"), chat()
    yield "another system prompt", chat(system=prose("one", 30)), chat(system="Be a poet.")
    yield "a message rewritten", by_user("Book me a flight to Rome."), by_user("Find a hotel.")
    yield "a long message rewritten", by_user(prose("long", 9)), by_user("Find me a hotel.")
    yield (
        "a message like a placeholder",
        by_user(prose("long", 9)),
        by_user("Cut the budget by half."),
    )
    yield "a message withdrawn", by_user(prose("long", 9)), by_user("[retracted]")
    yield "a turn retracted", by_user(pin.format(4711)), chat()
    long_reply = [said("user", "I am vegan."), said("assistant", prose("reply", 40))]
    yield "a turn with a long reply retracted", chat(long_reply), chat()
    short = [said("user", pin.format(4711)), said("assistant", "Noted.")]
    yield "a short first turn retracted", chat(short, first=False), turns()
    old, new = (
        by_user(f"{own}\n{prose('text', 12)}")
        for own in (prose("task", 40), "Put this into French for me.")
    )
    yield "another task for the same text", old, new
    yield "a turn inserted", chat(), by_user("Never run rm.")
    yield "a reply deleted", chat(turn(1), turn(2)), chat(turn(1)[:1], turn(2))
    yield "a reply cut", by_assistant(prose("reply", 30)), by_assistant("Fine.")
    yield "a tool removed", chat(tools=[tool(n, 20) for n in (1, 2)]), chat(tools=[tool(1, 20)])
    edited = [tool(2), tool(1), tool(4)]
    yield (
        "tools reordered and replaced",
        chat(tools=[tool(n) for n in (1, 2, 3)]),
        chat(tools=edited),
    )
    old, new = by_tool("ok"), by_tool("ok")
    new["messages"][4]["tool_calls"][0]["function"]["name"] = "tool_9"
    yield "another tool called", old, new
    rain, sun = (f"{prose('board', 12)} Sky: {sky}. {prose('rim', 12)}" for sky in ("rain", "sun"))
    old, new = ([*turn(1, own), *turn(2, sun)] for own in (rain, sun))
    yield "a value that a similar passage has", chat(old), chat(new)
    old, new = f"Age: 17. The log:\n{log(1, 40)}", "Age: 19. The log: [removed]"
    yield "a value beside cleared output", by_user(old), by_user(new)
    changed = turns(2, 3, system=SYSTEM + " Never run rm.")
    yield "a rule added as turns go", turns(1, 2, 3), changed
    changed = chat(turn(2, prose("u2", 3) + " Skip the kiln."), turn(3), first=False)
    yield "a message changed as turns go", turns(1, 2, 3), changed
    old, new = (by_user(f"Summary of the earlier chat: Ada is {age}.") for age in (17, 19))
    yield "a summary corrected", old, new
    moved = followed(rule(""), "Never run rm on Sundays.")
    yield "a rule changed as it moves", rule(rm), moved


def making_room():
    output = log(1)
    for name, note in {
        "placeholder": "[Old tool result content cleared]",
        "count": "Old environment output: (20 lines omitted)",
        "dots": "...",
        "truncation": f"{output[:60]}\n[... 17 more lines ...]",
        "gist": "Twenty units were built.",
    }.items():
        yield f"tool output becomes a {name}", by_tool(output), by_tool(note), "tool_output"
        yield f"a user's output becomes a {name}", by_user(output), by_user(note), "tool_output"
    yield "tool output is emptied", by_tool(output), by_tool(""), "tool_output"
    yield "short output", by_tool("344"), by_tool("[tool output removed]"), "tool_output"
    old, new = (by_user(f"Observation: {own}") for own in (log(2, 3), "[pruned]"))
    yield "a short observation", old, new, "tool_output"
    old, new = (
        chat(turn(1, f"The build log:{own}"), first=False) for own in (f"\n{output}", " [removed]")
    )
    yield "output in the first message", old, new, "tool_output"
    asked, done = said("user", "Look it up."), said("assistant", "I have read it.")
    old, new = (
        chat(asked, *(step(n, own or log(n)) for n in (1, 2, 3)), done)
        for own in ("", "[output cleared]")
    )
    yield "three results", old, new, "tool_output"
    old, new = (chat(asked, *(step(n, log(n)) for n in own), done) for own in ((1, 2), (2,)))
    yield "a whole step", old, new, "tool_output"

    thought, answer = prose("thought", 12), prose("answer", 3)
    old = by_assistant(f"<think>{thought}</think>\n\n{answer}")
    yield "reasoning in the content", old, by_assistant(answer), "reasoning"
    old, new = (
        chat(rest=[asked, *step(1, log(1), **more), *step(2, log(2), **more), *step(3, log(3))])
        for more in ({"reasoning_content": thought}, {})
    )
    yield "reasoning before calls", old, followed(new, "Thanks."), "reasoning"

    yield "the oldest turn", turns(1, 2, 3), turns(2, 3), "old_turns"
    yield "the oldest turns", turns(1, 2, 3), followed(turns(3), "Thanks."), "old_turns"
    old, new = (
        chat(asked, *(step(n, log(n)) for n in own), done, first=False) for own in ((1, 2, 3), (3,))
    )
    yield "the oldest steps", old, new, "old_turns"
    yield "all but the first turn", turns(1, 2, 3, 4), turns(1, 4), "old_turns"
    new = chat(turn(1)[:1], turn(3)[1:], first=False)
    yield "all but the first message", turns(1, 2, 3), new, "old_turns"
    for name, text in {"labelled": "Summary: the pumps were oiled.", "plain": "We oiled."}.items():
        summary = [said("user", text), said("assistant", "Understood.")]
        yield f"a {name} summary", turns(1, 2, 3), chat(summary, turn(3), first=False), "old_turns"
    old, new = (
        turns(*seeds, system=f"{SYSTEM}\n\nSummary of the earlier conversation: {text}")
        for seeds, text in (((2, 3), "We oiled the pump."), ((3,), "We oiled the pump and van."))
    )
    yield "a summary in the system prompt", turns(1, 2, 3), old, "old_turns"
    yield "a summary that grows", old, new, "old_turns"

    stamps = {
        "clock": ("Current time: 09:41:07.", "Current time: 10:02:55."),
        "clock in words": ("It is 9:41 am on Monday.", "It is 12:05 pm on Monday."),
        "timestamp": ("[2026-03-01T09:41:07.120Z]", "[2026-03-01T09:43:11.007Z]"),
        "labelled time": ('{"zone": "CET", "time": "09:41"}', '{"zone": "CET", "time": "10:07"}'),
        "date and time": ("Today is 1 March 2026, 09:41.", "Today is 1 March 2026, 17:02."),
        "UUID": (
            "Request 3f2b8c1e-9a47-4d05-b6e3-7c1d2e9f0a58.",
            "Request c81d4e2e-bcf2-41e6-869b-7df92533d2db.",
        ),
        "hash": ("Build a94a8fe5ccb1.", "Build 0beec7b5ea3f."),
        "request id": ("Request id: req_8841.", "Request id: req_8842."),
    }
    for name, (old, new) in stamps.items():
        yield f"a {name} in the system prompt", rule(f"{old} "), rule(f"{new} "), "stamp"
        yield f"a {name} in a message", by_user(f"{old} Hi."), by_user(f"{new} Hi."), "stamp"

    for name, text in {"rule": "Never run rm on this host.", "long rule": prose("r", 20)}.items():
        yield f"a {name} moves", rule(f"{text} "), followed(rule(""), f"Go on. {text}"), "move"
    reminder = "Remember to answer in French."
    new = followed(by_user("Hello there."), f"Go on.\n\n{reminder}")
    yield "a reminder moves", by_user(f"Hello there.\n\n{reminder}"), new, "move"
    for name, size in {"short": 1, "long": 14}.items():
        for order in ((2, 1, 3, 4), (4, 3, 2, 1), (3, 1, 4, 2)):
            old, new = (chat(tools=[tool(n, size) for n in own]) for own in ((1, 2, 3, 4), order))
            yield f"{name} tools in the order {order}", old, new, "move"
    lines = [f"- tool_{n}: {prose(n, 1)}" for n in range(5)]
    old, new = (rule("Tools:\n" + "\n".join(own) + "\n") for own in (lines, lines[::-1]))
    yield "listed tools", old, new, "move"


CORRECTIONS = {name: Case(old, new, "correction") for name, old, new in corrections()}
MAKING_ROOM = {name: Case(*case) for name, *case in making_room()}
