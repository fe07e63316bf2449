"""Let a record that an edit has replaced go first, unless its session returns to such text."""

from scr.records.match import Match
from scr.records.record import Record
from scr.sessions.registry import Session
from scr.sessions.store import SessionStore
from scr.sessions.tiers import Tiers
from scr.spans import Tokens

_REPLACED_TOKENS = 16  # So many tokens at the first change identify the text that was replaced.


def supersede(store: SessionStore, session: Session, match: Match) -> None:
    """Mark the match's record as spare, now that the prompt which continues it is computed."""
    old = match.record
    if match.common == old.length:
        return
    if old.exact_len == old.length and not len(old.pages):
        return
    store.approximate.pop(old, None)
    if not session.returns:
        text = old.tokens[match.common : match.common + _REPLACED_TOKENS]
        session.replaced.append((match.common, text.tobytes()))
        _set_spare(store.tiers, old, True, after=match.common)


def notice_return(store: SessionStore, session: Session, prompt: Tokens) -> None:
    """If the prompt has replaced text again, stop treating the session's records as spare."""
    if not session.returns and any(
        prompt[at : at + _REPLACED_TOKENS].tobytes() == text for at, text in session.replaced
    ):
        session.returns = True
        for record in session.records:
            if record.exact_len < record.length:
                _set_spare(store.tiers, record, False, after=0)


def _set_spare(tiers: Tiers, record: Record, spare: bool, after: int) -> None:
    record.superseded = spare
    tiers.set_spare(record, spare)
    for snapshot in (each for each in record.snapshots if each.position > after):
        tiers.set_spare(snapshot, spare or snapshot.extra)
    for window in (each for each in record.windows if each.end > after):
        window.worth_parking = not spare
        tiers.set_spare(window, spare or window.extra)
