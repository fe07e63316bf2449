"""Tell how much of a prompt stock SGLang would have had cached, so as to count what is saved.

The radix tree answers that for exact text. Stock would also hold the text whose entries are
approximate here, so after an edit it computes that text once, and not again on each append.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from scr.records.record import Record


class StockHit(NamedTuple):
    prefix_len: int = 0
    # On a hybrid: the states up to there, and how far stock's entries go on without a state.
    states: tuple[int, ...] = ()
    entries: int = 0


@dataclass(frozen=True, slots=True)
class StateRule:
    """This says where stock SGLang gives the tree a hybrid's states."""

    grid: int  # A prefill can take a state at multiples of this,
    interval: int  # and decoding at multiples of this. At 0, it takes the last.
    chunk: int  # The tokens in a chunk of a prefill, or 0.
    keeps_unfinished: bool  # If not, a request leaves only its branch and its last state.
    per_path: int = -1  # If it is positive, the tree keeps only so many of the last.

    def states(self, hit: StockHit, prompt_len: int, length: int) -> tuple[int, ...]:
        """Return the states along a request's text, once it has had that hit and ended."""
        grid, interval = (self.grid, self.interval) if self.interval else (1, 1)
        branch = hit.entries // grid * grid if self.interval else 0
        start, found = hit.prefix_len, []
        while start < prompt_len:
            end = min(start + (self.chunk or prompt_len), prompt_len)
            # A pass takes one state, and the branch comes first.
            found.append(
                branch if self.keeps_unfinished and start < branch < end else end // grid * grid
            )
            start = end
        found += [last] if (last := length // interval * interval) > prompt_len else []
        states = [*hit.states, hit.prefix_len, *(found if self.keeps_unfinished else found[-1:])]
        if self.per_path > 0:  # The state that a request is reading stays beyond that limit.
            states = states[-self.per_path - 1 :]
        return tuple(sorted({*states, *([] if self.keeps_unfinished else [branch])} - {0}))


@dataclass(frozen=True, slots=True)
class StockCache:
    page_size: int = 1
    lookahead: int = 0  # Tokens after an entry that must match too, as under EAGLE.
    rule: StateRule | None = None

    def hit(self, nearest: Iterable[tuple[int, Record]], prefix_len: int, limit: int) -> StockHit:
        """Return stock's hit, given the tree's `prefix_len` and the records' common prefixes.

        Nothing from `limit` on can be cached. What a record has lost, stock would have lost too.
        """
        shared, hits = prefix_len, []
        for common, record in nearest:
            reach = min(min(common, limit) - self.lookahead, record.held)
            reach = reach // self.page_size * self.page_size
            private = record.exact_len < record.length and record.held > record.base
            cached = reach if private else min(reach, prefix_len)
            if self.rule is None:
                hits.append(StockHit(cached))
                continue
            if private and record.base == prefix_len:
                shared = 0  # The tree has that state because a first span started there.
            states = tuple(each for each in record.stock_states if each <= cached)
            entries = min(reach, max(record.stock_states, default=0))
            hits.append(StockHit(max(states, default=0), states, entries))
        hits.append(StockHit(shared))
        return max(hits)._replace(entries=max(hit.entries for hit in hits))

    def states(self, hit: StockHit, prompt_len: int, length: int) -> tuple[int, ...]:
        return self.rule.states(hit, prompt_len, length) if self.rule else ()
