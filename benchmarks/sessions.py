"""Measure whether the scheduler's work grows with the sessions, and its longest stalls."""

import argparse
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import diff
from scr.config import Settings
from scr.identity.replies import ReplyIndex
from scr.pages.ledger import PageLedger
from scr.sessions.registry import Session, SessionKey
from scr.sessions.store import Remains, SessionStore
from scr.spans import Tokens
from scrbench import stalls

SHARED, OWN, REPLY = 600, 800, 200


class World:
    """Its conversations share their start, and hold the rest in pages of their own."""

    def __init__(self, sessions: int) -> None:
        self._random = np.random.default_rng(0)
        self._ledger = PageLedger((sessions + 1) * (OWN + REPLY), lambda _: None)
        settings = Settings(max_sessions=sessions, max_record_tokens=1 << 30)
        self._store, self._index = SessionStore(settings, self._ledger, 1), ReplyIndex()
        self._shared = self._random.integers(0, 50_000, SHARED)
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._prompts = [self._keep(self._join(number)) for number in range(sessions)]
        self._turns = 0

    def turn(self) -> None:
        """The least recent session is looked up both ways, evicted, and filled again."""
        number = self._turns % len(self._prompts)
        prompt, self._turns = self._prompts[number], self._turns + 1
        self._time("look-up by id", lambda: self._join(number).records.candidates(prompt, 64))
        self._time("look-up by an earlier reply", lambda: self._index.find(b"", prompt))
        self._time("eviction", lambda: self._store.pages.evict(OWN + REPLY))
        self._prompts[number] = self._keep(self._join(number))

    def _time(self, name: str, work: Callable[[], object]) -> None:
        started = time.perf_counter()
        found = work()
        self.seconds[name].append(time.perf_counter() - started)
        if not found:
            raise SystemExit(f"The {name} found nothing.")

    def _join(self, number: int) -> Session:
        return self._store.sessions.join(SessionKey(number), 0)

    def _keep(self, session: Session) -> Tokens:
        own = self._random.integers(0, 50_000, OWN + REPLY)
        tokens, pages = np.append(self._shared, own).astype(np.int64), self._ledger.adopt(len(own))
        self._store.keep(session, tokens, SHARED + OWN, Remains(len(tokens), pages=pages))
        self._ledger.unpin(pages)
        self._index.add(session, b"", tokens, SHARED + OWN)
        return tokens


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    look_ups()
    cases = {
        "120 edits of one session wait, under fcfs": stalls.waiting_edits(120, ranked=False),
        "the same under lpm": stalls.waiting_edits(120, ranked=True),
        "10,000 sessions expire together": stalls.expiry(10_000),
        "eviction behind 1,600 pinned records": stalls.eviction(1600),
        "300K tokens with 3,000 changes": stalls.many_changes(3000, diff.real_text(300_000)),
    }
    for name, case in cases.items():
        gc.collect()
        taken = list(case)
        print(f"{name}: longest stall {max(taken) * 1e3:.1f} ms, {sum(taken):.2f} s in all")


def look_ups() -> None:
    worlds = World(100), World(10_000)
    for _ in range(1000):
        for world in worlds:
            world.turn()
    print(f"Records of {SHARED + OWN + REPLY:,} tokens; medians of 1,000")
    for name in worlds[0].seconds:
        few, many = (statistics.median(world.seconds[name]) * 1e6 for world in worlds)
        print(
            f"{name}: {few:.0f} µs among 100 sessions, {many:.0f} among 10,000: {many / few:.2f}x"
        )


if __name__ == "__main__":
    main()
