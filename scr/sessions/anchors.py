"""Keep roundings from adding up, for keys that move again and again.

The last move that a key is allowed also saves it, as its *anchor*. Later moves rotate the anchor.
Anchors lie in a ring, in the order of their serial numbers, so new ones push out the oldest. Those
belong to text that has been dropped, or that lies before all recent edits.
"""

from collections.abc import Iterable
from typing import NamedTuple

from scr.records.match import Match
from scr.records.record import Anchored
from scr.spans import NOWHERE, Span, gaps_within


class Move(NamedTuple):
    """A span's keys rotate by so many positions: from its anchors if it reads them."""

    span: Span
    rotation: int
    row: int | None = None  # In the ring, of its first anchor.
    saves: bool = False


class AnchorRing:
    def __init__(self, capacity: int = 0) -> None:
        self.capacity, self._next = capacity, 0
        self.pins: dict[object, int] = {}  # The oldest serial that each request has yet to use.

    @property
    def oldest(self) -> int:
        return max(self._next - self.capacity, 0)

    def take(self, wanted: int) -> range:
        """Return the serials of up to `wanted` new anchors, which overwrite none that is pinned."""
        start = self._next
        self._next = min(start + wanted, min([start, *self.pins.values()]) + self.capacity)
        return range(start, self._next)


class Anchoring:
    """These are the anchors that one request reads and saves. They are pinned until `release`."""

    def __init__(
        self, ring: AnchorRing, match: Match, spans: Iterable[Span], max_moves: int
    ) -> None:
        self._ring, self._match = ring, match
        record, live = match.record, match.record.live_anchors(ring.oldest)
        self._anchors: list[tuple[Anchored, bool]] = []  # By the prompt's positions. And if new.
        due = []
        for span in spans if ring.capacity else ():
            rotation = match.rotation(span)
            for serials, before in live:
                if (part := serials.clip(span.source, span.source_end)).length:
                    moved = Span(part.source, part.target + span.shift, part.length)
                    self._anchors.append((Anchored(moved, before + rotation), False))
            if rotation:
                due += span.where(record.moves[span.source : span.source_end] == max_moves - 1)
        ring.pins[self] = min((old.serials.source for old, _ in self._anchors), default=NOWHERE)
        for span in due:
            if new := ring.take(span.length):
                ring.pins[self] = min(ring.pins[self], new.start)
                serials = Span(new.start, span.target, len(new))
                self._anchors.append((Anchored(serials, match.rotation(span)), True))
        self._anchors.sort(key=lambda pair: pair[0].serials.target)

    def moves(self, span: Span) -> list[Move]:
        """Return the moves that make up a part of the plan, in order."""
        rotation, found = self._match.rotation(span), []
        for (serials, total), saves in self._anchors if rotation else ():
            if (part := serials.clip(span.target, span.end)).length:
                row = part.source % self._ring.capacity
                found.append(Move(span.clip(part.target, part.end), total, row, saves))
        rest = gaps_within((move.span for move in found), span.target, span.end)
        found += [Move(span.clip(*gap), rotation) for gap in rest]
        return sorted(found, key=lambda move: move.span.target)

    def within(self, spans: Iterable[Span]) -> tuple[Anchored, ...]:
        """Return the anchors of the spans that the request has reused in the end."""
        return tuple(
            Anchored(part, rotation)
            for span in spans
            for (serials, rotation), _ in self._anchors
            if (part := serials.clip(span.target, span.end)).length
        )

    def release(self) -> None:
        self._ring.pins.pop(self, None)
