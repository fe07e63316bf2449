"""Name each change between a record and a prompt, message by message."""

import bisect
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from scr.edits import wording
from scr.edits.hunks import Hunk, between, in_order, trimmed, uncovered
from scr.edits.passages import LONG, VERY_LONG, Message, Passages
from scr.edits.template import Outline, Part, Role, Template
from scr.records import Match
from scr.report import Edit
from scr.spans import Span, Tokens

_OLDEST_TOKENS = 32  # The least that makes room. A shorter first turn was taken back.
_OPENING_WORDS = 24  # Tokens at a message's start that may say what it is.
_SUMMARY_TOKENS = 2048
_MAX_PAIRS = 1 << 12  # Of an old and a new message, that are compared in one place.


class Change(NamedTuple):
    kind: Edit
    hunk: Hunk
    in_summary: bool = False  # Then it makes room only if turns go too.


class Changes:
    """The changes before the match's runs, in the order of the prompt."""

    def __init__(self, match: Match, template: Template) -> None:
        self._template, self._match = template, match
        self._old, self._new = match.record.tokens, match.prompt
        chain = in_order(match.runs)
        self._anchors = [Span(0, 0, match.common), *chain]
        self._ends = [run.end for run in self._anchors]
        self.tail = self._ends[-1]  # New text from here on is appended, or has moved there.
        self.moved = _moved(match, chain)
        self._passages = Passages(template, self._old, self._new, self.moved, self.tail)
        self._before = self._after = Outline(template, self._old)
        self._is_chat = len(self._before) > 1 and self._before.index(match.record.prompt_len) > 0
        if self._is_chat:
            self._after = Outline(template, self._new)
        users = (n for n in range(len(self._before)) if self._before.role(n) is Role.USER)
        self._first_user = next(users, 0)

    def up_to_a_correction(self) -> list[Change]:
        """The changes in order. Only the last may be a correction."""
        changes = []
        for change in self._all():
            changes.append(change)
            if change.kind is Edit.CORRECTION:
                break
        if not any(each.kind is Edit.OLD_TURNS and not each.in_summary for each in changes):
            for index, change in enumerate(changes):
                if change.in_summary:
                    return [*changes[:index], Change(Edit.CORRECTION, change.hunk)]
        return changes

    def _all(self) -> Iterator[Change]:
        last = self._anchors[-1]
        hunks = list(between(self._anchors, Hunk(0, last.source_end, 0, last.end)))
        # What follows the chain matters only to runs that moved from there, or to there.
        old_end = max((run.source_end for run in self.moved), default=0)
        if old_end > last.source_end or (self.moved and self.moved[-1].end > self.tail):
            old_end = max(old_end, self._match.record.prompt_len * self._is_chat, last.source_end)
            new_end = len(self._new) if self._is_chat else last.end
            hunks.append(Hunk(last.source_end, old_end, last.end, new_end))
        if not self._is_chat:
            yield from self._within(Message(Hunk(0, len(self._old), 0, len(self._new))), hunks)
            return
        known = max(self._match.record.prompt_len, self._match.reach.source_end)
        for old, new in self._regions(hunks):
            if old[-1].end > known:  # The rest is a reply that the prompt does not repeat.
                old = [part._replace(end=max(min(part.end, known), part.start)) for part in old]
            yield from self._of_region(old, new)

    def _regions(self, hunks: list[Hunk]) -> Iterator[tuple[list[Part], list[Part]]]:
        """The old and the new parts that each group of neighbouring hunks touches."""
        before, after, spans = self._before, self._after, list[list[int]]()
        for hunk in hunks:
            # The tokens on either side are the same in both texts, and so are their parts.
            first = before.index(max(hunk.source - 1, 0)), after.index(max(hunk.target - 1, 0))
            last = before.index(hunk.source_end), after.index(hunk.end)
            if spans and (first[0] <= spans[-1][2] or first[1] <= spans[-1][3]):
                spans[-1][2:] = last
            else:
                spans.append([*first, *last])
        for old_first, new_first, old_last, new_last in spans:
            yield before.parts(old_first, old_last), after.parts(new_first, new_last)

    def _of_region(self, old: list[Part], new: list[Part]) -> Iterator[Change]:
        place = Hunk(old[-1].end, old[-1].end, new[-1].end, new[-1].end)
        if self._template.instructs_in_user:
            old, new = self._with_instructions_apart(old, new)
        old, new = ([part for part in parts if part.length] for parts in (old, new))
        thoughts = {self._key(self._new, p) for p in new if p.role is Role.REASONING}
        dropped = [
            part
            for part in old
            if part.role is Role.REASONING
            and not (thoughts and self._key(self._old, part) in thoughts)
        ]
        if len(dropped) <= sum(part.role is Role.REASONING for part in old) - len(thoughts):
            old = [part for part in old if part not in dropped] if dropped else old
        else:  # Some reasoning was rewritten.
            dropped = []
        changes = [
            Change(Edit.REASONING, Hunk(p.start, p.end, *[self._target_of(p.start)] * 2))
            for p in dropped
        ]
        for gone, came, at in self._blocks(old, new, place):
            changes += self._of_block(gone, came, at)
        yield from sorted(changes, key=lambda change: change.hunk.source)

    def _blocks(
        self, old: list[Part], new: list[Part], end: Hunk
    ) -> Iterator[tuple[list[Part], list[Part], Hunk]]:
        """The stretches of parts that have no equal on the other side, and where each stands."""
        a, b = ([self._key(t, p) for p in ps] for t, ps in ((self._old, old), (self._new, new)))
        if a == b:
            return
        if len(a) == len(b) <= 3 and all(x[0] is y[0] for x, y in zip(a, b, strict=True)):
            codes = [(n, n + 1, n, n + 1) for n in range(len(a)) if a[n] != b[n]]
        else:
            opcodes = SequenceMatcher(None, a, b).get_opcodes()
            codes = [(i, j, k, m) for tag, i, j, k, m in opcodes if tag != "equal"]
        for i, j, k, m in codes:
            source = old[i].header if i < len(old) else end.source
            target = new[k].header if k < len(new) else end.target
            ends = old[j - 1].end if j > i else source, new[m - 1].end if m > k else target
            yield old[i:j], new[k:m], Hunk(source, ends[0], target, ends[1])

    def _of_block(self, old: list[Part], new: list[Part], at: Hunk) -> Iterator[Change]:
        if self._passages.moves(at):
            yield Change(Edit.MOVE, at)
            return
        oldest = bool(old) and self._before.index(old[0].start) <= self._first_user + 1
        oldest = oldest or (bool(old) and self._follows_the_opening(old[0]))
        pairs = self._paired(old, new)
        alike = not pairs and [part.role for part in old] == [part.role for part in new]
        if alike and not self._drops_turns(old, new, oldest):
            pairs = list(zip(old, new, strict=True))
        for before, after in pairs:
            yield from self._of_pair(before, after)
        gone = [part for part in old if all(part is not pair[0] for pair in pairs)]
        came = [part for part in new if all(part is not pair[1] for pair in pairs)]
        came = [p for p in came if p.start < self.tail and not self._has_moved(p, self._new)]
        moved = [part for part in gone if len(gone) <= 4 and self._has_moved(part, self._old)]
        yield from (Change(Edit.MOVE, Hunk(p.start, p.end, at.target, at.target)) for p in moved)
        gone = [part for part in gone if part not in moved]
        if gone or came:
            source = gone[0].header if gone else at.source
            hunk = Hunk(source, max(at.source_end, source), at.target, at.end)
            yield Change(self._of_whole_parts(gone, came, oldest), hunk)

    def _of_whole_parts(self, gone: list[Part], came: list[Part], oldest: bool) -> Edit:
        if self._drops_turns(gone, came, oldest):
            return Edit.OLD_TURNS
        if came or any(part.role is Role.SYSTEM for part in gone):
            return Edit.CORRECTION
        given = [part for part in gone if part.role in (Role.USER, Role.TOOL)]
        if given and all(self._passages.is_image(self._old[p.start : p.end]) for p in given):
            return Edit.IMAGE
        # A step of an agent is a call and then its output. A user's turn is the other way round.
        least = LONG if gone[0].role is Role.ASSISTANT else VERY_LONG
        output = given and all(self._is_output(part, least) for part in given)
        return Edit.TOOL_OUTPUT if output else Edit.CORRECTION

    def _drops_turns(self, gone: list[Part], came: list[Part], oldest: bool) -> bool:
        """Whether whole turns go, and what takes their place is at most a summary."""
        removed, added = (sum(part.length for part in parts) for parts in (gone, came))
        summary = bool(came) and wording.mentions_summary(self._opening(self._new, came[0]))
        for tokens, parts in ((self._old, gone), (self._new, came)):
            for part in (part for part in parts if part.role is Role.SYSTEM):
                if not wording.mentions_summary(self._opening(tokens, part)):
                    return False
        turns = sum(part.role in (Role.USER, Role.TOOL) for part in gone)
        if not oldest and (turns < 2 or removed < 2 * VERY_LONG):
            return False
        if not came:
            return removed >= _OLDEST_TOKENS
        if len(gone) < 2 or len(came) > 3:
            return False
        if summary:
            return removed >= _OLDEST_TOKENS and added <= 2 * removed
        return 2 * added <= removed and (turns >= 2 or removed >= 2 * VERY_LONG)

    def _of_pair(self, old: Part, new: Part) -> list[Change]:
        whole = Hunk(old.start, old.end, new.start, new.end)
        labels = self._label(self._old, old), self._label(self._new, new)
        changes = []
        if labels[0] != labels[1]:
            texts = (self._template.text(np.array(own, dtype=np.int64)) for own in labels)
            same = len({wording.without_stamps(text, system=False) for text in texts}) == 1
            header = Hunk(old.header, old.start, new.header, new.start)
            changes.append(Change(Edit.STAMP if same else Edit.CORRECTION, header))
        strict = self._template.instructs_in_user and old.role is Role.USER
        strict = strict and self._before.index(old.start) == self._first_user
        message = Message(whole, old.role, strict)
        for change in self._within(message, list(between(self._anchors_in(new), whole))):
            kind, hunk, _ = change
            if kind is Edit.CORRECTION and hunk.target >= self.tail and not hunk.removed:
                continue  # The last message has grown.
            if kind is Edit.CORRECTION and self._is_in_summary(hunk, new):
                change = Change(Edit.OLD_TURNS, hunk, in_summary=True)
            changes.append(change)
        return changes

    def _within(self, message: Message, hunks: list[Hunk]) -> Iterator[Change]:
        reordered = None
        for hunk in (trimmed(each, self._old, self._new) for each in hunks):
            kind = self._passages.name(hunk, message) if hunk.removed or hunk.added else None
            if kind is Edit.CORRECTION and message.role not in (Role.TOOL, Role.REASONING):
                if reordered is None:
                    reordered = self._passages.reorders(message, hunks[-1])
                kind = Edit.MOVE if reordered else kind
            if kind is not None:
                yield Change(kind, hunk)

    def _paired(self, old: list[Part], new: list[Part]) -> list[tuple[Part, Part]]:
        """Old and new parts that are two versions of one, in order."""
        if len(old) == len(new) == 1:
            return [(old[0], new[0])] if old[0].role is new[0].role else []
        pairs = []
        for after in new if len(old) * len(new) <= _MAX_PAIRS else ():
            shared = [self._shared(before, after) for before in old]
            if any(shared):
                index = shared.index(max(shared))
                pairs.append((old[index], after))
                old = old[index + 1 :]
        return pairs

    def _shared(self, old: Part, new: Part) -> int:
        """How many tokens the parts share, or 0 if they are not two versions of one."""
        if old.role is not new.role:
            return 0
        hunks = between(self._anchors_in(new), Hunk(old.start, old.end, new.start, new.end))
        shared = new.length - sum(trimmed(hunk, self._old, self._new).added for hunk in hunks)
        if shared > 1 and 2 * shared >= min(old.length, new.length):
            return shared
        return int(old.role is Role.TOOL or (old.role is Role.SYSTEM and old.header == new.header))

    def _anchors_in(self, part: Part) -> list[Span]:
        first = bisect.bisect_right(self._ends, part.start)
        return self._anchors[first : bisect.bisect_left(self._ends, part.end) + 1]

    def _has_moved(self, part: Part, tokens: Tokens) -> bool:
        """Whether the part is in the other text too, at a place that is not its own."""
        own = tokens[part.start : part.end]
        if tokens is self._new:
            return self._passages.moves(Hunk(0, 0, part.start, part.end))
        if self._passages.moves(Hunk(part.start, part.end, 0, 0)):
            return True
        instruction = part.role in (Role.SYSTEM, Role.USER) and part.length <= 2 * VERY_LONG
        return instruction and self._passages.ends_with(wording.sentences(self._template.text(own)))

    def _is_output(self, part: Part, least: int) -> bool:
        if part.role is Role.TOOL or wording.starts_as_output(self._opening(self._old, part)):
            return True
        text = self._passages.excerpt(self._old[part.start : part.end])
        return part.length >= least and not wording.instructs(text)

    def _is_in_summary(self, hunk: Hunk, part: Part) -> bool:
        start = max(part.start, hunk.target - _SUMMARY_TOKENS)
        text = self._template.text(self._new[start : min(hunk.target + _OPENING_WORDS, part.end)])
        return part.role is not Role.TOOL and wording.has_summary_heading(text)

    def _follows_the_opening(self, part: Part) -> bool:
        """Whether only the first user message and summaries stand between the system and it."""
        index = self._before.index(part.start)
        if index > self._first_user + 4:
            return False
        earlier = [p for p in self._before.parts(self._first_user, index - 1) if p.length]
        summaries = [wording.mentions_summary(self._opening(self._old, p)) for p in earlier]
        return len(earlier) < 2 or any(summaries[-2:])

    def _with_instructions_apart(
        self, old: list[Part], new: list[Part]
    ) -> tuple[list[Part], list[Part]]:
        """Where the first turn goes, part its message from the instructions that lead it."""
        index = self._first_user - self._before.index(old[0].start)
        if not 0 <= index < min(len(old), len(new)) or new[index].role is not Role.USER:
            return old, new
        a, b = old[index], new[index]
        whole = Hunk(a.start, a.end, b.start, b.end)
        last = [whole, *between(self._anchors, whole)][-1]
        hunk, blanks = trimmed(last, self._old, self._new), self._template.blanks
        if len(old) == len(new) and a.end - hunk.source_end > _OPENING_WORDS // 4:
            return old, new  # No turn goes.
        for back in range(min(_OPENING_WORDS, hunk.target - max(last.target - LONG, b.start))):
            source, target = hunk.source - back, hunk.target - back
            if self._template.text(self._new[target - 2 : target]).endswith("\n\n"):
                edge = 1 + (self._new[target - 2] in blanks)
                old[index : index + 1], new[index : index + 1] = (
                    [
                        Part(Role.SYSTEM, part.header, part.start, at - edge),
                        Part(Role.USER, at, at, max(part.end, at)),
                    ]
                    for part, at in ((a, source), (b, target))
                )
                break
        return old, new

    def _target_of(self, source: int) -> int:
        """Where the last run that starts before `source` ends in the prompt."""
        index = bisect.bisect_left(self._anchors, source, key=lambda run: run.source)
        return self._ends[max(index - 1, 0)]

    def _opening(self, tokens: Tokens, part: Part) -> str:
        return self._template.text(tokens[part.start : min(part.start + _OPENING_WORDS, part.end)])

    def _label(self, tokens: Tokens, part: Part) -> tuple[int, ...]:
        """What the part's header has beside the template's own words, such as a tool's name."""
        framing = self._template.framing
        return tuple(t for t in tokens[part.header : part.start].tolist() if t not in framing)

    def _key(self, tokens: Tokens, part: Part) -> tuple[Role, tuple[int, ...], bytes]:
        return part.role, self._label(tokens, part), tokens[part.start : part.end].tobytes()


def _moved(match: Match, chain: list[Span]) -> list[Span]:
    """The runs outside the chain, but for copies of text that is still in its place."""
    if len(chain) == len(match.runs):
        return []
    ends, sources = {run.end for run in chain}, [(run.source, run.source_end) for run in chain]

    def left_its_place(run: Span) -> bool:
        return (
            2 * sum(b - a for a, b in uncovered(run.source, run.source_end, sources)) >= run.length
        )

    return [run for run in match.runs if run.end not in ends and left_its_place(run)]
