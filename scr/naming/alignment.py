"""Line up the messages of a record with those of a prompt, wherever the two differ."""

import bisect
from collections.abc import Hashable, Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

import numpy as np

from scr.naming.hunks import Cover, Hunk, between, in_order, trimmed
from scr.naming.template import Outline, Part, Role, Template
from scr.records.match import Match
from scr.spans import Span, Tokens

_MAX_PAIRS = 1 << 10  # Of an old and a new message, that are compared in one place.
_FIRST_WORDS = 24  # Tokens with which two different messages may begin alike.
_LAST_WORDS = 6


class Block(NamedTuple):
    """A block is neighbouring parts that have no equal on the other side, with their place."""

    old: list[Part]
    new: list[Part]
    place: Hunk


class Alignment:
    """The `anchors` are the text that stayed in place. It ends at `tail` in the prompt."""

    def __init__(self, match: Match, template: Template) -> None:
        self.template, self._match = template, match
        self.old, self.new = match.record.tokens, match.prompt
        self.had_images = bool(match.record.images)
        chain = in_order(match.runs)
        self._anchors = [Span(0, 0, match.common), *chain]
        self._ends = [run.end for run in self._anchors]
        self.tail, self.moved = self._ends[-1], _moved(match, chain)

        last = Span(len(self.old), len(self.new), 0) if self.moved else self._anchors[-1]
        marks = template.marks(self.old, 0, last.source)
        self.before = self._after = Outline(template, self.old, marks)
        self.is_chat = self.before.index(match.record.prompt_len) > 0
        if self.is_chat:
            later = template.marks(self.new, match.common, last.target)
            self._after = Outline(template, self.new, np.append(marks[marks < match.common], later))
        self.first_user = self.before.first(Role.USER)

    def hunks(self) -> list[Hunk]:
        """Return all that differs before some run."""
        last = self._anchors[-1]
        hunks = list(between(self._anchors, Hunk(0, last.source_end, 0, last.end)))
        old_end = max((run.source_end for run in self.moved), default=0)
        if old_end > last.source_end or (self.moved and self.moved[-1].end > self.tail):
            old_end = max(old_end, last.source_end, self._match.record.prompt_len * self.is_chat)
            new_end = len(self.new) if self.is_chat else last.end
            hunks.append(Hunk(last.source_end, old_end, last.end, new_end))
        return hunks

    def hunks_of(self, old: Part, new: Part) -> list[Hunk]:
        """Return where the texts of two parts differ."""
        first = bisect.bisect_right(self._ends, new.start)
        anchors = self._anchors[first : bisect.bisect_left(self._ends, new.end) + 1]
        return list(between(anchors, Hunk(old.start, old.end, new.start, new.end)))

    def regions(self) -> Iterator[tuple[list[Part], list[Part]]]:
        """Return the old and the new parts that each group of neighbouring hunks touches."""
        before, after, spans = self.before, self._after, list[list[int]]()
        for source, source_end, target, end in self.hunks():
            # The tokens on either side are the same in both texts, and so are their parts.
            first = before.index(max(source - 1, 0)), after.index(max(target - 1, 0))
            last = before.index(source_end), after.index(end)
            if source_end > before.ends[last[0]] or end > after.ends[last[1]]:
                last = last[0] + 1, last[1] + 1  # It reaches into the next part's header.
            if spans and (first[0] <= spans[-1][2] or first[1] <= spans[-1][3]):
                spans[-1][2:] = max(last[0], spans[-1][2]), max(last[1], spans[-1][3])
            else:
                spans.append([*first, *last])
        known = max(self._match.record.prompt_len, self._match.reach.source_end)
        for old_first, new_first, old_last, new_last in spans:
            old = before.parts(old_first, old_last)
            if old[-1].end > known:  # The rest is a reply that the prompt does not repeat.
                old = [part._replace(end=max(min(part.end, known), part.start)) for part in old]
            yield old, after.parts(new_first, new_last)

    def blocks(self, old: list[Part], new: list[Part], end: tuple[int, int]) -> Iterator[Block]:
        """Return the blocks of a region that ends at `end` in the record and the prompt."""
        while old and new and self.equal(old[-1], new[-1]):
            old, new, end = old[:-1], new[:-1], (old[-1].header, new[-1].header)
        if [part.role for part in old] == [part.role for part in new]:
            same = groupby(range(len(old)), key=lambda n: self.equal(old[n], new[n]))
            spans = ([*own] for equal, own in same if not equal)
            codes = [(own[0], own[-1] + 1) * 2 for own in spans]
        elif len(new) <= 1 and all(old and self.equal(old[0], part) for part in new):
            codes = [(len(new), len(old), len(new), len(new))]
        else:
            keys = [self._key(self.old, p) for p in old], [self._key(self.new, p) for p in new]
            codes = [
                code[1:]
                for code in SequenceMatcher(None, *keys).get_opcodes()
                if code[0] != "equal"
            ]
        for i, j, k, m in codes:
            source = old[i].header if i < len(old) else end[0]
            target = new[k].header if k < len(new) else end[1]
            ends = old[j - 1].end if j > i else source, new[m - 1].end if m > k else target
            yield Block(old[i:j], new[k:m], Hunk(source, ends[0], target, ends[1]))

    def equal(self, old: Part, new: Part) -> bool:
        return old.length == new.length and self._key(self.old, old) == self._key(self.new, new)

    def versions(self, old: list[Part], new: list[Part]) -> list[tuple[Part, Part]]:
        """Pair the old and new parts that are two versions of one, in order."""
        pairs = []
        for after in new if len(old) * len(new) <= _MAX_PAIRS else ():
            shared = [self._shared(before, after) for before in old]
            if any(shared):
                index = shared.index(max(shared))
                pairs.append((old[index], after))
                old = old[index + 1 :]
        return pairs

    def label(self, tokens: Tokens, part: Part) -> list[int]:
        """Return what the part's header has beside the template's words, such as a tool's name."""
        framing = self.template.framing
        return [
            token for token in tokens[part.header : part.start].tolist() if token not in framing
        ]

    def roles(self, hunk: Hunk) -> set[Role]:
        """Return the roles of all text that the hunk removes or adds."""
        sides = (self.before, hunk.source, hunk.source_end), (self._after, hunk.target, hunk.end)
        return {
            part.role
            for outline, start, end in sides
            for part in outline.parts(outline.index(start), outline.index(end))
            if max(part.start, start) < min(part.end, end)
        }

    def target_of(self, source: int) -> int:
        """Return where the last anchor that starts before `source` ends in the prompt."""
        index = bisect.bisect_left(self._anchors, source, key=lambda run: run.source)
        return self._ends[max(index - 1, 0)]

    def part_from_instructions(self, old: list[Part], new: list[Part]) -> None:
        """Where the first turn goes, split its message from the instructions that lead it."""
        index = self.first_user - self.before.index(old[0].start)
        if not 0 <= index < min(len(old), len(new)) or new[index].role is not Role.USER:
            return
        if not (hunks := self.hunks_of(old[index], new[index])):
            return
        hunk = trimmed(hunks[-1], self.old, self.new)
        if len(old) == len(new) and old[index].end - hunk.source_end > _LAST_WORDS:
            return  # No turn goes.
        shared = min(hunk.source - old[index].start, hunk.target - new[index].start)
        for back in range(min(_FIRST_WORDS, shared - 2)):
            source, target = hunk.source - back, hunk.target - back
            if self.template.text(self.new[target - 2 : target]).endswith("\n\n"):
                edge = 1 + (self.new[target - 2] in self.template.blanks)
                for parts, at in ((old, source), (new, target)):
                    _, header, start, end = parts[index]
                    system = Part(Role.SYSTEM, header, start, at - edge)
                    parts[index : index + 1] = system, Part(Role.USER, at, at, max(end, at))
                return

    def _shared(self, old: Part, new: Part) -> int:
        """Return how many tokens the parts share, or 0 if they are not two versions of one."""
        if old.role is not new.role:
            return 0
        hunks = (trimmed(hunk, self.old, self.new) for hunk in self.hunks_of(old, new))
        shared = new.length - sum(hunk.added for hunk in hunks)
        if shared > 1 and 2 * shared >= min(old.length, new.length):
            return shared
        return int(old.role is Role.TOOL or (old.role is Role.SYSTEM and old.header == new.header))

    def _key(self, tokens: Tokens, part: Part) -> Hashable:
        return part.role, *self.label(tokens, part), tokens[part.start : part.end].tobytes()


def _moved(match: Match, chain: list[Span]) -> list[Span]:
    """Return the runs outside the chain, but for copies of text that is still in its place."""
    if len(chain) == len(match.runs):
        return []
    ends, sources = {run.end for run in chain}, Cover((run.source, run.source_end) for run in chain)

    def left_its_place(run: Span) -> bool:
        vacant = sources.left_of(run.source, run.source_end)
        return 2 * sum(end - start for start, end in vacant) >= run.length

    return [run for run in match.runs if run.end not in ends and left_its_place(run)]
