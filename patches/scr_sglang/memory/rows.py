"""Divide a request's row between the radix tree, which gets its exact start, and its session."""

from typing import Any

import torch

from scr.identity.inference import Inference
from scr.report import Reason, Report
from scr.sessions.registry import Session
from scr.sessions.store import SessionStore
from scr_sglang.memory.entries import Entries
from scr_sglang.memory.keeping import keep_prompt, keep_row
from scr_sglang.memory.taking import TreeTaking
from scr_sglang.memory.tree import lookahead
from scr_sglang.request.reservation import Reservation
from scr_sglang.request.state import reservation_of, state_of, tokens_of
from scr_sglang.sglang_types import Req, Row


class SessionRows(TreeTaking):
    """SGLang releases a row in four calls, and the record is made in the third.

    They are `claim_kv_row`, perhaps `checkpoint`, `free_kv_row` and `on_release`.
    """

    store: SessionStore
    entries: Entries
    inference: Inference
    _releasing: Reservation | None = None
    _entered_tree = False

    @property
    def recurrent(self) -> bool:
        return any(pool.recurrent for pool in self.pools)

    def prefix_device_indices(self, req: Req) -> torch.Tensor:
        if (inherited := getattr(req, "scr_inherited", None)) is not None:
            return torch.cat([self.path_device_indices(req.last_node), inherited])
        lease = reservation.lease if (reservation := reservation_of(req)) else None
        if lease is None or not len(lease.borrowed):
            return super().prefix_device_indices(req)
        tree = self.path_device_indices(req.last_node)[: lease.prefix_len]
        return torch.cat([tree, self.entries.table.slots(lease.borrowed)])

    def checkpoint(self, req: Req, *, up_to: int, **kwargs: Any) -> None:
        """Enter the row into the tree, as far as it is exact."""
        for pool in self.pools:
            pool.before_checkpoint(req)
        if (reservation := reservation_of(req)) is None:
            return super().checkpoint(req, up_to=up_to, **kwargs)
        if all(hold.may_checkpoint() for hold in reservation.holds.values()):
            for end in self._exact_ends(reservation, up_to) if reservation.spliced else [up_to]:
                super().checkpoint(req, up_to=end, **kwargs)
                self._entered_tree = True
        for hold in reservation.holds.values():
            hold.checkpointed(up_to)
        if reservation.prefilled and self._releasing is None and not self.recurrent:
            keep_prompt(self, reservation, up_to)

    def claim_kv_row(self, req: Req) -> bool:
        if (reservation := reservation_of(req)) is None:
            return super().claim_kv_row(req)
        self._releasing, self._entered_tree = reservation, False
        for hold in reservation.holds.values():
            hold.unpin()
            hold.ending()
        return False

    def free_kv_row(self, kv: Row, ranges: list[tuple[int, int]], **kwargs: Any) -> None:
        reservation, self._releasing = self._releasing, None
        if reservation and (request := reservation.request):
            # A hybrid's entries are of no use without the state at the prompt's end. And a
            # prefill that starts again could not report the spans of its first try.
            again = reservation.spliced and not reservation.req.finished()
            if request.keeps and (reservation.prefilled or not (self.recurrent or again)):
                keep_row(self, reservation, request)
                self.learn_reply(reservation.req, request.session)
            end = reservation.req.owned_kv_len()
            kv.cache_protected_len = min(kv.cache_protected_len, end)
            ranges = [(kv.cache_protected_len, end)]
        super().free_kv_row(kv, ranges, **kwargs)

    def on_release(self, req: Req, *, checkpointed: bool) -> None:
        in_session = reservation_of(req) is not None
        # A checkpoint frees a hybrid's states, and a row with spans may have skipped it.
        super().on_release(
            req, checkpointed=checkpointed and (self._entered_tree or not in_session)
        )
        if state := state_of(req):
            state.release(req)
        if in_session:
            self.store.trim()
        if state and state.received is not None:
            self.usage_changed()

    def learn_reply(self, req: Req, session: Session, foreseen: Report | None = None) -> None:
        """If the session was inferred, let a later request prove it by this reply."""
        if (state := state_of(req)) and state.inferred and req.finished():
            report = foreseen or state.report
            first = bool(report and report.reason in (Reason.FIRST_TURN, Reason.EXACT))
            prompt_len = len(req.origin_input_ids)
            self.inference.learn(state.inferred, session, tokens_of(req), prompt_len, first=first)

    def _exact_ends(self, reservation: Reservation, up_to: int) -> list[int]:
        """Return where a row with spans enters the tree: also at a branch, for its window."""
        req, ahead, size = reservation.req, lookahead(self), self.page_size
        exact = reservation.plan.start
        for hold in reservation.holds.values():
            exact = hold.exact_end(exact)
        ends = {min(up_to - ahead, exact) // size * size}
        if (req.swa_branching_seqlen or 0) <= max(ends):
            ends.add(req.swa_branching_seqlen or 0)
            req.swa_branching_seqlen = None
        return [end + ahead for end in sorted(ends) if end > req.kv.cache_protected_len]
