"""The host tier of a pool: what eviction takes from the device is copied there first.

Records that share pages on the device share their copies too, and share again once restored.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from scr.records import Parked, Record, Snapshot, Window
from scr.residents import Clock, Residents
from scr.slots import NO_PAGES, PageLedger, Pages

H = TypeVar("H", Record, Snapshot, Window)


class Mover(Protocol):
    """Copies pages to new, pinned ones in the other tier. `None` if it cannot make room."""

    def to_host(self, pages: Pages, *, spare: bool) -> Pages | None: ...
    def to_device(self, pages: Pages) -> Pages | None: ...


class _Side:
    def __init__(self, ledger: PageLedger) -> None:
        self.ledger = ledger
        self.twins = np.zeros(ledger.capacity, dtype=np.int64)  # Valid if the contents agree.


class Parking(Generic[H]):
    def __init__(
        self,
        device: Residents[H],
        host: PageLedger,
        mover: Mover,
        clock: Clock,
        shrunk: Callable[[H], None],
    ) -> None:
        """`shrunk` hears of each holder whose copy the host's own eviction has touched."""
        self.copies: Residents[Parked] = Residents(host, clock, self._evicted)
        self._residents: Residents[H] = device
        self._shrunk: Callable[[H], None] = shrunk
        self._device, self._host, self._mover = _Side(device.ledger), _Side(host), mover

    def park(self, holder: H) -> None:
        if holder.parked is not None or not holder.worth_parking:
            return
        spare = self._residents.is_spare(holder)
        move = partial(self._mover.to_host, spare=spare)
        if (pages := _carry(holder.pages, self._device, self._host, move)) is None:
            return
        if holder in self._residents:  # Making room may have taken all that it depended on.
            holder.parked = Parked(holder, pages)
            self.copies.add(holder.parked, spare=spare)
        self._host.ledger.unpin(pages)

    def restore(self, holder: H) -> bool:
        """Bring back all of it, which counts as a use. False if the device has no room."""
        if (copy := holder.parked) is None:
            return True
        if (pages := _carry(copy.pages, self._host, self._device, self._mover.to_device)) is None:
            return False
        if restored := holder.parked is copy:
            self._residents.drop(holder)
            holder.pages = pages
            self._residents.add(holder, spare=self.copies.is_spare(copy))
            self.drop(holder)
        self._device.ledger.unpin(pages)
        return restored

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
    """The same contents in the target's tier, pinned. Only those that it lacks are moved."""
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
