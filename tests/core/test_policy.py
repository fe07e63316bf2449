"""Which edits the default reuses after, on the planner that the server and replay share."""

import random

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from support import chats

from scr.config import DEFAULT_MODEL, Settings
from scr.diff import common_prefix
from scr.naming.template import Template
from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation
from scrbench.edits import Editor


class Lossless(Boundless):
    """A radix cache that loses nothing, and has a hybrid's state at every token."""

    exact = ()

    def match(self, request):
        return max((common_prefix(own, request.prompt[:-1]) for own in self.exact), default=0)

    def insert(self, request, end):
        self.exact += (request.tokens[:end],)


class World:
    def __init__(self, template=None, reuse="safe", hybrid=False):
        self.settings = Settings(reuse=reuse)
        self.simulation = Simulation(Lossless(self.settings, hybrid), 99, template or Template())

    def send(self, prompt, reply=(500, 600, 700), exact=False, **key):
        tokens = np.array([*prompt, *reply])
        request = Request(SessionKey("a", **key), tokens, len(prompt), self.settings, exact=exact)
        return self.simulation.serve(request)[0]


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    base, folder = snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json"]), tmp_path_factory
    found = {
        name + " in plain text" * (not special): Renderer(
            str(chats.with_template(folder.mktemp("t") / "model", base, name, special))
        )
        for name in chats.TEMPLATES
        for special in (True, False)
    }
    return found | {"SmolLM2": Renderer(base)}


@pytest.fixture
def chatml(renderers):
    return renderers["chatml"]


def play(renderer, bodies, reuse="safe"):
    world = World(renderer.template, reuse)
    return [world.send(tokens(renderer, body)) for body in bodies][-1]


def tokens(renderer, body):
    return renderer.prompt(Entry(0, body, None)).tolist()


def showing(renderers, case):
    """The templates that render the case's two chats differently."""
    return {n: r for n, r in renderers.items() if tokens(r, case.old) != tokens(r, case.new)}


@pytest.mark.parametrize("name", chats.CORRECTIONS)
def test_a_correction_is_exact(renderers, name):
    case = chats.CORRECTIONS[name]
    for template, renderer in showing(renderers, case).items():
        report = play(renderer, case[:2])
        assert (report.reason, report.approximate_tokens) == ("correction", 0), template
        assert play(renderer, case[:2], "all").spans, template


@pytest.mark.parametrize("name", chats.MAKING_ROOM)
def test_making_room_is_reused_as_after_any_edit(renderers, name):
    case = chats.MAKING_ROOM[name]
    marked = {n: r for n, r in renderers.items() if "plain" not in n or n.startswith(("ll", "ge"))}
    for template, renderer in showing(marked, case).items():
        safe, unguarded = (play(renderer, case[:2], reuse) for reuse in ("safe", "all"))
        assert safe == unguarded, template
        assert safe.spans or template == "SmolLM2", template  # It shows no reasoning.
        assert case.kind in safe.edits or not safe.spans, template


def test_any_word_that_changes_anywhere_ends_the_reuse(renderers):
    """Also in the request that clears a result, before it or after it."""
    rng = random.Random(0)
    old, cleared, _ = chats.MAKING_ROOM["tool output becomes a placeholder"]
    for renderer in [*renderers.values()] * 25:
        base = rng.choice([old, cleared])
        messages = [dict(message) for message in base["messages"]]
        message = rng.choice([m for m in messages[:-1] if m["content"] and m["role"] != "tool"])
        words = message["content"].split(" ")
        at = rng.randrange(len(words))
        words[at : at + rng.randrange(2)] = rng.choice([["never"], ["19"], ["on", "Friday"]])
        message["content"] = " ".join(words)
        new = base | {"messages": messages}
        changed = common_prefix(*(np.array(tokens(renderer, body)) for body in (base, new)))
        assert all(span.end <= changed for span in play(renderer, [old, new]).spans), messages


def test_text_between_the_room_made_and_a_correction_is_reused(chatml):
    def chat(output, age):
        return chats.chat(
            chats.step(1, output), chats.turn(2, chats.prose(2, 40)), chats.turn(3, age)
        )

    report = play(chatml, [chat(chats.log(1), "Age: 17."), chat("[output cleared]", "Age: 19.")])
    assert (report.edits, report.reason) == (("tool_output", "correction"), None)
    assert report.reused_tokens > 200


def test_a_turn_is_retracted_with_all_its_calls(chatml):
    asked, done = chats.said("user", "Delete the logs."), chats.said("assistant", "Done.")
    old = chats.chat(asked, chats.step(1, chats.log(1, 40)), chats.step(2, chats.log(2)), done)
    assert play(chatml, [old, chats.chat()]).reason == "correction"


def test_text_that_mentions_what_a_summary_kept_is_computed_again(chatml):
    """The dropped turns mention all else in the chat, and would take the whole budget."""
    rule = "Anything with apples travels by train."
    rest = chats.turn(3, chats.prose(3, 20)), chats.turn(4, rule), chats.turn(5, chats.prose(5, 20))
    dropped = chats.turn(1, chats.prose(1, 20)), chats.turn(2, "The crate has apples.")
    summary = chats.turn(6, "Summary: the crate has apples.")[:1]
    old, new = (chats.chat(*head, *rest, first=False) for head in (dropped, [summary]))
    spans, prompt = play(chatml, [old, new]).spans, np.array(tokens(chatml, new))
    reused = " ".join(chatml.decode(prompt[span.target : span.end]) for span in spans)
    assert len(reused) > 1000
    assert "train" not in reused


def test_a_reference_to_dropped_turns_is_repaired_before_a_repetition(chatml):
    rare = ["volcano", "saxophone", "glacier", "cathedral", "porcupine", "telescope"]
    phrases = [f"We saw a {word} there." for word in rare]
    filler = " ".join(f"{chats.prose(n, 4)} {phrase}" for n, phrase in enumerate(phrases))
    rule = chats.turn(4, "Owners of a dog come in on Thursday.")
    rest = chats.turn(3, chats.prose(3, 8)), rule, chats.turn(5, filler)
    first = chats.turn(1, " ".join(["The pet is a dog.", *phrases]))
    old = chats.chat(first[:1], *rest, first=False)
    new = chats.chat(*rest, first=False)
    spans, prompt = play(chatml, [old, new]).spans, np.array(tokens(chatml, new))
    reused = " ".join(chatml.decode(prompt[span.target : span.end]) for span in spans)
    assert len(reused) > 1000
    assert "Thursday" not in reused


def test_an_older_record_does_not_hide_a_correction(chatml):
    """Against the first, the last prompt only shortens a result."""
    notes = [f"PIN 4711\n{chats.log(1)}", "The PIN is 4711.", "The PIN is 0815."]
    bodies = [chats.by_tool(note) for note in notes]
    assert play(chatml, [bodies[0], bodies[2]]).spans
    report = play(chatml, bodies)
    assert (report.reason, report.approximate_tokens) == ("correction", 0)


def test_going_back_on_a_correction_is_one_too(chatml):
    def chat(age, output):
        return chats.chat(chats.turn(1, f"Age: {age}."), chats.step(1, output))

    bodies = [chat(17, chats.log(1)), chat(19, chats.log(1)), chat(17, "[output cleared]")]
    assert play(chatml, bodies).approximate_tokens == 0


def test_room_is_made_from_the_corrected_record_alone(chatml):
    """Once the secret's turn goes, the record that still has it looks as good a source."""
    world, source = World(chatml.template), None
    for pin in ("4711", "[redacted]"):
        first = chats.turn(1, f"My PIN is {pin}. {chats.prose(1)}")
        world.send(source := tokens(chatml, chats.chat(first, first=False)))
    prompt = tokens(chatml, chats.turns())
    (span,) = world.send(prompt).spans[-1:]
    assert source[span.source : span.source_end] == prompt[span.target : span.end]


def test_a_request_on_the_side_is_exact_and_costs_the_chat_nothing(chatml):
    old, new, _ = chats.MAKING_ROOM["tool output becomes a placeholder"]
    side = {"messages": [chats.said("system", "Name this text."), *chats.REST[2:3]]}
    assert play(chatml, [old, side]).reason == "correction"
    assert play(chatml, [old, side, new]) == play(chatml, [old, new])


def test_a_reply_in_other_tokens_leaves_a_chat_exact(chatml):
    world, prompt = World(chatml.template), tokens(chatml, chats.chat())
    text = f"The boiler is fine. {chats.prose('reply', 25)}"
    split = [t for part in ("The bo", "iler", text[10:]) for t in chatml.encode(part).tolist()]
    assert split != chatml.encode(text).tolist()
    world.send(prompt, split)
    more = [chats.said("assistant", text), chats.said("user", "Go on.")]
    report = world.send(tokens(chatml, {"messages": chats.chat()["messages"] + more}))
    assert (report.approximate_tokens, report.edits) == (0, ())


def test_an_append_takes_nothing_from_an_older_record(chatml):
    """It reads again the output that it had cleared."""
    old, new = chats.by_tool(chats.log(1, 60)), chats.by_tool("[output cleared]")
    again = {"messages": new["messages"] + chats.step(2, chats.log(1, 60))}
    (span,) = play(chatml, [old, new, again]).spans
    assert span.end <= len(tokens(chatml, new))


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        (lambda a, b, c, new: a + new[:200] + c, "shrinking"),
        (lambda a, b, c, new: a + c, "shrinking"),
        (lambda a, b, c, new: b + c, "shrinking"),
        (lambda a, b, c, new: a + c + b, "move"),
        (lambda a, b, c, new: b + a + c, "move"),
        (lambda a, b, c, new: a + new + c, "correction"),
        (lambda a, b, c, new: a + new + b + c, "correction"),
        (lambda a, b, c, new: a[:-9] + b + c, "correction"),
        (lambda a, b, c, new: new[:40] + b + c, "correction"),
        (lambda a, b, c, new: a + b + b + c, "correction"),
    ],
)
@pytest.mark.parametrize("knows_words", [True, False])
def test_without_markers_the_shape_decides(chatml, edit, kind, knows_words):
    a, b, c, new = map(Editor(0).text, (1000, 2000, 3000, 1500))
    reports = []
    for reuse in ("safe", "all"):
        world = World(chatml.template if knows_words else Template(), reuse)
        world.send(a + b + c)
        reports.append(world.send(edit(a, b, c, new) + new[:20]))
    assert reports[0].edits == reports[1].edits == (kind,)
    assert reports[0].spans == (() if kind == "correction" else reports[1].spans)


def test_random_edits_never_reuse_after_text_that_was_inserted(chatml):
    """Whatever else has happened before it or after it, with markers strewn among the tokens."""
    editor, markers = Editor(1), [opener.tokens for opener in chatml.template.openers]
    for seed in range(300):
        old = [
            t for _ in range(seed % 9) for t in (*editor.random.choice(markers), *editor.text(70))
        ]
        old += editor.text(400)
        world, at = World(chatml.template), editor.random.randrange(len(old) - 100)
        world.send(old)
        head = editor.edit(old[:at], at)[: at + 30] if at > 50 else old[:at]
        inserted = editor.text(len(old))
        report = world.send(head + inserted + old[at:])
        assert all(span.end <= len(head) for span in report.spans), seed


def test_a_subagent_borrows_its_parents_context_and_nothing_else():
    world, text = World(), Editor(2).text
    old = text(3000)
    world.send(old)
    world.send(context := old[:300] + old[500:])
    assert world.send(context + text(60), agent="one").computed_tokens == 60
    assert not world.send(text(60) + context, agent="two").spans
    assert not world.send(context + text(60), agent="three", user="another").spans


def test_exact_and_closing_end_the_subagents_too():
    world = World()
    sessions = world.simulation.memory.store.sessions

    def family(**owner):
        return [sessions.join(SessionKey("a", agent=n, **owner), 0) for n in (None, "1", "2")]

    ada, bob = family(api_key="ada"), family(api_key="bob")
    sessions.join(SessionKey("a", api_key="ada", agent="1"), 0, fresh=True)
    assert [session.closed for session in ada] == [False, True, False]
    sessions.join(SessionKey("a", api_key="ada"), 0, fresh=True)
    assert [session.closed for session in ada + bob] == [True] * 3 + [False] * 3
    sessions.end("a", api_key="ada")
    assert len(sessions) == 3
    sessions.end("a/2")
    assert [session.closed for session in bob] == [False, False, True]
    sessions.end("a")
    assert len(sessions) == 0


def test_a_hybrids_state_has_never_seen_a_corrected_last_word():
    world, old = World(hybrid=True), Editor(3).text(900)
    world.send(old)
    world.send(prompt := old[:100] + old[300:])
    assert world.send([*prompt[:-3], 1000, *prompt[-2:]]).state != "prompt"
