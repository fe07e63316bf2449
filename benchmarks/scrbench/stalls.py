"""Time the scheduler's longest piece of work, in cases that have much of it to do."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from scr.config import DEFAULT_MODEL, Settings
from scr.editing.dialects import PLACEHOLDER
from scr.pages.ledger import PageLedger
from scr.planning.plan import MAX_MOVES
from scr.replay.render import Renderer
from scr.sessions.ranking import estimate_hits
from scr.sessions.registry import SessionKey
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains, SessionStore
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation
from scr.spans import Tokens

KEY = SessionKey("agent")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def waiting_edits(count: int, ranked: bool) -> Iterator[float]:
    """Edits of one session of 8,000 tokens wait, and each round admits one."""
    settings, old = Settings(reuse="all"), np.random.default_rng(0).integers(300, 40_000, 8000)
    simulation = Simulation(Boundless(settings), MAX_MOVES["bfloat16"])
    simulation.serve(Request(KEY, old, len(old), settings))
    store, queue = simulation.memory.store, []
    for number in range(count):
        prompt = np.delete(old, range(100 + 50 * number, 160 + 50 * number))
        request = Request(KEY, prompt, len(prompt), settings)
        own = SessionRequest(store, store.sessions.join(KEY, 0), settings, simulation.template)
        queue.append((request, own, partial(simulation.plan, request, own)))

    def one_round() -> None:
        estimate_hits((own, plan) for _, own, plan in (queue if ranked else ()))
        simulation.serve(queue.pop(0)[0])

    while queue:
        yield seconds(one_round)


def _store(sessions: int, tokens: int) -> SessionStore:
    ledger, text = PageLedger(sessions * tokens, lambda _: None), np.arange(tokens)
    store = SessionStore(Settings(max_record_tokens=1 << 30), ledger, 1)
    for number in range(sessions):
        session, pages = store.sessions.join(SessionKey(number), 0), ledger.adopt(tokens)
        store.keep(session, text, tokens, Remains(tokens, pages=pages))
        ledger.unpin(pages)
    return store


def expiry(sessions: int) -> Iterator[float]:
    """A request arrives after all have expired, and then the scheduler's rounds go on."""
    registry = _store(sessions, 1000).sessions
    yield seconds(partial(registry.join, KEY, 1e6))
    while registry.overdue:
        yield seconds(registry.expire)


def eviction(pinned: int) -> Iterator[float]:
    """The oldest records are pinned, and as many idle ones follow them."""
    store = _store(2 * pinned, 200)
    for number in range(pinned):
        (record,) = store.sessions.join(SessionKey(number), 0).records
        store.pages.ledger.pin(record.pages)
    for _ in range(20):
        yield seconds(partial(store.pages.evict, 2000))


def many_changes(changes: int, text: Tokens) -> Iterator[float]:
    """Each hundredth token changes, or in a chat each result is cleared, under both policies."""
    renderer, steps = Renderer(DEFAULT_MODEL), text[: 100 * changes].reshape(changes, 100)
    calls, answers, note = map(
        renderer.encode,
        ("<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n<|im_start|>tool\n", PLACEHOLDER),
    )

    def chat(cleared: bool) -> Tokens:
        rows = ((calls, step[:60], answers, note if cleared else step[60:]) for step in steps)
        return np.concatenate([part for row in rows for part in row])

    edits = (steps.ravel(), (steps + (np.arange(100) == 50)).ravel()), (chat(False), chat(True))
    for old, new in edits:
        for settings in (Settings(reuse="safe"), Settings(reuse="all")):
            known = MAX_MOVES["bfloat16"], renderer.template, renderer.profile.flops
            simulation = Simulation(Boundless(settings), *known)
            simulation.serve(Request(KEY, old, len(old), settings))
            yield seconds(partial(simulation.serve, Request(KEY, new, len(new), settings)))
