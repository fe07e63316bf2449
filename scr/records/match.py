"""Compare a new prompt with a record."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from scr.diff import common_prefix, find_runs
from scr.images import Images, position
from scr.records.record import Record
from scr.report import Edit
from scr.spans import Gap, Span, Tokens, gaps_within, total_length

# A chat template may rewrite this many of a prompt's last tokens once the reply is appended.
_TEMPLATE_TAIL_TOKENS = 64
# It may take back this much of them, such as the opening of a reasoning block.
TAKEN_BACK_TOKENS = 8


@dataclass(frozen=True)
class Match:
    """A match holds a prompt's common prefix with a record, and the runs that survive after it."""

    record: Record
    common: int
    runs: Sequence[Span]
    prompt: Tokens = field(repr=False)
    images: Images = ()  # The prompt's.
    taken_back: int = TAKEN_BACK_TOKENS  # Of the old prompt's last tokens, those that say nothing.
    edits: tuple[Edit, ...] = ()
    summaries: Sequence[Gap] = ()  # Where the prompt has a summary in the place of old turns.

    def rotation(self, span: Span) -> int:
        """Return by how many positions the span's keys rotate, on all of mRoPE's axes alike."""
        return position(self.images, span.target) - position(self.record.images, span.source)

    def follows_edit(self, span: Span) -> bool:
        """Return whether the span lies after the first change, and not in the common prefix."""
        return span.end > self.common

    def moves(self, span: Span) -> bool:
        return bool(span.shift or self.rotation(span))

    @cached_property
    def covered(self) -> int:
        return self.common + total_length(self.runs)

    @cached_property
    def removed(self) -> list[Gap]:
        """Return the stretches of the record that are in neither the common prefix nor a run."""
        kept, reach = [], 0
        for run in sorted(self.runs, key=lambda run: run.source):  # Runs may share a source.
            kept.append(Span(run.source, run.source, run.length).clip(reach, run.source_end))
            reach = max(reach, run.source_end)
        return gaps_within(kept, self.common, self.record.length)

    @cached_property
    def added(self) -> list[Gap]:
        """Return the stretches of the prompt that are in neither the common prefix nor a run."""
        return gaps_within(self.runs, self.common, len(self.prompt))

    @cached_property
    def reach(self) -> Span:
        """Return the run, or else the common prefix, that gets furthest in the record."""
        return max((Span(0, 0, self.common), *self.runs), key=lambda run: run.source_end)

    @property
    def appends(self) -> bool:
        """Return whether the record's prompt is kept whole, but for a chat template's tail."""
        return self.record.prompt_len - self.common <= _TEMPLATE_TAIL_TOKENS

    @property
    def continues(self) -> bool:
        """Return whether the prompt is the record's next turn, and not a side request or a branch.

        It is if it keeps the old prompt whole, or at least half of what follows the first
        change. A shared system prompt alone does not count.
        """
        return self.appends or 2 * total_length(self.runs) >= self.record.prompt_len - self.common


def compare(record: Record, prompt: Tokens, min_run: int, images: Images = ()) -> Match:
    """Diff `prompt` against `record`.

    Only text after the common prefix is a source. A second copy of text that is still in place
    is new text, which keeps append-only conversations exact and makes their diff trivial.
    """
    common = common_prefix(record.tokens, prompt)
    runs = find_runs(record.tokens[common:], prompt[common:], min_run)
    placed = [Span(run.source + common, run.target + common, run.length) for run in runs]
    return Match(record, common, placed, prompt, images)
