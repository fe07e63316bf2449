"""Make what the benchmark sends. Sizes are those of a GPU run, multiplied by `scale`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from scr.config import InvalidInputError
from scr.profile import Profile
from scr.replay.entry import Entry, Notes
from scr.replay.log import read_log
from scr.replay.render import Renderer
from scr.text import printable
from scrbench import screens
from scrbench.edits import Editor

A, B, B_NEW, C = 10_000, 20_000, 2_000, 60_000
REPLY_TOKENS = 256
SMALL = [(tokens, context) for context in (2048, 8192, 32768) for tokens in (16, 64)]
DEFAULTS = ("reference", "sweep", "several", "append", "small", "agent")
NAMES = (*DEFAULTS, "deletion", "insertion", "screenshots", "trace")


@dataclass(frozen=True, slots=True)
class Script:
    """A script is one session, with an optional first prompt and the turns that are timed."""

    before: list[int]
    turns: list[list[int]]
    corrects: bool = False  # Then it asks for `reuse: all`, as the default would prefill it.


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    scripts: Callable[[int], list[Script]]  # Of a repetition; only `before` recurs among them.
    new_tokens: int = 1


def synthetic(
    name: str, scale: float, sessions: int, reply_tokens: int = REPLY_TOKENS
) -> list[Workload]:
    def size(tokens: int) -> int:
        return max(round(tokens * scale), 1)

    def edit(removed: int, added: int, c: int, old: Editor, new: Editor, repeat: int) -> Script:
        a, b, rest = old.text(size(A)), old.text(size(removed) if removed else 0), old.text(size(c))
        # A deletion has no new text to set its repetitions apart, so it leaves a little of B.
        middle = new.text(size(added)) if added else b[: repeat + 1]
        return Script(a + b + rest, [a + middle + rest], corrects=not removed)

    def several(old: Editor, new: Editor, repeat: int) -> Script:
        head = old.text(size(4_000))
        blocks = [(old.text(size(3_000)), old.text(size(7_000))) for _ in range(4)]
        before = [token for result, rest in blocks for token in result + rest]
        after = [token for _, rest in blocks for token in new.text(size(200)) + rest]
        return Script(head + before, [head + after])

    def append(old: Editor, new: Editor, repeat: int) -> Script:
        context, more = old.text(size(30_000)), new.text(3 * size(B_NEW))
        return Script(context, [context + more[: n * size(B_NEW)] for n in (1, 2, 3)])

    def small(tokens: int, context: int, edit: bool, old: Editor, new: Editor, _: int) -> Script:
        before = old.text(context)
        start, end = (context // 2, context // 2 + 8) if edit else (context, context)
        return Script(before, [before[:start] + new.text(tokens) + before[end:]], corrects=edit)

    def agent(old: Editor, new: Editor, repeat: int) -> Script:
        """The context is full, so each turn drops the oldest step and adds one."""
        length = max(size(750), 48)  # Without chat markers, a shorter deletion is a correction.
        system, steps = old.text(size(1_000)), [old.text(length) for _ in range(20)]
        steps += [new.text(length) for _ in range(3)]
        notes = [[], *(new.text(4) for _ in range(3))]
        prompts = [
            system + note + [token for step in steps[turn : turn + 20] for token in step]
            for turn, note in enumerate(notes)
        ]
        return Script(prompts[0], prompts[1:])

    def workload(label: str, make: Callable[..., Script], new_tokens: int = 1) -> Workload:
        def scripts(repeat: int) -> list[Script]:
            seeds = [f"{label} {session}" for session in range(sessions)]
            return [make(Editor(seed), Editor(f"{seed} {repeat}"), repeat) for seed in seeds]

        return Workload(label, scripts, new_tokens)

    if name == "sweep":
        return [
            workload(f"sweep C={size(c)}", partial(edit, B, B_NEW, c))
            for c in (C // 8, C // 4, C // 2)
        ]
    if name == "small":  # The change keeps its size at any scale.
        return [
            workload(
                f"{kind} {tokens} in {context}", partial(small, tokens, context, kind == "edit")
            )
            for tokens, context in dict.fromkeys((n, max(size(c), 256)) for n, c in SMALL)
            for kind in ("edit", "append")
        ]
    makers: dict[str, Callable[..., Script]] = {
        "reference": partial(edit, B, B_NEW, C),
        "deletion": partial(edit, B, 0, C),
        "insertion": partial(edit, 0, B_NEW, C),
        "several": several,
        "append": append,
        "agent": agent,
    }
    return [workload(name, makers[name], reply_tokens if name == "agent" else 1)]


def screenshots(config: Any, scale: float, sessions: int) -> Workload:
    """A computer-use agent keeps its three newest screenshots, of 1024 by 768 at scale 1."""
    if not Profile.of(config.to_dict()).images:
        raise InvalidInputError("the workload `screenshots` needs a Qwen3.5 or 3.6 with vision")
    rows, columns = (min(max(round(side * scale**0.5), 8), 255) for side in (24, 32))

    def script(editor: Editor) -> Script:
        system, note = editor.text(max(round(1_000 * scale), 1)), editor.text(4)
        actions = [editor.text(max(round(150 * scale), 20)) for _ in range(10)]
        seeds = [editor.random.randrange(1, 1 << 26) for _ in actions]
        turns = []
        for turn in range(len(actions)):
            prompt = list(system)
            for step, seed in enumerate(seeds[: turn + 1]):
                shown = screens.tokens(config, seed, rows, columns) if step > turn - 3 else note
                prompt += actions[step] + shown
            turns.append(prompt + note)
        return Script([], turns)

    return Workload(
        "screenshots", lambda repeat: [script(Editor(f"{n} {repeat}")) for n in range(sessions)]
    )


def entries_of(path: str) -> list[Entry]:
    """Return the log's requests, and print what was left out."""
    entries = list(read_log([path], notes := Notes()))
    for note in notes:
        print(printable(note), file=sys.stderr)
    return entries


def from_trace(path: str, model: str) -> list[Script]:
    """Return the log's sessions in order of appearance. Requests without an id count as one."""
    renderer, sessions = Renderer(model), {}  # type: ignore[var-annotated]
    for entry in entries_of(path):
        script = sessions.setdefault(entry.session_id, Script([], []))
        script.turns.append(renderer.prompt(entry).tolist())
    if not sessions:
        raise InvalidInputError(f"{path} holds no requests")
    return list(sessions.values())
