"""Judge a prompt's changes: their kinds, and the place from which nothing may be reused."""

from collections.abc import Sequence
from dataclasses import dataclass

from scr.naming.alignment import Alignment
from scr.naming.changes import name_changes
from scr.naming.excuses import excuse_for
from scr.naming.hunks import Cover
from scr.naming.template import Template
from scr.receipt import Receipt
from scr.records.match import Match
from scr.report import Edit
from scr.spans import NOWHERE, Gap, Span


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verdict has the kinds of change up to the first correction, and the runs they allow."""

    edits: tuple[Edit, ...] = ()
    runs: Sequence[Span] = ()
    limit: int = NOWHERE  # Nothing from here on is reused, from any record.
    summaries: Sequence[Gap] = ()


def judge(match: Match, template: Template, receipt: Receipt | None = None) -> Verdict:
    if not match.runs:
        return Verdict()
    alignment = Alignment(match, template)
    changes, limit = name_changes(alignment, excuse_for(match, alignment, receipt)), NOWHERE
    if changes and changes[-1].kind is Edit.CORRECTION:
        # An entry is stale if its source came after the correction, or if its target does.
        source, _, target, _ = changes[-1].hunk
        stale = (max(r.target, source + r.shift) for r in match.runs if r.source_end > source)
        limit = max(min([target, *stale]), match.common)
        if limit >= match.runs[-1].end:  # No run follows it, so it is an end that was rewritten.
            changes, limit = changes[:-1], NOWHERE
    # Before any room was made, the text is the same in other tokens, and can stay exact.
    start = min((change.hunk.target for change in changes), default=NOWHERE)
    # What follows the text that stayed is new, even a file that is read again, unless it moved.
    left = Cover(change.hunk[:2] for change in changes if change.kind is Edit.MOVE)
    arrived = {run for run in alignment.moved if left.holds_some_of(run.source, run.source_end)}
    runs = [
        run if run.end <= limit else run.clip(0, limit)
        for run in match.runs
        if start < run.end
        and run.target < limit
        and (run.target < alignment.tail or run in arrived)
    ]
    summaries = [hunk[2:] for kind, hunk, _ in changes if kind is Edit.OLD_TURNS and hunk.added]
    return Verdict(tuple(dict.fromkeys(change.kind for change in changes)), runs, limit, summaries)
