"""Name each change between a record and a prompt, in order."""

from collections.abc import Iterator
from typing import NamedTuple

from scr.naming import wording
from scr.naming.alignment import Alignment, Block
from scr.naming.excuses import Excuse
from scr.naming.hunks import Hunk, trimmed
from scr.naming.passages import Message, Passages
from scr.naming.template import Part, Role
from scr.naming.turns import Turns
from scr.report import Edit

_MAX_CHANGES = 256  # Any further one is a correction, as naming takes the scheduler's time.
_MOVED_PARTS = 4  # Where more go at once, none is looked for elsewhere.


class Change(NamedTuple):
    kind: Edit
    hunk: Hunk
    in_summary: bool = False  # Then it makes room only if turns go too.


def name_changes(alignment: Alignment, excuse: Excuse | None) -> list[Change]:
    """Return the changes up to and including the first correction."""
    changes: list[Change] = []
    for change in _Namer(alignment).changes():
        doubtful = change.kind is Edit.CORRECTION or change.in_summary
        if doubtful and excuse and excuse.covers(change.hunk):
            change = Change(excuse.kind, change.hunk)
        changes.append(
            change if len(changes) < _MAX_CHANGES else Change(Edit.CORRECTION, change.hunk)
        )
        if changes[-1].kind is Edit.CORRECTION:
            break
    if not any(each.kind is Edit.OLD_TURNS and not each.in_summary for each in changes):
        for index, change in enumerate(changes):
            if change.in_summary:
                return [*changes[:index], Change(Edit.CORRECTION, change.hunk)]
    return changes


class _Namer:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._template = alignment, alignment.template
        self._old, self._new, self._tail = alignment.old, alignment.new, alignment.tail
        self._passages = Passages(alignment)
        self._turns = Turns(alignment, self._passages)

    def changes(self) -> Iterator[Change]:
        if not self._alignment.is_chat:
            whole = Message(Hunk(0, len(self._old), 0, len(self._new)))
            yield from self._of_hunks(whole, self._alignment.hunks())
            return
        for old, new in self._alignment.regions():
            if len(old) == len(new) == 1 and old[0].role is new[0].role:
                yield from self._of_texts(old[0], new[0])
            else:
                yield from self._of_region(old, new)

    def _of_region(self, old: list[Part], new: list[Part]) -> Iterator[Change]:
        end = old[-1].end, new[-1].end
        if self._template.instructs_in_user:
            self._alignment.part_from_instructions(old, new)
        old, new = ([part for part in parts if part.start < part.end] for parts in (old, new))
        if dropped := self._dropped_reasoning(old, new):
            first = min(dropped)
            target = self._alignment.target_of(first.start)
            yield Change(Edit.REASONING, Hunk(first.start, first.end, target, target))
            old = [part for part in old if part not in dropped]
        for block in self._alignment.blocks(old, new, end):
            yield from self._of_block(block)

    def _dropped_reasoning(self, old: list[Part], new: list[Part]) -> set[Part]:
        """None counts as dropped if some has been rewritten, as they are then paired in order."""
        thoughts = [part for part in old if part.role is Role.REASONING]
        for part in (p for p in new if p.role is Role.REASONING and p.start < self._tail):
            kept = next((each for each in thoughts if self._alignment.equal(each, part)), None)
            if kept is None:
                return set()
            thoughts.remove(kept)
        return set(thoughts)

    def _of_block(self, block: Block) -> Iterator[Change]:
        old, new, place = block
        if self._passages.moves(place):
            yield Change(Edit.MOVE, place)
            return
        alike = [part.role for part in old] == [part.role for part in new]
        pairs = [] if alike and len(old) == 1 else self._alignment.versions(old, new)
        if alike and not self._turns.are_dropped(*_unpaired(old, new, pairs)):
            pairs = list(zip(old, new, strict=True))
        gone, came = _unpaired(old, new, pairs)
        came = [
            part
            for part in came
            if part.start < self._tail
            and not self._passages.moves(Hunk(0, 0, part.start, part.end))
        ]
        for part in list(filter(self._turns.has_left, gone if len(gone) <= _MOVED_PARTS else ())):
            gone.remove(part)
            yield Change(Edit.MOVE, Hunk(part.start, part.end, place.target, place.target))
        if gone or came:
            yield Change(self._turns.name(gone, came), place)
        for pair in pairs:
            yield from self._of_pair(*pair)

    def _of_pair(self, old: Part, new: Part) -> Iterator[Change]:
        labels = self._alignment.label(self._old, old), self._alignment.label(self._new, new)
        if labels[0] != labels[1]:
            texts = {wording.without_stamps(self._template.read(own), False) for own in labels}
            header = Hunk(old.header, old.start, new.header, new.start)
            yield Change(Edit.STAMP if len(texts) == 1 else Edit.CORRECTION, header)
        yield from self._of_texts(old, new)

    def _of_texts(self, old: Part, new: Part) -> Iterator[Change]:
        strict = self._template.instructs_in_user and old.role is Role.USER
        strict = strict and self._alignment.before.index(old.start) == self._alignment.first_user
        message = Message(Hunk(old.start, old.end, new.start, new.end), old.role, strict)
        for change in self._of_hunks(message, self._alignment.hunks_of(old, new)):
            kind, hunk, _ = change
            if kind is not Edit.CORRECTION:
                yield change
            elif self._turns.is_in_summary(hunk, new):
                yield Change(Edit.OLD_TURNS, hunk, in_summary=True)
            elif hunk.removed or hunk.target < self._tail:  # Or else the last message has grown.
                yield change

    def _of_hunks(self, message: Message, hunks: list[Hunk]) -> Iterator[Change]:
        reordered = None
        for untrimmed in hunks:
            hunk = trimmed(untrimmed, self._old, self._new)
            kind = self._passages.name(hunk, message) if hunk.removed or hunk.added else None
            if kind is Edit.CORRECTION and message.role not in (Role.TOOL, Role.REASONING):
                if reordered is None:
                    reordered = self._passages.reorders(message, hunks[-1])
                kind = Edit.MOVE if reordered else kind
            if kind is not None:
                yield Change(kind, hunk)


def _unpaired(
    old: list[Part], new: list[Part], pairs: list[tuple[Part, Part]]
) -> tuple[list[Part], list[Part]]:
    before, after = ({pair[side] for pair in pairs} for side in (0, 1))
    return [part for part in old if part not in before], [part for part in new if part not in after]
