"""Apply `--scr-reuse`: reuse entries after edits that make room, and none after a correction."""

import dataclasses
from collections.abc import Sequence
from itertools import takewhile

from scr.config import Settings
from scr.diff import common_prefix
from scr.images import Images
from scr.naming.template import Template
from scr.naming.verdict import Verdict, judge
from scr.planning.plan import shortest_run
from scr.planning.short_runs import with_short_runs
from scr.receipt import Receipt
from scr.records.match import TAKEN_BACK_TOKENS, Match, compare
from scr.records.record import Record
from scr.spans import NOWHERE, Tokens

_CLOSER = 64  # Tokens of the prompt by which an older record must beat a newer one.


class Policy:
    """The policy says what a prompt may take from each record.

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
        receipt: Receipt | None,
        *,
        guarded: bool,
    ) -> None:
        """`records` are the session's own, the newest first. `known` caches their diffs."""
        self._records, self._prompt, self._images = records, prompt, images
        self._settings, self._known, self._template = settings, known, template
        self._receipt = receipt
        self._judged = self._predecessor() if guarded and settings.reuse == "safe" else None
        self._verdict = judge(self._judged, template, receipt) if self._judged else Verdict()

    def match(self, record: Record) -> Match:
        judged, verdict = self._judged, self._verdict
        if judged is None and record in self._records:
            verdict = judge(match := self._diff(record), self._template, self._receipt)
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
        """Return whether a correction has cost runs that so long a prefix does not make up for."""
        judged = self._judged if self._verdict.limit < NOWHERE else None
        return judged is not None and prefix_len < judged.runs[-1].end - 1

    def _predecessor(self) -> Match | None:
        """Return the match of the newest record, unless an older one is much closer."""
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
        """Count the old prompt's last tokens that are the template's, or end the new one too."""
        end = record.tokens[: record.prompt_len][::-1][:TAKEN_BACK_TOKENS]
        framing = len(list(takewhile(self._template.framing.__contains__, end.tolist())))
        return max(framing, common_prefix(end, self._prompt[::-1]))
