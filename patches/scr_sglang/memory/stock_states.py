"""Which states stock SGLang would hold for a request. Snapshots beyond those are spare."""

from dataclasses import dataclass, field

from scr.profile import CHECKPOINT_GRID
from scr_sglang.memory.component import Chunk
from scr_sglang.memory.turn import Admitted, Turn


@dataclass(slots=True)
class StockStates:
    tracks: bool  # SGLang takes checkpoints within a pass, as under `extra_buffer`.
    grid: int = CHECKPOINT_GRID  # They lie at multiples of this.
    # Stock would checkpoint where these leave the tree.
    branching: set[Admitted] = field(default_factory=set)

    def keeps_the_end(self, turn: Turn, admitted: Admitted) -> bool:
        """Whether a request's snapshots take the place of anything that stock would hold."""
        if admitted.lease is None or turn.session is None:
            return False  # Without spans, the request has the tree's checkpoints.
        if admitted not in self.branching:
            return True
        # Stock keeps nothing after a new branch. But a superseded record can make way.
        match = admitted.lease.match
        return (
            match.continues
            and match.record.exact_len < match.record.length
            and not turn.session.returns
        )

    def adds_a_state(self, chunk: Chunk) -> bool:
        """It does not after an append that stays short of the next point on its grid."""
        source, match = chunk.admitted.plan.snapshot, chunk.admitted.match
        if source is None or match is None or not self.keeps_the_end(chunk.turn, chunk.admitted):
            return False
        edited = chunk.admitted.plan.spans[-1].end > match.common
        crosses = chunk.req.extend_end // self.grid > source.position // self.grid
        return edited or crosses or source.extra or not self.tracks or bool(chunk.turn.withheld)
