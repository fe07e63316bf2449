"""Each log format has a reader. The first that claims a JSON object reads it."""

from scr.replay.entry import Notes
from scr.replay.formats.bodies import Bodies
from scr.replay.formats.claude_code import ClaudeCode
from scr.replay.formats.codex import Codex
from scr.replay.formats.litellm import LiteLlm
from scr.replay.formats.otel import Spans
from scr.replay.formats.pi import Pi
from scr.replay.formats.reader import Reader
from scr.replay.formats.sglang import SglangLog


def readers(bodies: Bodies, notes: Notes) -> list[Reader]:
    """Return the readers for one file. `bodies` may serve other files too."""
    others = (SglangLog, Spans, LiteLlm, Codex, Pi, ClaudeCode)
    return [*(reader(bodies, notes) for reader in others), bodies]
