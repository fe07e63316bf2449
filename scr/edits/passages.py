"""Name a change inside one message, or inside a text that has no markers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from scr.edits import wording
from scr.edits.hunks import Hunk, trimmed, uncovered
from scr.edits.template import Role, Template
from scr.report import Edit
from scr.spans import Span, Tokens

LONG = 48  # Tokens. Less than this is a remark, a value or a rule, unless it says otherwise.
VERY_LONG = 128  # More than a user is taken to type, and to take back.
_SHORT = 16
_CONTEXT = 48  # Tokens on either side of a change. A UUID may take 36.
_READ = 256  # A longer change is read only at its edges.
_LIST_TOKENS = 1 << 15


class Message(NamedTuple):
    """Two versions of a message. A text without markers is one message, without a role."""

    whole: Hunk
    role: Role | None = None
    strict: bool = False  # It is a user's, but the template may have put instructions into it.

    @property
    def instructs(self) -> bool:
        return self.strict or self.role is Role.SYSTEM


class Passages:
    """The old and the new text. `moved` are the runs that left their place, and the new text
    from `tail` on follows all that stayed in place."""

    def __init__(
        self, template: Template, old: Tokens, new: Tokens, moved: list[Span], tail: int
    ) -> None:
        self.template, self.old, self.new, self._tail = template, old, new, tail
        self._sources = sorted((run.source, run.source_end) for run in moved)
        self._targets = [(run.target, run.end) for run in moved]

    def name(self, hunk: Hunk, message: Message) -> Edit | None:
        """Name a trimmed hunk of the message. `None` means that the text is the same."""
        whole, role, _ = message
        if self.moves(hunk):
            return Edit.MOVE
        if role is not Role.SYSTEM and (kind := self._of_images(hunk)):
            return kind
        if role is Role.REASONING and 2 * whole.added <= whole.removed:
            return Edit.REASONING
        small = hunk.removed <= _READ and hunk.added <= _READ
        if not small and role is not Role.ASSISTANT:
            return self._shrinking(hunk, message)
        old, new = self._in_context(hunk, whole)
        if small and old.strip() == new.strip():
            return None
        if role in (Role.ASSISTANT, None) and wording.drops_reasoning(old, new):
            return Edit.REASONING if hunk.removed - hunk.added > _SHORT // 2 else None
        if small and max(hunk.removed, hunk.added) <= 2 * min(hunk.removed, hunk.added) + _CONTEXT:
            old, new = (wording.without_stamps(t, system=message.instructs) for t in (old, new))
            if old == new:
                return Edit.STAMP
        kind = self._shrinking(hunk, message)
        if kind is Edit.CORRECTION and small and self.ends_with(wording.only_lacks(old, new)):
            return Edit.MOVE
        return kind

    def moves(self, hunk: Hunk) -> bool:
        """Whether all that the hunk removes or adds is in runs that moved."""
        if not self._sources or max(hunk.removed, hunk.added) < _SHORT:
            return False
        left = [self.old[a:b] for a, b in uncovered(hunk.source, hunk.source_end, self._sources)]
        left += [self.new[a:b] for a, b in uncovered(hunk.target, hunk.end, self._targets)]
        framing = self.template.framing
        for tokens in left:
            if len(tokens) > _SHORT:
                return False
            own = np.array([t for t in tokens.tolist() if t not in framing], dtype=np.int64)
            if wording.has_words(self.template.text(own)):
                return False
        return True

    def ends_with(self, sentences: list[str]) -> bool:
        """Whether the sentences, which the old text had elsewhere, now stand at the end."""
        enough = sum(len(sentence.split()) for sentence in sentences) >= 3
        return enough and all(sentence in self._tail_text for sentence in sentences)

    def reorders(self, message: Message, last: Hunk) -> bool:
        """Whether the message lists the same items as before, in another order."""
        whole = message.whole if message.role is not None else Hunk(0, last.source_end, 0, last.end)
        if abs(whole.removed - whole.added) > _CONTEXT:
            return False
        hunk = trimmed(whole, self.old, self.new)
        if not _SHORT <= hunk.removed <= _LIST_TOKENS:
            return False
        head = min(hunk.source - whole.source, _READ)
        tail = min(whole.end - hunk.end, _CONTEXT)
        old = self.template.text(self.old[hunk.source - head : hunk.source_end + tail])
        new = self.template.text(self.new[hunk.target - head : hunk.end + tail])
        old, new = (wording.without_stamps(text, system=message.instructs) for text in (old, new))
        return wording.reorders(old, new, system=message.instructs or message.role is None)

    def excerpt(self, tokens: Tokens) -> str:
        """The text, or if it is long, its two edges."""
        if len(tokens) <= _READ:
            return self.template.text(tokens)
        return f"{self.template.text(tokens[:_CONTEXT])}\n{self.template.text(tokens[-_CONTEXT:])}"

    def is_image(self, tokens: Tokens) -> bool:
        """Whether there are images, and at most a caption."""
        if len(tokens) < 4 or tokens[: 2 * _SHORT].max() < self.template.vocabulary:
            return False
        shown = tokens >= self.template.vocabulary
        images = np.count_nonzero(np.diff(tokens[shown], prepend=0))
        return bool(len(tokens) - np.count_nonzero(shown) <= _SHORT * images)

    @cached_property
    def _tail_text(self) -> str:
        return self.template.text(self.new[self._tail :][-_LIST_TOKENS:])

    def _around(self, hunk: Hunk, whole: Hunk) -> tuple[Tokens, Tokens]:
        before = self.new[max(whole.target, hunk.target - _CONTEXT) : hunk.target]
        return before, self.new[hunk.end : min(whole.end, hunk.end + _CONTEXT)]

    def _in_context(self, hunk: Hunk, whole: Hunk) -> tuple[str, str]:
        """Both sides as text, between the same surroundings. A long side loses its middle."""
        before, after = self._around(hunk, whole)

        def text(own: Tokens) -> str:
            edges = [own] if len(own) <= _READ else [own[:_CONTEXT], own[-_CONTEXT:]]
            return self.template.text(np.concatenate([before, *edges, after]))

        return text(self.old[hunk.source : hunk.source_end]), text(self.new[hunk.target : hunk.end])

    def _of_images(self, hunk: Hunk) -> Edit | None:
        if not self.is_image(self.old[hunk.source : hunk.source_end]):
            return None
        new = self.new[hunk.target : hunk.end]
        if self.is_image(new):
            return Edit.IMAGE if 4 * hunk.added <= hunk.removed else Edit.CORRECTION
        note = hunk.added <= 2 * _SHORT or 4 * hunk.added <= hunk.removed
        return Edit.IMAGE if note and not wording.withdraws(self.excerpt(new)) else Edit.CORRECTION

    def _shrinking(self, hunk: Hunk, message: Message) -> Edit:
        whole, role, _ = message
        if role is Role.SYSTEM or hunk.added > max(hunk.removed // 2, _CONTEXT):
            return Edit.CORRECTION
        said = self.excerpt(self.new[hunk.target : hunk.end]) if hunk.added else ""
        if wording.withdraws(said):
            return Edit.CORRECTION
        if role is None:
            # What replaces the very start of a text is another preamble, and no placeholder.
            preamble = hunk.target < _SHORT and hunk.added > _SHORT // 2
            room = hunk.removed >= LONG and 3 * hunk.added <= hunk.removed
            room &= not preamble or wording.is_placeholder(said)
        else:
            room = self._drops_output(hunk, message, said)
        if not room or self._rewords(hunk, whole, said):
            return Edit.CORRECTION
        return Edit.SHRINKING if role is None else Edit.TOOL_OUTPUT

    def _drops_output(self, hunk: Hunk, message: Message, said: str) -> bool:
        whole, role, strict = message
        removed, added, text = hunk.removed, hunk.added, self.template.text
        halves = 2 * whole.added <= whole.removed
        if role is Role.USER and not strict:
            labelled = wording.starts_as_output(text(self.new[whole.target :][:_SHORT]))
            role = Role.TOOL if labelled else role
        if role in (Role.USER, Role.TOOL) and wording.says_output_was_removed(said):
            return removed >= _SHORT or 2 * removed >= whole.removed
        if added < _SHORT and not wording.is_placeholder(said):  # Its brackets may have stayed.
            said = text(self.new[max(hunk.target - 1, whole.target) : min(hunk.end + 1, whole.end)])
        least = max(2 * added, _SHORT if role is Role.TOOL else LONG)
        if added and removed >= least and wording.is_placeholder(said):
            return True
        if role is Role.TOOL:
            if whole.added <= _SHORT:
                now = text(self.new[whole.target : whole.end])
                if wording.says_removed(now) or not wording.has_words(now):
                    return True
            return 2 * added <= removed and removed >= (2 * _SHORT if halves else VERY_LONG)
        if role is not Role.USER or strict or 4 * added > removed:
            return False
        if removed < (VERY_LONG if halves else 2 * VERY_LONG):
            return False
        return not wording.instructs(self.excerpt(self.old[hunk.source : hunk.source_end]))

    def _rewords(self, hunk: Hunk, whole: Hunk, said: str) -> bool:
        """Whether a value changed too, so close to the text that shrank that one hunk has both."""
        if not hunk.added or (wording.is_placeholder(said) and len(wording.sentences(said)) < 2):
            return False
        return wording.rewords(*self._in_context(hunk, whole))
