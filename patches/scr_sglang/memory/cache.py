"""This is the cache backend `scr`: SGLang's radix cache, with sessions beside the tree."""

from typing import Any, TypeVar

from sglang.srt.mem_cache.registry import create_unified_radix_cache

from scr.audit.queue import AuditQueue
from scr.config import Settings
from scr.flops import FlopModel
from scr.identity.inference import Inference
from scr.naming.template import Template
from scr.sessions.stock import StockCache
from scr.sessions.store import SessionStore
from scr.simulation.memory import paper_store
from scr_sglang.capabilities import Capabilities
from scr_sglang.memory.component import Component
from scr_sglang.memory.entries import Entries
from scr_sglang.memory.host import HostTier
from scr_sglang.memory.pages import PageTable, entry_tables
from scr_sglang.memory.rows import SessionRows
from scr_sglang.memory.states import States
from scr_sglang.memory.windows import Windows
from scr_sglang.metrics import Observer
from scr_sglang.ticket import TicketClock

C = TypeVar("C", bound=Component[Any])


def create_cache(context: Any) -> Any:
    return create_unified_radix_cache(context, cache_class=ScrCache)


def cache_of(holder: object) -> "ScrCache":
    """Return the cache of a scheduler, a batch or an adder, with a type that mypy knows."""
    cache: ScrCache = holder.tree_cache  # type: ignore[attr-defined]
    return cache


class ScrCache(SessionRows):
    # The scheduler sets these at its start, since SGLang's constructor passes nothing of the model.
    capabilities: Capabilities
    template: Template
    stock: StockCache
    flops: FlopModel | None = None
    shared_later = False  # A decode server has turned out to keep what it gets in a radix cache.

    def __init__(self, params: Any) -> None:
        allocator, rows = params.token_to_kv_pool_allocator, params.req_to_token_pool
        entries, windows = entry_tables(allocator)
        states = None
        if getattr(rows, "mamba_pool", None):
            states = PageTable(rows.mamba_allocator, 1, rows.mamba_allocator.free)
        self.settings = Settings.load()
        self.store = store = SessionStore(
            self.settings,
            entries.ledger,
            allocator.page_size,
            states=states.ledger if states else None,
            windows=windows.ledger if windows else None,
        )
        self.entries = Entries(self, store, entries, store.pages)
        self.pools = [
            *([States(self, store, states, rows)] if states else []),
            *([Windows(self, store, windows, store.windows.order)] if windows else []),
            self.entries,  # It comes last, since the others tell which entries are needed.
        ]
        self.shadow_store = paper_store(self.settings, store.hybrid, store.sessions)
        self.audits = AuditQueue(self.settings.audit)
        self.inference = Inference(store.sessions)
        self.ticket_clock = TicketClock()
        self.observer = Observer(self.usage)
        super().__init__(params)

    def pool(self, kind: type[C]) -> C | None:
        """Return the component of that class, for code that is about one kind of pool."""
        return next((pool for pool in self.pools if isinstance(pool, kind)), None)

    def init_hicache(self, server_args: Any, params: Any) -> None:
        super().init_hicache(server_args, params)
        self.load_back_threshold = 1  # A few tokens may be all that a long span lacks.
        for pool in self.pools:
            pool.host = HostTier(pool)

    def reset(self) -> None:
        self.end_sessions()
        for pool in self.pools:
            pool.uses.clear()
        super().reset()

    def end_sessions(self) -> None:
        """Drop all sessions. Their running requests finish, and keep nothing."""
        self.audits.clear()
        self.store.sessions.end_all()
        self.usage_changed()

    def usage(self) -> dict[str, int]:
        usage = {"sessions": len(self.store.sessions), "waiting_audits": len(self.audits.waiting)}
        usage["record_tokens"] = self.store.tokens + self.shadow_store.tokens
        usage |= {"snapshots": 0, "parked_snapshots": 0}  # They are shown for every model.
        for pool in self.pools:
            usage |= pool.usage()
        return usage

    def usage_changed(self) -> None:
        self.observer.usage_changed()
