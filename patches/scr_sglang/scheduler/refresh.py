"""`--scr-refresh idle`: recompute approximate entries into the tree, a chunk at a time.

A chunk runs where the scheduler would otherwise sleep. It looks for requests between any two
chunks, and all ranks find it idle in the same rounds.
"""

from collections.abc import Callable
from typing import Any

from scr.records import Record
from scr.sessions import SessionKey
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.tree import find_entries, lookahead
from scr_sglang.scheduler.inline import prefill


def instead_of_sleep(sleep: Callable[[Any], None], scheduler: Any) -> None:
    cache = cache_of(scheduler)
    if cache.settings.refresh == "idle" and not scheduler.weight_updater.offload_tags:
        waiting = cache.store.approximate
        while waiting:
            record, session = next(reversed(waiting.items()))  # The likeliest to come back.
            # An adapter can be unloaded without the session's knowing.
            if session.key.adapter is None and _advance(scheduler, record, session.key):
                return
            del waiting[record]
    sleep(scheduler)


def _advance(scheduler: Any, record: Record, owner: SessionKey) -> bool:
    """Heal one more chunk, in slots that are free or the record's own. False if it cannot."""
    cache = cache_of(scheduler)
    if record.on_device < record.length:
        return False
    size, ahead = cache.page_size, lookahead(cache)
    tokens = record.start(record.length + ahead)
    whole = (len(tokens) - ahead) // size * size
    start, _ = find_entries(cache, record, whole, owner)
    # SGLang has set memory aside for a forward pass no longer than its own chunk.
    chunk = min(cache.settings.refresh_chunk_tokens, scheduler.chunked_prefill_size or whole)
    end = min(start + max(chunk // size, 1) * size, whole)
    replaced = record.pages[: max(end - record.base, 0) // size]
    room = scheduler.token_to_kv_pool_allocator.available_size()
    room += cache.store.pages.ledger.unshared(replaced) * size
    # With pages, SGLang evicts unless one more is free.
    if start < end and room < end - start + (ahead * size) + (size if size > 1 else 0):
        return False
    cache.store.heal(record, end)
    if start < end:
        with prefill(scheduler, tokens[: end + ahead], owner=owner) as done:
            cache.checkpoint(done.req, up_to=end + ahead)
    cache.observer.refreshed(end - start)
    return True
