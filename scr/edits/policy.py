"""`--scr-reuse safe`: reuse entries after edits that make room, and none after a correction."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from scr.config import Settings
from scr.diff import common_prefix
from scr.edits.alignment import Alignment
from scr.edits.hunks import Cover
from scr.edits.naming import name_changes
from scr.edits.template import Template
from scr.images import Images
from scr.plan import shortest_run
from scr.records import TAKEN_BACK_TOKENS, Match, Record, compare
from scr.report import Edit
from scr.short_runs import with_short_runs
from scr.spans import NOWHERE, Gap, Span, Tokens

_CLOSER = 64  # Tokens of the prompt by which an older record must beat a newer one.


@dataclass(frozen=True, slots=True)
class Verdict:
    """The kinds of change up to the first correction, and the runs that they allow."""

    edits: tuple[Edit, ...] = ()
    runs: Sequence[Span] = ()
    limit: int = NOWHERE  # Nothing from here on is reused, from any record.
    summaries: Sequence[Gap] = ()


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
    summaries = [hunk[2:] for kind, hunk, _ in changes if kind is Edit.OLD_TURNS and hunk.added]
    return Verdict(tuple(dict.fromkeys(change.kind for change in changes)), runs, limit, summaries)


class Sources:
    """What a prompt may take from each record.

    Under `safe`, only the record that the prompt is an edit of is judged, and only it gives runs.
    Against an older one, a correction may look like an edit that makes room.
    """

    def __init__(
        self,
        records: Sequence[Record],
        prompt: Tokens,
        images: Images,
        settings: Settings,
        known: dict[Record, Match],
        template: Template,
        *,
        guarded: bool,
    ) -> None:
        """`records` are the session's own, the newest first. `known` caches their diffs."""
        self._records, self._prompt, self._images = records, prompt, images
        self._settings, self._known, self._template = settings, known, template
        self._judged = self._predecessor() if guarded and settings.reuse == "safe" else None
        self._verdict = judge(self._judged, template) if self._judged else Verdict()

    def match(self, record: Record) -> Match:
        judged, verdict = self._judged, self._verdict
        if judged is None and record in self._records:
            verdict = judge(match := self._diff(record), self._template)
            return dataclasses.replace(match, edits=verdict.edits, summaries=verdict.summaries)
        if judged and record is judged.record:
            common, runs = judged.common, verdict.runs
        else:
            common, runs = min(common_prefix(record.tokens, self._prompt), verdict.limit), ()
        safe = self._settings.reuse == "safe"
        taken_back = self._says_nothing(record) if safe else TAKEN_BACK_TOKENS
        named = verdict.edits, verdict.summaries
        return Match(record, common, runs, self._prompt, self._images, taken_back, *named)

    def withholds(self, prefix_len: int) -> bool:
        """Whether a correction has cost runs that a prefix of this length does not make up for."""
        judged = self._judged if self._verdict.limit < NOWHERE else None
        return judged is not None and prefix_len < judged.runs[-1].end - 1

    def _predecessor(self) -> Match | None:
        """The newest record, unless an older one is much closer to the prompt."""
        best = None
        for record in self._records:
            if best and min(record.length, len(self._prompt)) <= best.covered + _CLOSER:
                continue
            if best is None or self._diff(record).covered > best.covered + _CLOSER:
                best = self._diff(record)
                if best.common >= max(record.prompt_len - TAKEN_BACK_TOKENS, _CLOSER):
                    break  # It appends. New text is new, even if an older record has it.
        return best

    def _diff(self, record: Record) -> Match:
        if record not in self._known:
            match = compare(record, self._prompt, shortest_run(self._settings), self._images)
            self._known[record] = with_short_runs(match, self._settings)
        return self._known[record]

    def _says_nothing(self, record: Record) -> int:
        """How many of the old prompt's last tokens are the template's, or end the new one too."""
        end = record.tokens[: record.prompt_len][::-1][:TAKEN_BACK_TOKENS]
        framing = len(list(takewhile(self._template.framing.__contains__, end.tolist())))
        return max(framing, common_prefix(end, self._prompt[::-1]))
