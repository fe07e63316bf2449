"""Decide the order in which sessions give up a pool's pages."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Generic, Protocol, TypeVar

from scr.pages.ledger import PageLedger, Pages


class Clock:
    """The clock counts uses of records and of the radix tree's nodes, alike on all ranks."""

    def __init__(self) -> None:
        self._now = 0

    def tick(self) -> int:
        self._now += 1
        return self._now


class Holder(Protocol):
    pages: Pages  # Eviction takes them from the end.


class Recallable(Protocol):
    rank: int  # The use that it counts as its last.

    def recall(self) -> None: ...


H = TypeVar("H", bound=Holder)


class EvictionOrder(Generic[H]):
    """This orders the holders of a ledger's pages: the spare first, then all by their last use.

    Eviction tells `shrunk` of each holder that it has touched. One that has no pages keeps its
    place until its turn comes, and then leaves.
    """

    def __init__(
        self, ledger: PageLedger, clock: Clock, shrunk: Callable[[H], None], least: int = 1
    ) -> None:
        """`least` pages are taken at a time, or each decoding step would come back for one."""
        self.ledger = ledger
        self.evicting: Callable[[H], None] | None = None  # Hears first. It may drop holders.
        self.loan: Recallable | None = None  # It has pages too, and gives up all or none.
        self._clock, self.shrunk, self._least = clock, shrunk, least
        self._used_at: OrderedDict[H, int] = OrderedDict()  # Least recent first.
        self._spare: OrderedDict[H, None] = OrderedDict()

    def __contains__(self, holder: H) -> bool:
        return holder in self._used_at

    def add(self, holder: H, *, spare: bool = False) -> None:
        self.ledger.retain(holder.pages)
        self._used_at[holder] = self._clock.tick()
        self.set_spare(holder, spare)

    def used(self, holder: H) -> None:
        if holder in self._used_at:
            self._used_at[holder] = self._clock.tick()
            self._used_at.move_to_end(holder)

    def set_spare(self, holder: H, spare: bool) -> None:
        if spare and holder in self._used_at and len(holder.pages):
            self._spare[holder] = None
        else:
            self._spare.pop(holder, None)

    def defer(self, holder: H) -> None:
        """If it is spare, let it go after the others that are."""
        if holder in self._spare:
            self._spare.move_to_end(holder)

    def is_spare(self, holder: H) -> bool:
        return holder in self._spare

    @property
    def spare(self) -> Iterator[H]:
        """Return the spare holders, in the order in which they go."""
        return iter(self._spare)

    def keep_only(self, holder: H, start: int, end: int) -> None:
        """Give up the holder's pages outside `[start, end)`."""
        pages, holder.pages = holder.pages, holder.pages[start:end]
        self.ledger.release(pages[:start])
        self.ledger.release(pages[max(start, end) :])
        if not len(holder.pages):
            self._spare.pop(holder, None)

    def drop(self, holder: H) -> None:
        self.keep_only(holder, 0, 0)
        self._used_at.pop(holder, None)

    def evict(self, pages: int, *, before: float = math.inf) -> int:
        """Free up to `pages` of the spare and of those last used `before`. Return how many."""
        held = self.ledger.idle
        if (
            (loan := self.loan)
            and loan.rank < before
            and self.evict(pages, before=loan.rank) < pages
        ):
            loan.recall()
        for order in (self._spare, self._used_at):
            self._evict_from(order, held - pages, before if order is self._used_at else math.inf)
        if (
            (short := pages - held + self.ledger.idle) > 0
            and self.ledger.idle
            and before == math.inf
        ):
            self._evict_before_pins(short)
        return held - self.ledger.idle

    def trim(self, fraction: float) -> None:
        """Evict until idle pages are at most this share of the pool."""
        self.evict(self.ledger.idle - int(fraction * self.ledger.capacity))

    def _evict_from(self, order: Mapping[H, object], target: int, before: float) -> None:
        """Evict until only `target` pages are idle.

        Each holder that shrinks changes the order, so it is read again from its start, past the
        pinned holders. That stays linear, as each reading takes as many more as it has passed.
        """
        pinned = 0
        while self.ledger.idle > target:
            if not (holders := list(islice(order, pinned, 2 * pinned + 1))):
                return
            for holder in holders:
                while holder in order:
                    if self.ledger.idle <= target or self._used_at[holder] >= before:
                        return
                    if not self._shrink(holder, self.ledger.idle - target, order is self._used_at):
                        pinned += 1
                        break

    def _shrink(self, holder: H, wanted: int, in_turn: bool) -> bool:
        """Take pages from the holder's end, and return False if that end is pinned."""
        count = self.ledger.loose_end(holder.pages, max(wanted, self._least))
        if len(holder.pages) and not count:
            return False
        end = len(holder.pages) - count
        if self._announce(holder):
            self.keep_only(holder, 0, end)
            if in_turn and not len(holder.pages):
                self.drop(holder)
            self.shrunk(holder)
        return True

    def _announce(self, holder: H) -> bool:
        """Announce the holder's eviction, and return whether it is still here afterwards."""
        if self.evicting is not None:
            self.evicting(holder)
        return holder in self._used_at

    def _evict_before_pins(self, pages: int) -> None:
        """Drop holders that end in a pinned page, since SGLang counts on their idle ones."""
        target = self.ledger.idle - pages
        for holder in list(self._used_at):
            wanted = self.ledger.idle > target and not self.ledger.all_pinned(holder.pages)
            if wanted and self._announce(holder):
                self.drop(holder)
                self.shrunk(holder)
