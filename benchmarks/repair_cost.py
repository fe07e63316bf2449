"""Count what the repair adds to the new text, when old results are cleared on every turn.

Coding agents are served on paper. Their messages are stretches of Python's library, or with
`--words` words drawn at random. Flags that start with `--scr-` set the planner.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import diff
from scr.config import InvalidInputError, Settings
from scr.editing.dialects import PLACEHOLDER
from scr.flags import add_flags, given_flags
from scr.planning.plan import MAX_MOVES
from scr.replay.render import Renderer
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation
from scr.spans import Tokens
from scrbench import coding

KEPT = 5

Text = Callable[[int], Tokens]  # It returns so many tokens.


def turns(
    shape: coding.Shape, renderer: Renderer, text: Text
) -> Iterator[tuple[Tokens, Tokens, int]]:
    """Yield each prompt, its reply, and the tokens that the prompt has appended.

    As under Qwen3's template, reasoning goes once a user speaks again.
    """
    opening = {str(role): renderer.encode(f"<|im_start|>{role}\n") for role, *_ in shape.messages}
    marks = "<|im_end|>", "<think>", "</think>", PLACEHOLDER
    close, think, thought, placeholder = map(renderer.encode, marks)
    chat: list[tuple[str, list[Tokens]]] = []  # Each message's reasoning and content.
    appended, nothing = 0, close[:0]
    for role, content, reasoning in shape.messages:
        parts = [np.concatenate([think, text(reasoning), thought]) if reasoning else nothing]
        parts.append(text(content))
        appended += len(opening[role])
        if role == "assistant":
            for result in [own for who, own in chat if who == "tool"][:-KEPT]:
                result[1] = min(result[1], placeholder, key=len)
            shown = [part for who, own in chat for part in (opening[who], *own, close)]
            yield np.concatenate([*shown, opening[role]]), np.concatenate(parts), appended
            appended = 0
        else:
            appended += content
        for _, own in chat if role == "user" else ():
            own[0] = nothing
        chat.append((role, parts))
        appended += len(close)


def measure(shapes: list[coding.Shape], settings: Settings, words: bool) -> tuple[int, int, int]:
    """Return the tokens that were appended, those computed, and of these the mentions."""
    with tempfile.TemporaryDirectory() as folder:
        model = coding.write_model("qwen3-4b", Path(folder))
        renderer, drawn, pick = Renderer(str(model)), coding.Words(model), random.Random(0)
        flops, template = renderer.profile.flops, renderer.template
        total = sum(shape.tokens for shape in shapes)
        source = renderer.encode(drawn.text(pick, total)) if words else diff.real_text(total)
    taken, counts = 0, np.zeros(3, dtype=np.int64)

    def text(tokens: int) -> Tokens:
        nonlocal taken
        taken += tokens
        return source[taken - tokens : taken]

    for shape in shapes:
        simulation = Simulation(Boundless(settings), MAX_MOVES["bfloat16"], template, flops)
        for prompt, reply, appended in turns(shape, renderer, text):
            request = Request(SessionKey("agent"), np.append(prompt, reply), len(prompt), settings)
            report, _ = simulation.serve(request)
            counts += appended, report.computed_tokens, report.mention_tokens
    appended, computed, mentions = counts.tolist()
    return appended, computed, mentions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=Path, help="their shapes; default: modelled ones")
    parser.add_argument("--words", action="store_true", help="fill them with random words")
    add_flags(parser, ("repair_tokens", "mention_tokens"))
    args = parser.parse_args()
    try:
        shapes = coding.read_shapes(args.sessions) if args.sessions else coding.modelled_shapes()
        appended, computed, mentions = measure(
            shapes, Settings.load(**given_flags(args)), args.words
        )
    except (InvalidInputError, OSError) as error:
        sys.exit(f"repair_cost: {error}")
    print(f"{appended:,} new tokens; {computed:,} computed, {mentions:,} of them at mentions")
    print(f"{computed / appended:.3f} times the new text")


if __name__ == "__main__":
    main()
