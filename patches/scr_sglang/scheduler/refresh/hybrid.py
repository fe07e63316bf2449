"""On a hybrid, the tree takes a state with every insertion and gives none back.

So chunks gather in a spare, exact record beside the approximate one, with one state at its end.
They enter the tree where stock would have a checkpoint: before the prompt's end and the reply's.
"""

from typing import Any

from scr.pages.ledger import NO_PAGES
from scr.records.match import TAKEN_BACK_TOKENS
from scr.records.record import Record
from scr.sessions.registry import Session
from scr.sessions.store import Remains
from scr_sglang.memory.cache import ScrCache, cache_of
from scr_sglang.memory.component import Component
from scr_sglang.memory.states import States, insist_on_checkpoint
from scr_sglang.memory.tree import last_state
from scr_sglang.scheduler.inline import prefill
from scr_sglang.sglang_types import Req


def advance(scheduler: Any, record: Record, session: Session, chunk: int) -> int | None:
    """Compute a chunk, in slots that are free or spare. Return its size, if it can."""
    cache = cache_of(scheduler)
    store, entries, states = cache.store, cache.entries, cache.pool(States)
    assert states is not None
    grid = states.grid
    goals = [end // grid * grid for end in (record.prompt_len - TAKEN_BACK_TOKENS, record.length)]
    if (base := last_state(cache, record, goals[-1], session.key)) is None:
        return None
    if base == goals[-1]:
        store.healed(record, base)
        return 0

    start, pages, state = base, NO_PAGES, NO_PAGES
    if so_far := _so_far(cache, record, session, range(grid, goals[-1], grid), base):
        start, pages, state = so_far.length, so_far.pages, so_far.snapshots[-1].pages
        entries.table.ledger.pin(pages)
        states.table.ledger.pin(state)
        store.forget(so_far)
    goal = min(goal for goal in goals if goal > start)
    end = min((start + max(chunk, grid)) // grid * grid, goal)
    if not (_room(entries, end - start + entries.unit) and _room(states, states.per_request + 1)):
        entries.table.ledger.unpin(pages)
        states.table.ledger.unpin(state)
        return None

    def go_on(req: Req) -> None:
        req.mamba_branching_seqlen = None  # The state to track is the last.
        if so_far:
            req.scr_inherited, req.prefix_len = entries.table.slots(pages), start
            req.kv.mamba_cow_src_index = states.table.slots(state)
            entries.table.ledger.hand_over(pages)

    tokens, following = record.tokens[:end], int(record.start(end + 1)[-1])
    with prefill(scheduler, tokens, owner=session.key, following=following, prepare=go_on) as done:
        done.label()
        states.table.ledger.unpin(state)
        if end == goal:
            insist_on_checkpoint(done.req)
            cache.checkpoint(done.req, up_to=end)
            return end - start if done.req.kv.cache_protected_len == end else None
        own, snapshot = entries.adopt(done.req, end), states.spare_snapshot(done.req, end)
        store.keep(session, tokens, end, Remains(end, spare=True, pages=own, snapshots=[snapshot]))
        entries.table.ledger.unpin(own)
    return end - start


def _so_far(
    cache: ScrCache, record: Record, session: Session, ends: range, base: int
) -> Record | None:
    """Return the record of the chunks since the tree's last state, unless it is shared."""
    last = session.records.newest
    if last is None or last.exact_len < last.length or not record.text.startswith(last.text):
        return None
    states = [state for state in last.snapshots[-1:] if state.position == last.length]
    whole = states and len(states[0].pages) and last.base == base < last.on_device == last.length
    own = cache.store.pages.ledger.unshared(last.pages) == len(last.pages)
    return last if whole and own and last.length in ends else None


def _room(pool: Component[Any], wanted: int) -> bool:
    pool.evict(wanted - pool.available(), before=0)
    return pool.available() >= wanted
