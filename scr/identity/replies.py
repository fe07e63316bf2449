"""Find the session of a request that names none, by text that the server generated for it.

A moved entry carries traces of all its owner's text, so sharing a system prompt or a document
proves nothing. The proof is a stretch of an earlier reply that is varied, was not quoted from
that reply's prompt, and was generated for no other conversation.
"""

import hashlib
from collections import OrderedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from scr.diff import Hashes, Indices, block_hashes
from scr.sessions.registry import Session
from scr.spans import Tokens

STRETCH_TOKENS = 32
_MIN_DISTINCT_TOKENS = 16
_QUOTE_TOKENS = 16
_RECORDS = 8  # Of a session, in which a stretch is confirmed.
_MAX_STRETCHES = 1 << 19


class ReplyIndex:
    """One stretch in four is indexed, chosen by its content so that a prompt picks the same."""

    def __init__(self) -> None:
        # `None` where the stretch proves nothing. Closed sessions stay, oldest first, so that
        # a stretch which is generated again is known not to be unique.
        self._owners: OrderedDict[int, Session | None] = OrderedDict()

    def add(self, session: Session, scope: bytes, tokens: Tokens, prompt_len: int) -> bool:
        """Index the reply that ends `tokens`. Returns whether it can prove the session."""
        reply = tokens[prompt_len:]
        starts, keys = _stretches(reply, scope)
        if not len(starts):
            return False
        ordered = np.sort(sliding_window_view(reply, STRETCH_TOKENS)[starts])
        varied = np.count_nonzero(np.diff(ordered), axis=1) + 1 >= _MIN_DISTINCT_TOKENS
        quotes = np.isin(_hashes(reply, _QUOTE_TOKENS), _hashes(tokens[:prompt_len], _QUOTE_TOKENS))
        quoted = sliding_window_view(quotes, STRETCH_TOKENS - _QUOTE_TOKENS + 1)[starts].any(1)
        proved = False
        for key, usable in zip(keys.tolist(), (varied & ~quoted).tolist(), strict=True):
            if self._owners.setdefault(key, session if usable else None) is session:
                proved = True
            else:
                self._owners[key] = None
            self._owners.move_to_end(key)
        while len(self._owners) > _MAX_STRETCHES:
            self._owners.popitem(last=False)
        return proved

    def find(self, scope: bytes, prompt: Tokens) -> Session | None:
        """Return the earliest stretch's owner, as later ones may be pasted from other chats."""
        starts, keys = _stretches(prompt, scope)
        for index, owner in enumerate(map(self._owners.get, keys.tolist())):
            if owner is not None and not owner.closed:
                stretch = prompt[starts[index] :][:STRETCH_TOKENS].tobytes()
                if any(stretch in record.text for record in owner.records.recent(_RECORDS)):
                    return owner
        return None


def _hashes(tokens: Tokens, width: int) -> Hashes:
    return block_hashes(tokens, width, aligned=False)[: max(len(tokens) - width + 1, 0)]


def _stretches(tokens: Tokens, scope: bytes) -> tuple[Indices, Hashes]:
    hashes = _hashes(tokens, STRETCH_TOKENS)
    starts = np.flatnonzero(hashes < np.uint64(1 << 62))
    salt = int.from_bytes(hashlib.sha256(scope).digest()[:8])
    return starts, hashes[starts] ^ np.uint64(salt)
