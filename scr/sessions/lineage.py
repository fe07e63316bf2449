"""Tell a new record where its reused entries came from."""

import weakref
from typing import NamedTuple

from scr.planning.plan import Plan
from scr.records.match import Match
from scr.records.record import Origin, Record, Snapshot
from scr.sessions.anchors import Anchoring
from scr.spans import spans_within

_INHERITED = 256  # The most snapshots of earlier requests that a record lists.


class Lineage(NamedTuple):
    """The request followed `plan` against `match`, after `prefix_len` tokens from the tree."""

    match: Match
    plan: Plan
    prefix_len: int
    anchoring: Anchoring | None = None

    def describe(self, record: Record) -> None:
        """Note in the request's own record what its reused entries have been through."""
        match, old = self.match, self.match.record
        spans = spans_within(self.plan.spans, 0, record.length)
        record.anchors = self.anchoring.within(spans) if self.anchoring else ()
        for span in spans:
            source, target = slice(span.source, span.source_end), slice(span.target, span.end)
            record.moves[target] = old.moves[source] + (match.rotation(span) != 0)
            record.ages[target] = old.ages[source] + match.follows_edit(span)
        record.edited = self.plan.reuses_after_edit(match)
        record.exact_len = min(self.plan.exact_len, record.length)

    def snapshots(self) -> list[Snapshot]:
        """Return the source's snapshots within the text that the request continues unchanged."""
        first, old = next(iter(self.plan.spans), None), self.match.record
        if first is None or self.match.follows_edit(first) or first.target > old.exact_len:
            return []
        return [s for s in old.snapshots if first.target < s.position <= first.end][-_INHERITED:]

    def origin(self, prompt_len: int) -> Origin | None:
        """Return what a retry needs. An append can be made again from the inherited snapshots."""
        source, plan = self.match.record, self.plan
        end = plan.spans[-1].end if plan.spans else 0
        if plan.snapshot and plan.snapshot.position == end <= self.match.common:
            return source.origin
        return Origin(weakref.ref(source), prompt_len, self.prefix_len)
