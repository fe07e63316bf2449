"""Name a change in which whole messages go or come."""

from scr.naming import wording
from scr.naming.alignment import Alignment
from scr.naming.hunks import Hunk
from scr.naming.passages import LONG, VERY_LONG, Passages
from scr.naming.template import Part, Role
from scr.report import Edit
from scr.spans import Tokens

_OLDEST_TOKENS = 32  # The least that makes room. A shorter first turn was taken back.
_OPENING_TOKENS = 32  # At a message's start, which may say what it is.
_SUMMARY_TOKENS = 2048
_SUMMARY_PARTS = 3


class Turns:
    def __init__(self, alignment: Alignment, passages: Passages) -> None:
        self._alignment, self._passages = alignment, passages
        self._old, self._new, self._text = alignment.old, alignment.new, alignment.template.text
        self._summary: Part | None = None  # The last part that was found to have such a heading.

    def name(self, gone: list[Part], came: list[Part]) -> Edit:
        if self.are_dropped(gone, came):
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

    def are_dropped(self, gone: list[Part], came: list[Part]) -> bool:
        """Return whether old turns go, and what takes their place is at most a summary."""
        if not gone or len(came) > _SUMMARY_PARTS or (came and len(gone) < 2):
            return False
        for tokens, parts in ((self._old, gone), (self._new, came)):
            if any(p.role is Role.SYSTEM and not self._sums_up(tokens, p) for p in parts):
                return False
        removed, added = (sum(part.length for part in parts) for parts in (gone, came))
        roles = [part.role for part in gone]
        several = (roles.count(Role.USER) or roles.count(Role.TOOL)) >= 2
        staying = self._staying(gone[0])
        oldest = staying <= 1
        # Out of the middle, one turn was taken back. Several may follow a first turn that stays.
        least = _OLDEST_TOKENS if oldest else 2 * LONG if staying == 2 else 2 * VERY_LONG
        enough = (several or removed >= least) if oldest else (several and removed >= least)
        if not enough or self._may_instruct(gone[0]):
            return False
        if not came or self._sums_up(self._new, came[0]):
            return added <= 2 * removed
        return oldest and 2 * added <= removed and (several or removed >= 2 * VERY_LONG)

    def has_left(self, part: Part) -> bool:
        """Return whether an old part stands elsewhere in the prompt now."""
        if self._passages.moves(Hunk(part.start, part.end, 0, 0)):
            return True
        if part.role not in (Role.SYSTEM, Role.USER) or part.length > 2 * VERY_LONG:
            return False
        text = self._text(self._old[part.start : part.end])
        return self._passages.ends_with(wording.sentences(text))

    def is_in_summary(self, hunk: Hunk, part: Part) -> bool:
        """Return whether the hunk lies under a summary's heading, in this new part."""
        if part.role is Role.TOOL or part == self._summary:
            return part == self._summary
        start = max(part.start, hunk.target - _SUMMARY_TOKENS)
        before = self._text(self._new[start : hunk.target])
        if start > part.start:
            before = f"{self._opening(self._new, part)}\n{before}"
        after = self._text(self._new[hunk.target : min(hunk.target + _OPENING_TOKENS, part.end)])
        self._summary = part if wording.has_summary_heading(before, after) else None
        return self._summary is not None

    def _may_instruct(self, part: Part) -> bool:
        """Return whether it is a first user message that may hold a system prompt's paragraph."""
        alignment = self._alignment
        if not alignment.template.instructs_in_user or part.header == part.start:
            return False  # It has been split from that already.
        first = alignment.before.index(part.start) == alignment.first_user
        return first and "\n\n" in self._text(self._old[part.start : part.end][:_SUMMARY_TOKENS])

    def _staying(self, part: Part) -> int:
        """Count the messages between the system's and this one. A summary counts as none."""
        outline, first = self._alignment.before, self._alignment.first_user
        index = outline.index(part.start)
        if index > first + 2 * _SUMMARY_PARTS:
            return index - first
        earlier = outline.parts(first, index - 1)
        earlier = [each for each in earlier if each.length and each.role is not Role.REASONING]
        headings = (wording.has_summary_heading(self._opening(self._old, p)) for p in earlier[-2:])
        return 0 if len(earlier) > 1 and any(headings) else len(earlier)

    def _is_output(self, part: Part, least: int) -> bool:
        if part.role is Role.TOOL or wording.starts_as_output(self._opening(self._old, part)):
            return True
        text = self._passages.excerpt(self._old[part.start : part.end])
        return part.length >= least and not wording.instructs(text)

    def _sums_up(self, tokens: Tokens, part: Part) -> bool:
        return wording.mentions_summary(self._opening(tokens, part))

    def _opening(self, tokens: Tokens, part: Part) -> str:
        return self._text(tokens[part.start : min(part.start + _OPENING_TOKENS, part.end)])
