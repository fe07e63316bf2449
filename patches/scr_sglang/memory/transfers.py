"""Gather the copies that run on the forward stream around a batch's pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from scr.sessions.anchors import Move
from scr_kernels import Anchor, Moves
from scr_sglang.capabilities import Relocators
from scr_sglang.sglang_types import PoolKind

Transfer = Callable[[], None]  # It moves entries or states without waiting for the device.


class Moved(NamedTuple):
    """These are the slots of all of a batch's spans, in the pool of entries."""

    sources: torch.Tensor
    targets: torch.Tensor


class Transfers:
    def __init__(self, relocators: Relocators) -> None:
        self._relocators = relocators
        self.before: list[Transfer] = []
        self.after: list[Transfer] = []
        self.moved: Moved | None = None

    def relocate(
        self,
        kind: PoolKind,
        sources: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        parts: Sequence[Move],
        overlaps: bool = False,
    ) -> None:
        """Move a pool's spans before the pass, all at once."""
        slots = [torch.cat(list(each)).to(torch.int64) for each in (sources, targets)]
        lengths, shifts = [part.span.length for part in parts], [part.rotation for part in parts]
        anchors = [None if part.row is None else Anchor(part.row, part.saves) for part in parts]
        moves = Moves(slots[0], slots[1], lengths, shifts, anchors, overlaps)
        self.before += [using(partial(own, moves), slots) for own in self._relocators[kind]]
        if kind is PoolKind.ENTRIES:
            self.moved = Moved(*slots)

    def afterwards(self, work: Transfer, *slots: torch.Tensor) -> None:
        self.after.append(using(work, slots))


def using(work: Transfer, slots: Sequence[torch.Tensor]) -> Transfer:
    """Return `work` for the forward stream, though `slots` were allocated on the scheduler's."""

    def transfer() -> None:
        work()
        for tensor in slots:
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream())

    return transfer
