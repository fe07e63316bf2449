"""Write one self-contained page, with a strip for each turn."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from scr.replay.analysis import Outcome
from scr.replay.totals import Totals
from scr.spans import gaps_within
from scr.text import printable

MAX_TURNS = 2000


class Page:
    def __init__(self) -> None:
        self._sessions: dict[str, list[dict[str, Any]]] = {}
        self._count = 0

    def add(self, outcome: Outcome) -> None:
        if self._count == MAX_TURNS:
            return
        self._count += 1
        report = outcome.reports.get("live", outcome.reports["scr"])
        gaps = gaps_within(report.spans, report.prefix_tokens, report.prompt_tokens)
        parts = [(0, report.prefix_tokens, "prefix"), *((*gap, "computed") for gap in gaps)]
        parts += [(span.target, span.end, "reused") for span in report.spans]
        self._sessions.setdefault(printable(outcome.session), []).append(
            {
                "line": outcome.entry.line,
                "file": printable(outcome.entry.file),
                "report": report,
                "baseline": outcome.reports["prefix"].computed_tokens,
                "parts": sorted(part for part in parts if part[1] > part[0]),
                "edits": {at: printable(text) for at, text in outcome.edits.items()},
            }
        )

    def write(self, path: Path, title: str, totals: Totals) -> None:
        source = files(__package__).joinpath("page.html").read_text("utf-8")
        template = Environment(autoescape=True, trim_blocks=True).from_string(source)
        values = {"sessions": self._sessions, "shown": self._count, "totals": totals}
        path.write_text(template.render(title=printable(title), **values), "utf-8")
