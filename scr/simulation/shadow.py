"""Model what a session in the shadow would hold, from what the real radix tree holds of it."""

from collections.abc import Callable

from scr.records.record import Record
from scr.sessions.store import SessionStore
from scr.simulation.memory import PaperMemory
from scr.simulation.serving import Request


class Shadow(PaperMemory):
    """It serves one request. The real tree has the session's text whole, and evicts it for real."""

    def __init__(self, store: SessionStore, prefix_len: int, find: Callable[[Record], int]) -> None:
        """The tree has served `prefix_len`. `find` returns how much it has of a record's text."""
        super().__init__(store)
        self._prefix_len, self._find = prefix_len, find

    def match(self, request: Request) -> int:
        """With reuse, the tree would lack the text whose entries are private."""
        nearest = self.store.sessions.nearest(request.key, request.prompt)
        if self._prefix_len > max((common for common, _ in nearest), default=0):
            return self._prefix_len
        exact = (min(common, record.base) for common, record in nearest)
        # A hybrid's tree would also have a state where a first span began.
        spliced = (
            record.base for common, record in nearest if record.base < min(common, record.held)
        )
        return max(
            [min(self._prefix_len, max(exact, default=0)), *(spliced if self.store.hybrid else ())]
        )

    def in_tree(self, request: Request, record: Record) -> int:
        """A session holds what stock holds, so the record loses what the tree has lost."""
        if (held := self._find(record)) >= record.stock_len:
            return record.base
        self.store.pages.keep_only(record, 0, max(held - record.base, 0))
        return min(held, record.base)

    def insert(self, request: Request, end: int) -> None:
        """Do nothing, since the real request has entered the real tree."""
