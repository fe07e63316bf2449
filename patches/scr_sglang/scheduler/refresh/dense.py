"""On a dense model, each chunk enters the tree and takes the place of the record's own pages."""

from typing import Any

from scr.records.record import Record
from scr.sessions.registry import Session
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.tree import find_entries, lookahead
from scr_sglang.scheduler.inline import prefill


def advance(scheduler: Any, record: Record, session: Session, chunk: int) -> int | None:
    """Heal a chunk, in slots that are free or the record's own. Return its size, if it can."""
    cache = cache_of(scheduler)
    size, ahead = cache.page_size, lookahead(cache)
    tokens = record.start(record.length + ahead)
    whole = (len(tokens) - ahead) // size * size
    start, _ = find_entries(cache, record, whole, session.key)
    end = min(start + max(chunk // size, 1) * size, whole)
    replaced = record.pages[: max(end - record.base, 0) // size]
    room = cache.entries.available() + cache.store.pages.ledger.unshared(replaced) * size
    # With pages, SGLang evicts unless one more is free.
    if start < end and room < end - start + size * (ahead + (size > 1)):
        return None
    if end < whole:
        cache.store.heal(record, end)
    else:
        cache.store.healed(record, end)
    if start < end:
        with prefill(scheduler, tokens[: end + ahead], owner=session.key) as done:
            done.label()
            cache.checkpoint(done.req, up_to=end + ahead)
    return end - start
