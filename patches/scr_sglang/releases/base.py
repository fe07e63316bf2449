"""An adapter hides all that differs between SGLang's releases."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from scr_sglang.sglang_types import PoolKind

Amounts = Mapping[PoolKind, int]  # In the unit that SGLang counts for each pool.


class Release(ABC):
    # Where things are, under `sglang.srt`.
    schedule_policy: str  # The class that sorts the waiting queue.
    prefill_adder: str
    request_class: str
    media_types: str  # The module of `MultimodalDataItem` and its kin.

    held_windows: str  # The method by which the leak check asks for sessions' window slots.
    batch_options: Mapping[str, Any]  # What else `ScheduleBatch.init_new` requires.
    hashes_image_shapes: bool
    splits_draft_prefills: bool
    hands_over_reports: bool  # From a prefill server to a decode server.

    @abstractmethod
    def shortfall(self, request: Any, free: Amounts) -> Amounts:
        """Return what an eviction request lacks in each pool, given how much is `free` there."""

    @abstractmethod
    def after_freeing(self, request: Any, freed: Amounts) -> Any:
        """Return the same eviction request, once this much has become available."""

    @abstractmethod
    def room_for(self, kind: PoolKind, wanted: int, free: int) -> Any:
        """Return the eviction request after which `wanted` of a pool is free."""

    @abstractmethod
    def add_evicted(self, result: Any, kind: PoolKind, amount: int) -> int:
        """Count `amount` in an eviction's result, and return that pool's total."""

    @abstractmethod
    def window_budget(self, adder: Any) -> int:
        """Return the slots of the window pool that the batch has yet to claim."""

    @abstractmethod
    def window_key(self) -> Any:
        """Return the name under which a row notes where its own window entries begin."""

    @abstractmethod
    def rebind_indices(self, runner: Any, forward_batch: Any) -> dict[str, Any]:
        """Make the batch's cached KV indices follow its sequences, and return those fields."""

    @abstractmethod
    def defers_experts(self, capturer: Any) -> bool:
        """Return whether a pass's routed experts are written only with its result."""

    def reply_estimate(self) -> int:
        """Return for how many of a reply's tokens, at most, admission asks for room."""
        module = import_module(f"sglang.srt.{self.prefill_adder.rpartition('.')[0]}")
        return int(module.CLIP_MAX_NEW_TOKENS)

    def keeps_unfinished_states(self, component: Any) -> bool:
        """Return whether the tree takes a hybrid's state after each chunk of a prefill."""
        return True

    def whole_logits(self, output: Any, rows: slice) -> Any:
        """Return those rows' logits over the whole vocabulary. All ranks must ask together."""
        return output.next_token_logits[rows]

    def attends_both_ways(self, req: Any) -> bool:
        """Return whether some of the prompt's tokens attend to later ones."""
        return False

    def drop_messages(self, request: Any, dropped: set[int]) -> None:
        """Renumber what a chat request knows of its messages, now that these have gone."""
        return

    def mend_backend(self, backend: Any) -> None:
        """Work around the release's faults in the attention backend that prefills."""
        return
