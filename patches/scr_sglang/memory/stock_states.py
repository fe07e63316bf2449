"""Tell which states stock SGLang would hold for a request. Snapshots beyond those are spare."""

from dataclasses import dataclass

from scr.sessions.request import SessionRequest
from scr_sglang.request.reservation import Reservation


@dataclass(slots=True)
class StockStates:
    reservation: Reservation
    request: SessionRequest
    tracks: bool  # SGLang takes checkpoints within a pass, as under `extra_buffer`.
    grid: int  # They lie at multiples of this.
    branches: bool = False  # Stock would checkpoint where the request leaves the tree.

    def keeps_the_end(self) -> bool:
        """Return whether the request's snapshots replace anything that stock would hold."""
        match = self.reservation.match
        if not (match and self.reservation.spliced):
            return False  # Without spans, the request has the tree's checkpoints.
        # Stock keeps nothing after a new branch. But a superseded record can make way.
        replaced = match.record.exact_len < match.record.length or self.request.in_place
        return not self.branches or (
            match.continues and replaced and not self.request.session.returns
        )

    def adds_a_state(self) -> bool:
        """Return whether stock would add one here. A short append between grid points does not."""
        plan, match = self.reservation.plan, self.reservation.match
        if plan.snapshot is None or match is None or not self.keeps_the_end():
            return False
        crosses = self.reservation.req.extend_end // self.grid > plan.snapshot.position // self.grid
        return (
            plan.reuses_after_edit(match)
            or crosses
            or plan.snapshot.extra
            or not self.tracks
            or bool(self.request.withheld)
        )
