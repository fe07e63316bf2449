"""A page table knows where in SGLang's pool each of the ledger's pages is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scr.pages.ledger import PageLedger, Pages


def upload(values: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """Copy to the device without waiting for it."""
    host = torch.from_numpy(np.ascontiguousarray(values))
    if torch.device(device).type == "cpu":
        return host
    return host.pin_memory().to(device, non_blocking=True)


class PageTable:
    def __init__(
        self, allocator: Any, page_size: int, free: Callable[[torch.Tensor], None]
    ) -> None:
        self.page_size, self.allocator = page_size, allocator
        self.freeing: Callable[[Pages], None] | None = None  # It hears of pages before they go.
        self.ledger = PageLedger(allocator.size // page_size, partial(self._free, free))
        self._first_slots = torch.zeros(
            self.ledger.capacity, dtype=torch.int64, device=allocator.device
        )
        self._offsets = torch.arange(self.page_size, device=allocator.device)

    def adopt(self, slots: torch.Tensor) -> Pages:
        """Take the pages of `slots`, which start on a page boundary, from a request."""
        first_slots = slots[:: self.page_size].to(torch.int64)
        pages = self.ledger.adopt(len(first_slots))
        self._first_slots[upload(pages, slots.device)] = first_slots
        return pages

    def slots(self, pages: Pages) -> torch.Tensor:
        first_slots = self._first_slots[upload(pages, self._first_slots.device)]
        return (first_slots[:, None] + self._offsets).flatten()

    def _free(self, free: Callable[[torch.Tensor], None], pages: Pages) -> None:
        if self.freeing is not None:
            self.freeing(pages)
        free(self.slots(pages))


def entry_tables(allocator: Any) -> tuple[PageTable, PageTable | None]:
    """Return the table of the pool of entries, and that of a window pool if there is one."""
    size = allocator.page_size
    if not hasattr(allocator, "swa_attn_allocator"):
        return PageTable(allocator, size, partial(allocator.free_segment, start_pos=0)), None

    def free(slots: torch.Tensor) -> None:
        allocator.clear_full_to_swa_mapping(slots)  # Its window entries have another owner.
        allocator.free_full_segment(slots, start_pos=0)

    full, windows = allocator.full_attn_allocator, allocator.swa_attn_allocator
    return PageTable(full, size, free), PageTable(
        windows, size, partial(windows.free_segment, start_pos=0)
    )
