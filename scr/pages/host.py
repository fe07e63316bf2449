"""Park in host memory what eviction will take from the device.

Records that share pages on the device share their copies too, and share again once restored.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from scr.pages.eviction import Clock, EvictionOrder
from scr.pages.ledger import NO_PAGES, PageLedger, Pages


@dataclass(eq=False, slots=True)
class Parked:
    """This is a copy of its owner's pages in host memory, which eviction shortens there."""

    owner: Any
    pages: Pages


class Parkable(Protocol):
    pages: Pages
    parked: Parked | None

    @property
    def worth_parking(self) -> bool: ...


H = TypeVar("H", bound=Parkable)


class Mover(Protocol):
    """A mover copies pages to new, pinned ones in the other tier, or gives `None` without room."""

    def to_host(self, pages: Pages, *, spare: bool) -> Pages | None: ...
    def to_device(self, pages: Pages) -> Pages | None: ...


class _Side:
    def __init__(self, ledger: PageLedger) -> None:
        self.ledger = ledger
        self.twins = np.zeros(ledger.capacity, dtype=np.int64)  # Valid if the contents agree.


class Parking(Generic[H]):
    def __init__(
        self,
        device: EvictionOrder[H],
        host: PageLedger,
        mover: Mover,
        clock: Clock,
        shrunk: Callable[[H], None],
        writes_through: bool,
    ) -> None:
        """`shrunk` hears of each holder whose copy the host's own eviction has touched.

        If it `writes_through`, holders are parked once they are kept, and stay so when restored.
        """
        self.writes_through = writes_through
        self.copies: EvictionOrder[Parked] = EvictionOrder(host, clock, self._evicted)
        self._order: EvictionOrder[H] = device
        self._shrunk: Callable[[H], None] = shrunk
        self._device, self._host, self._mover = _Side(device.ledger), _Side(host), mover

    def park(self, holder: H) -> None:
        if holder.parked is not None or not holder.worth_parking or not len(holder.pages):
            return
        spare = self._order.is_spare(holder)
        move = partial(self._mover.to_host, spare=spare)
        if (pages := _carry(holder.pages, self._device, self._host, move)) is None:
            return
        if holder in self._order:  # Making room may have taken all that it depended on.
            holder.parked = Parked(holder, pages)
            self.copies.add(holder.parked, spare=spare)
        self._host.ledger.unpin(pages)

    def restore(self, holder: H) -> bool:
        """Bring the holder back, which counts as a use. Return whether the device had room."""
        if (copy := holder.parked) is None or len(copy.pages) <= len(holder.pages):
            return True
        if (pages := _carry(copy.pages, self._host, self._device, self._mover.to_device)) is None:
            return False
        if restored := holder.parked is copy:
            self._order.drop(holder)
            holder.pages = pages
            self._order.add(holder, spare=self.copies.is_spare(copy))
            if self.writes_through:
                self.copies.used(copy)
            else:
                self.drop(holder)
        self._device.ledger.unpin(pages)
        return restored

    @contextmanager
    def keeping_copies(self, pages: Pages) -> Iterator[None]:
        """Keep what the host has of these pages, even if its owner is dropped meanwhile."""
        twins = self._device.twins[pages]
        twins = twins[self._host.ledger.contents[twins] == self._device.ledger.contents[pages]]
        self._host.ledger.pin(twins)
        yield
        self._host.ledger.unpin(twins)

    def drop(self, holder: H) -> None:
        if holder.parked is not None:
            self.copies.drop(holder.parked)
            holder.parked = None

    def _evicted(self, copy: Parked) -> None:
        if len(copy.pages) <= len(copy.owner.pages):
            self.drop(copy.owner)
        self._shrunk(copy.owner)


def _carry(
    pages: Pages, source: _Side, target: _Side, move: Callable[[Pages], Pages | None]
) -> Pages | None:
    """Return the same contents in the target's tier, pinned. Only those that it lacks move."""
    found = source.twins[pages]
    there = target.ledger.contents[found] == source.ledger.contents[pages]
    source.ledger.pin(pages)
    target.ledger.pin(found[there])
    missing = pages[~there]
    if (new := move(missing) if len(missing) else NO_PAGES) is None:
        target.ledger.unpin(found[there])
    else:
        found[~there] = source.twins[missing] = new
        target.twins[new], target.ledger.contents[new] = missing, source.ledger.contents[missing]
    source.ledger.unpin(pages)
    return None if new is None else found
