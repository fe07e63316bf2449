"""Tell the server's own context edits from a client's changes, by two requests' receipts.

If the client has only appended, then whatever differs in the earlier prompt's turns is the
server's doing. The instructions and the earlier reply are still named by the rules.
"""

from typing import NamedTuple

from scr.naming.alignment import Alignment
from scr.naming.hunks import Hunk
from scr.naming.template import Role
from scr.receipt import Receipt
from scr.records.match import Match
from scr.report import Edit

_PLACEHOLDER_TOKENS = 8
_REPLY_HEADER_TOKENS = 12  # A prompt ends with these, and the next message may take their place.
_NEVER_INSTRUCT = {Role.ASSISTANT, Role.REASONING, Role.TOOL}


class Excuse(NamedTuple):
    kind: Edit
    alignment: Alignment
    end: int  # Of the record's turns.
    same_setup: bool  # If not, a template may have put changed instructions into a user's message.

    def covers(self, hunk: Hunk) -> bool:
        # What a client appends can still stand before the earlier reply. The server adds no text.
        adds = not hunk.removed or hunk.added > hunk.removed + _PLACEHOLDER_TOKENS
        if adds or hunk.source_end > self.end:
            return False
        if not self.alignment.is_chat:
            return self.same_setup
        roles = self.alignment.roles(hunk)
        if self.same_setup:
            return Role.SYSTEM not in roles
        return hunk.removed > hunk.added and roles <= _NEVER_INSTRUCT


def excuse_for(match: Match, alignment: Alignment, receipt: Receipt | None) -> Excuse | None:
    earlier = match.record.receipt
    if not (receipt and earlier and (kind := receipt.made_room_since(earlier))):
        return None
    end = match.record.prompt_len - _REPLY_HEADER_TOKENS
    return Excuse(kind, alignment, end, receipt.setup == earlier.setup)
