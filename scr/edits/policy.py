"""`--scr-reuse safe`: reuse entries after edits that make room, and none after a correction."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from scr.diff import common_prefix
from scr.edits.alignment import Alignment
from scr.edits.hunks import Cover
from scr.edits.naming import name_changes
from scr.edits.template import Template
from scr.records import TAKEN_BACK_TOKENS, Match, Record
from scr.report import Edit
from scr.spans import NOWHERE, Span, Tokens

_CLOSER = 64  # Tokens of the prompt by which an older record must beat a newer one.


@dataclass(frozen=True, slots=True)
class Verdict:
    """The kinds of change up to the first correction, and the runs that they allow."""

    edits: tuple[Edit, ...] = ()
    runs: Sequence[Span] = ()
    limit: int = NOWHERE  # Nothing from here on is reused, from any record.


def judge(match: Match, template: Template) -> Verdict:
    if not match.runs:
        return Verdict()
    alignment = Alignment(match, template)
    changes, limit = name_changes(alignment), NOWHERE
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
    return Verdict(tuple(dict.fromkeys(change.kind for change in changes)), runs, limit)


def predecessor(
    records: Sequence[Record], prompt: Tokens, diff: Callable[[Record], Match]
) -> Match | None:
    """The record that the prompt is an edit of: the newest, unless an older one is much closer.

    Only this one is judged, and only it gives runs. Against an older record, a correction may
    look like an edit that makes room.
    """
    best = None
    for record in records:
        if best and min(record.length, len(prompt)) <= best.covered + _CLOSER:
            continue
        if best is None or diff(record).covered > best.covered + _CLOSER:
            best = diff(record)
            if best.common >= max(record.prompt_len - TAKEN_BACK_TOKENS, _CLOSER):
                break  # It appends. What an older record has of the new text is new all the same.
    return best


def allowed(match: Match, verdict: Verdict, template: Template, *, judged: bool) -> Match:
    """What the verdict leaves of a match: a prefix, and runs if it is the one that was `judged`."""
    # A hybrid's state may have seen an end of the old prompt that is gone, if that says nothing:
    # it is the template's, or it ends the new prompt too.
    end = match.record.tokens[: match.record.prompt_len][::-1][:TAKEN_BACK_TOKENS]
    framing = len(list(takewhile(template.framing.__contains__, end.tolist())))
    taken_back = max(framing, common_prefix(end, match.prompt[::-1]))
    common, runs = min(match.common, verdict.limit), verdict.runs if judged else ()
    return dataclasses.replace(match, common=common, runs=runs, taken_back=taken_back)
