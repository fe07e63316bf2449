"""Track where records, snapshots and window pages are: on the device, on the host, or both."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from scr.pages.eviction import Clock, EvictionOrder, Holder
from scr.pages.host import Mover, Parking
from scr.pages.ledger import PageLedger
from scr.records.record import Record, Snapshot, WindowPages

Resident = Record | Snapshot | WindowPages


class Tiers:
    """Each kind of resident has an eviction order on the device, and may have one on the host."""

    def __init__(self, clock: Clock, orders: Mapping[type, EvictionOrder[Any]]) -> None:
        self._clock, self._device = clock, orders
        self._host: dict[type, Parking[Any]] = {}

    def add_host(
        self,
        order: EvictionOrder[Any],
        ledger: PageLedger,
        mover: Mover,
        writes_through: bool = False,
    ) -> Parking[Any]:
        """Give the pool that `order` evicts from a tier in host memory."""
        (kind,) = (kind for kind, own in self._device.items() if own is order)
        self._host[kind] = parking = Parking(
            order, ledger, mover, self._clock, order.shrunk, writes_through
        )
        order.evicting = parking.park
        return parking

    def has(self, resident: Resident) -> bool:
        return resident in self._device[type(resident)] or resident.parked is not None

    def restore(self, resident: Resident) -> bool:
        """Bring all of it to the device, and return whether there was room."""
        return resident.parked is None or self._host[type(resident)].restore(resident)

    @contextmanager
    def writing_through(self, record: Record) -> Iterator[None]:
        """Park a new record afterwards, where that is done early. Only its new pages are copied."""
        entries = self._host.get(Record)
        if entries is None or not entries.writes_through:
            yield
            return
        with entries.keeping_copies(record.pages):
            yield
            residents: list[Resident] = [*record.windows]
            if record.exact_len < record.length:  # Or else the tree has all but a few tokens.
                residents += [record, *record.snapshots[-2:]]
            for resident in residents:
                self._host[type(resident)].park(resident)

    def used(self, resident: Resident) -> None:
        for order, holder in self._places(resident):
            order.used(holder)

    def set_spare(self, resident: Resident, spare: bool) -> None:
        for order, holder in self._places(resident):
            order.set_spare(holder, spare)

    def shorten(self, resident: Resident, pages: int) -> None:
        """Keep only its first `pages`, in both tiers."""
        for order, holder in self._places(resident):
            order.keep_only(holder, 0, pages)

    def drop(self, resident: Resident) -> None:
        """Free its pages in both tiers."""
        self._device[type(resident)].drop(resident)
        self.drop_copy(resident)

    def drop_copy(self, resident: Resident) -> None:
        if resident.parked:
            self._host[type(resident)].drop(resident)

    def trim(self, fraction: float) -> None:
        """Evict until idle pages are at most this share of each pool."""
        for order in (*self._device.values(), *(host.copies for host in self._host.values())):
            order.trim(fraction)

    def _places(self, resident: Resident) -> Iterator[tuple[EvictionOrder[Any], Holder]]:
        yield self._device[type(resident)], resident
        if resident.parked:
            yield self._host[type(resident)].copies, resident.parked
