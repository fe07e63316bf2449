"""Name a change inside one message, or inside a text that has no markers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from scr.naming import wording
from scr.naming.alignment import Alignment
from scr.naming.hunks import Cover, Hunk, trimmed
from scr.naming.template import Role
from scr.report import Edit
from scr.spans import Tokens

LONG = 48  # Tokens. Less than this is a remark, a value or a rule, unless it says otherwise.
VERY_LONG = 128  # More than a user is taken to type, and to take back.
_SHORT = 16
_TAG = 8  # Such as `</think>`, with the whitespace around it.
_CONTEXT = 48  # Tokens on either side of a change. A UUID may take 36.
_READ = 256  # A longer change is read only at its edges.
_LIST_TOKENS = 1 << 15


class Message(NamedTuple):
    """This has two versions of a message. A text without markers is one message, without a role."""

    whole: Hunk
    role: Role | None = None
    strict: bool = False  # It is a user's, but the template may have put instructions into it.

    @property
    def instructs(self) -> bool:
        return self.strict or self.role is Role.SYSTEM


class Passages:
    def __init__(self, alignment: Alignment) -> None:
        self.template, self.old, self.new = alignment.template, alignment.old, alignment.new
        self._tail, self._had_images, moved = alignment.tail, alignment.had_images, alignment.moved
        self._sources = Cover((run.source, run.source_end) for run in moved)
        self._targets = Cover((run.target, run.end) for run in moved)
        self._notes: dict[bytes, wording.Note] = {}

    def name(self, hunk: Hunk, message: Message) -> Edit | None:
        """Name a trimmed hunk of the message. `None` means that the text is the same."""
        whole, role, _ = message
        if self.moves(hunk):
            return Edit.MOVE
        if role is not Role.SYSTEM and self.is_image(self.old[hunk.source : hunk.source_end]):
            return self._of_images(hunk)
        if role is Role.REASONING and 2 * whole.added <= whole.removed:
            return Edit.REASONING
        if role in (Role.ASSISTANT, None) and self._drops_reasoning(hunk, whole):
            return Edit.REASONING if hunk.removed - hunk.added > _TAG else None
        kind = self._shrinking(hunk, message)
        unequal = hunk.removed > 2 * hunk.added + _CONTEXT  # Too much so for a stamp.
        unequal |= role is Role.TOOL and 2 * whole.added <= whole.removed
        if (unequal and kind is not Edit.CORRECTION) or max(hunk.removed, hunk.added) > _READ:
            return kind
        old, new = self._in_context(hunk, whole)
        if old.strip() == new.strip():
            return None
        if len({wording.without_stamps(text, message.instructs) for text in (old, new)}) == 1:
            return Edit.STAMP
        if kind is Edit.CORRECTION and self.ends_with(
            wording.only_lacks(old, new, message.instructs)
        ):
            return Edit.MOVE
        return kind

    def moves(self, hunk: Hunk) -> bool:
        """Return whether all that the hunk removes or adds is in runs that moved."""
        if not self._sources or max(hunk.removed, hunk.added) < _SHORT:
            return False
        left = [self.old[a:b] for a, b in self._sources.left_of(hunk.source, hunk.source_end)]
        left += [self.new[a:b] for a, b in self._targets.left_of(hunk.target, hunk.end)]
        framing = self.template.framing
        for tokens in left:
            if len(tokens) > _SHORT:
                return False
            own = np.array([t for t in tokens.tolist() if t not in framing], dtype=np.int64)
            if wording.has_words(self.template.text(own)):
                return False
        return True

    def ends_with(self, sentences: list[str]) -> bool:
        """Return whether the sentences, which the old text had elsewhere, now stand at the end."""
        enough = sum(len(sentence.split()) for sentence in sentences) >= 3
        return enough and all(sentence in self._tail_text for sentence in sentences)

    def reorders(self, message: Message, last: Hunk) -> bool:
        """Return whether the message lists the same items as before, in another order."""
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
        """Return the text, or if it is long, its two edges."""
        if len(tokens) <= _READ:
            return self.template.text(tokens)
        return f"{self.template.text(tokens[:_CONTEXT])}\n{self.template.text(tokens[-_CONTEXT:])}"

    def is_image(self, tokens: Tokens) -> bool:
        """Return whether there are images, and at most a caption."""
        if not self._had_images or not (shown := tokens >= self.template.vocabulary).any():
            return False
        images = np.count_nonzero(np.diff(tokens[shown], prepend=0))
        return bool(len(tokens) - np.count_nonzero(shown) <= _SHORT * images)

    @cached_property
    def _tail_text(self) -> str:
        return self.template.text(self.new[self._tail :][-_LIST_TOKENS:])

    def _note(self, tokens: Tokens) -> wording.Note:
        """The same placeholder may stand in many places."""
        if (key := tokens.tobytes()) not in self._notes:
            self._notes[key] = wording.Note(self.excerpt(tokens))
        return self._notes[key]

    def _in_context(self, hunk: Hunk, whole: Hunk, reach: int = _CONTEXT) -> tuple[str, str]:
        """Return both sides as text, in the same surroundings. A long side loses its middle."""
        before = self.new[max(whole.target, hunk.target - reach) : hunk.target].tolist()
        after = self.new[hunk.end : min(whole.end, hunk.end + reach)].tolist()

        def text(own: Tokens) -> str:
            if len(own) <= _READ * reach // _CONTEXT:
                return self.template.read(before + own.tolist() + after)
            return self.template.read(before + own[:reach].tolist() + own[-reach:].tolist() + after)

        return text(self.old[hunk.source : hunk.source_end]), text(self.new[hunk.target : hunk.end])

    def _drops_reasoning(self, hunk: Hunk, whole: Hunk) -> bool:
        if hunk.added > _TAG or hunk.removed <= hunk.added:
            return False
        if not hunk.added and hunk.removed > 2 * _TAG:  # The usual case needs only its edges.
            gone = self.old[hunk.source : hunk.source_end]
            if wording.is_reasoning(
                self.template.read(gone[:_TAG].tolist() + gone[-_TAG:].tolist())
            ):
                return True
        return wording.drops_reasoning(*self._in_context(hunk, whole, _TAG))

    def _of_images(self, hunk: Hunk) -> Edit:
        new = self.new[hunk.target : hunk.end]
        if self.is_image(new):
            return Edit.IMAGE if 4 * hunk.added <= hunk.removed else Edit.CORRECTION
        note = hunk.added <= 2 * _SHORT or 4 * hunk.added <= hunk.removed
        return Edit.IMAGE if note and not self._note(new).withdraws else Edit.CORRECTION

    def _shrinking(self, hunk: Hunk, message: Message) -> Edit:
        whole, role, _ = message
        if role is Role.SYSTEM or hunk.added > max(hunk.removed // 2, _CONTEXT):
            return Edit.CORRECTION
        said = self._note(self.new[hunk.target : hunk.end])
        if said.withdraws:
            return Edit.CORRECTION
        if role is None:
            room = hunk.removed >= LONG and 3 * hunk.added <= hunk.removed
        else:
            room = self._drops_output(hunk, message, said)
        # Other words before the same long text are another instruction about it.
        leads = hunk.target - whole.target < _TAG and whole.end - hunk.end >= LONG
        if leads and role is not Role.TOOL and hunk.added > _TAG // 2 and not said.is_placeholder:
            room = False
        if not room or self._rewords(hunk, whole, said):
            return Edit.CORRECTION
        return Edit.SHRINKING if role is None else Edit.TOOL_OUTPUT

    def _drops_output(self, hunk: Hunk, message: Message, said: wording.Note) -> bool:
        whole, role, strict = message
        removed, added, text = hunk.removed, hunk.added, self.template.text
        halves = 2 * whole.added <= whole.removed
        if role in (Role.USER, Role.TOOL) and said.says_output_removed:
            return removed >= _SHORT or 2 * removed >= whole.removed
        if role is Role.USER and not strict:
            labelled = wording.starts_as_output(text(self.new[whole.target :][:_SHORT]))
            role = Role.TOOL if labelled else role
        if added < _SHORT and not said.is_placeholder:  # Its brackets may have stayed.
            said = self._note(
                self.new[max(hunk.target - 1, whole.target) : min(hunk.end + 1, whole.end)]
            )
        least = max(2 * added, _SHORT if role is Role.TOOL else LONG)
        if added and removed >= least and said.is_placeholder:
            return True
        if role is Role.TOOL:
            if whole.added <= _SHORT:
                now = self._note(self.new[whole.target : whole.end])
                if now.says_removed or not now.has_words:
                    return True
            return 2 * added <= removed and removed >= (2 * _SHORT if halves else VERY_LONG)
        if role is not Role.USER or strict or 4 * added > removed:
            return False
        if removed < (VERY_LONG if halves else 2 * VERY_LONG):
            return False
        return not wording.instructs(self.excerpt(self.old[hunk.source : hunk.source_end]))

    def _rewords(self, hunk: Hunk, whole: Hunk, said: wording.Note) -> bool:
        """Return whether a value changed too, in the same hunk as the text that shrank."""
        if not hunk.added or said.is_only_that:
            return False
        return wording.rewords(*self._in_context(hunk, whole))
