"""Take a request through its session: arrive, plan, supersede and keep.

The server and `scr replay` both go this way. They differ only in the pools that they describe.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scr.config import Settings
from scr.images import Images
from scr.naming.template import Template
from scr.planning.plan import Bounds, shortest_run
from scr.planning.select import Choice, choose
from scr.receipt import Receipt
from scr.records.match import Match
from scr.records.record import Record
from scr.report import Reason
from scr.sessions.lineage import Lineage
from scr.sessions.registry import Session
from scr.sessions.stock import StockCache, StockHit
from scr.sessions.store import Remains, SessionStore
from scr.sessions.superseding import notice_return, supersede
from scr.sessions.tiers import Resident
from scr.spans import NOWHERE, Tokens

BoundsOf = Callable[[Match], Bounds]


@dataclass(eq=False, slots=True)
class _Plans:
    """A waiting request is planned in every round, so its diffs and choices are cached."""

    matches: dict[Record, Match] = field(default_factory=dict)
    choices: dict[int, Choice] = field(default_factory=dict)  # By the length of the tree's prefix.
    version: object = None  # Of the session and its parent, when the choices were made.


@dataclass(eq=False, slots=True)
class SessionRequest:
    """This is one request of one session. It outlives a retraction."""

    store: SessionStore
    session: Session
    settings: Settings  # The server's, with the request's options applied.
    template: Template
    sample: bool = False  # It is one of `n`, after SGLang has prefilled their prompt once.
    keeps: bool = True  # It leaves a record.
    withheld: int = 0  # It leaves so many tokens at the prompt's end to its samples.
    images: Images = ()
    receipt: Receipt | None = None
    removed_tokens: int = 0  # From its prompt, by the server's context edits.
    reported: bool = False  # A report describes a prefill of it, which it must not contradict.
    stock: StockCache = field(default_factory=StockCache)
    stock_hit: StockHit = field(default_factory=StockHit)
    forgot_from: int = NOWHERE  # With `exact`: where the private entries began that it dropped.
    expected_hit: int | None = None  # While it waits: its prefix and spans, or 0 without spans.
    in_place: bool = False  # Its source record has given up slots for its move.
    kept: Record | None = None
    seconds: float = 0  # Spent on planning.
    _arrived: int = 0
    _plans: _Plans = field(default_factory=_Plans)

    def arrive(self, prompt: Tokens) -> Record | None:
        """Tell the session of the prompt, and return the record that it appends to, if any."""
        self._arrived = self.session.arrived
        notice_return(self.store, self.session, prompt)
        for common, record in self.session.records.nearest(prompt)[:1]:
            if Match(record, common, (), prompt).appends:
                return record
        return None

    def wait_for(self, record: Record) -> None:
        """Count as used what the request will continue, as SGLang does with its tree prefix."""
        residents: list[Resident] = [record, *record.snapshots[-2:], *record.windows[-2:]]
        for resident in residents:
            self.store.tiers.used(resident)

    def plan(self, prompt: Tokens, prefix_len: int, bounds_of: BoundsOf) -> Choice:
        """Return the best plan. It stands until the session or the tree's prefix changes."""
        plans, session = self._plans, self.session
        parent = self.store.sessions.parent(session)
        version = session.version, parent, parent and parent.version
        if plans.version != version or len(plans.choices) > 2:
            plans.version, plans.choices = version, {}
            plans.matches = {r: match for r, match in plans.matches.items() if r in session.records}
        if prefix_len not in plans.choices:
            started = time.perf_counter()
            plans.choices[prefix_len] = self._choose(prompt, bounds_of)
            self.seconds += time.perf_counter() - started
        return plans.choices[prefix_len]

    @property
    def diffs(self) -> int:
        """Return with how many records it has been compared."""
        return len(self._plans.matches)

    def forget_plans(self, *, diffs_too: bool = False) -> None:
        self._plans = _Plans({} if diffs_too else self._plans.matches)

    def admitted(self, prompt: Tokens, prefix_len: int, limit: int) -> None:
        """Note what stock would have cached, where the tree has served `prefix_len`."""
        if not self.reported:
            nearest = self.store.sessions.nearest(self.session.key, prompt)
            self.stock_hit = max(self.stock_hit, self.stock.hit(nearest, prefix_len, limit))

    def replaces(self, record: Record) -> bool:
        """Return whether the record is its session's, and the request will leave one of its own."""
        return record in self.session.records and self.keeps and not self.sample

    def can_dispense_with(self, match: Match) -> bool:
        """Return whether nothing suggests that the session will want the match's record again."""
        further = self.session.returns or self.session.arrived != self._arrived
        return match.continues and not further

    def prefilled(self, match: Match | None) -> None:
        """Supersede the record that the prompt continues, whose entries are now copied."""
        if match and self.replaces(match.record) and match.continues:
            supersede(self.store, self.session, match)

    def keep(
        self,
        tokens: Tokens,
        prompt_len: int,
        remains: Remains,
        match: Match | None,
        lineage: Lineage | None,
    ) -> None:
        """Make the request's record. It has a `lineage` if it was admitted with spans."""
        self.kept = self.store.keep(
            self.session,
            tokens,
            prompt_len,
            remains,
            lineage=lineage,
            appends_to=match.record if match and match.appends else None,
            images=self.images,
            receipt=self.receipt.to_keep() if self.receipt else None,
        )
        if self.kept is not None:
            self.kept.stock_states = self.stock.states(self.stock_hit, prompt_len, len(tokens) - 1)

    def _choose(self, prompt: Tokens, bounds_of: BoundsOf) -> Choice:
        index, inherited = self.session.records, []
        if self.reported:  # It was retracted. Any source but its own work would be news.
            records = [self.kept] if self.kept and self.kept in index else []
        else:
            records = index.candidates(prompt, shortest_run(self.settings))
            inherited = self.store.sessions.inheritance(self.session, prompt)
        choice = choose(
            records,
            prompt,
            bounds_of,
            self.settings,
            self._plans.matches,
            self.template,
            inherited=inherited,
            resuming=self.reported or self.sample,
            images=self.images,
            receipt=self.receipt,
        )
        found_nothing = choice.plan.reason in (Reason.FIRST_TURN, Reason.NO_SURVIVING_SPAN)
        if found_nothing and index.lost_the_source_of(prompt):
            return replace(choice, plan=replace(choice.plan, reason=Reason.EVICTED))
        return choice
