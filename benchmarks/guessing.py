"""Does finding an unnamed session take longer among more sessions?"""

import argparse
import statistics
import time

import numpy as np

from scr.config import Settings
from scr.guessing import ReplyIndex
from scr.sessions import SessionKey
from scr.slots import PageLedger
from scr.spans import Tokens
from scr.store import SessionStore

SHARED, OWN, REPLY = 3000, 800, 200


def populate(count: int) -> tuple[ReplyIndex, list[Tokens]]:
    """Conversations that share their start, and the next prompts of a hundred of them."""
    random = np.random.default_rng(0)
    store = SessionStore(Settings(max_sessions=count), PageLedger(1, lambda _: None), 1)
    index, shared, prompts = ReplyIndex(), random.integers(0, 50_000, SHARED), []
    for number in range(count):
        tokens = np.append(shared, random.integers(0, 50_000, OWN + REPLY)).astype(np.int32)
        session = store.sessions.join(SessionKey(number), 0)
        store.keep(session, tokens, SHARED + OWN)
        index.add(session, b"", tokens, SHARED + OWN)
        prompts.append(tokens)
    return index, prompts[:: count // 100]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    worlds = {count: populate(count) for count in (100, 10_000)}
    seconds: dict[int, list[float]] = {count: [] for count in worlds}
    for _ in range(10):
        for count, (index, prompts) in worlds.items():
            for prompt in prompts:
                started = time.perf_counter()
                found = index.find(b"", prompt)
                seconds[count].append(time.perf_counter() - started)
                if found is None:
                    raise SystemExit("A session was not found.")
    few, many = (statistics.median(own) * 1e6 for own in seconds.values())
    print(f"A prompt of {SHARED + OWN + REPLY:,} tokens, median of 1,000 look-ups")
    print(f"100 sessions: {few:.0f} µs; 10,000 sessions: {many:.0f} µs; ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
