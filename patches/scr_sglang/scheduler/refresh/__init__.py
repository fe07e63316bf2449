"""`--scr-refresh idle` recomputes approximate entries into the tree, a chunk at a time.

A chunk runs where the scheduler would otherwise sleep. It looks for requests between any two
chunks, and all ranks find it idle in the same rounds.
"""

from collections.abc import Callable
from typing import Any

from scr_sglang.memory.cache import cache_of
from scr_sglang.scheduler.inline import chunk_tokens
from scr_sglang.scheduler.refresh import dense, hybrid


def instead_of_sleep(sleep: Callable[[Any], None], scheduler: Any) -> None:
    cache = cache_of(scheduler)
    if cache.settings.refresh == "idle" and not scheduler.weight_updater.offload_tags:
        waiting, advance = cache.store.approximate, (hybrid if cache.recurrent else dense).advance
        chunk = chunk_tokens(scheduler)
        while waiting:
            record, session = next(reversed(waiting.items()))  # The likeliest to come back.
            # An adapter can be unloaded without the session's knowing, and no pixels are kept.
            known = session.key.adapter is None and not record.images
            wanted = known and record.on_device == record.length
            if wanted and (computed := advance(scheduler, record, session, chunk)) is not None:
                return cache.observer.refreshed(computed)
            waiting.pop(record, None)
    if not (cache.audits.pace.wanted or cache.store.sessions.overdue):
        sleep(scheduler)
