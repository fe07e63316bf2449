"""Describe for mypy what the plugin uses of SGLang's objects, since SGLang is not typed."""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Protocol

import torch

Node = int  # Of the radix tree.


class PoolKind(IntEnum):
    """SGLang's `ComponentType` numbers its pools in this way."""

    ENTRIES = 0
    WINDOWS = 1
    STATES = 2


class Row(Protocol):
    """This is a request's `kv`: its row of slots, and a hybrid's states."""

    req_pool_idx: int
    cache_protected_len: int  # SGLang frees the row from here on.
    kv_committed_len: int
    mamba_pool_idx: torch.Tensor
    mamba_cow_src_index: torch.Tensor | None  # Copied over the state before the next pass.
    mamba_ping_pong_track_buffer: torch.Tensor
    mamba_last_track_seqlen: int | None
    mamba_prev_track_seqlen: int | None

    # Where the window entries that the request owns begin.
    def get_evicted_seqlen(self, pool: Any, /) -> int: ...
    def set_evicted_seqlen(self, pool: Any, position: int, /) -> None: ...


class Req(Protocol):
    rid: str
    kv: Row
    origin_input_ids: Sequence[int]
    output_ids: Sequence[int]
    output_ids_through_stop: Sequence[int]
    full_untruncated_fill_ids: Sequence[int]
    sampling_params: Any
    return_logprob: bool
    logprob_start_len: int
    return_routed_experts: bool
    routed_experts_start_len: int
    logprob: Any  # What else it asks for of them.
    time_stats: Any
    session_id: str | None
    cache_salt: str | None
    extra_key: str | None
    lora_id: str | None
    last_node: Node
    best_match_node: Node  # With what HiCache has in host memory.
    host_hit_length: int
    skip_radix_cache_insert: bool
    mamba_lazy_checkpoint: bool  # Whether its tracking slot can be trusted.
    prefix_len: int  # The next pass computes `[prefix_len, extend_end)`.
    extend_end: int
    num_matched_prefix_tokens: int
    mamba_branching_seqlen: int | None
    swa_branching_seqlen: int | None  # The tree has entries up to there, but not their window.
    retracted_stain: bool
    cached_tokens: int
    cached_tokens_device: int
    customized_info: dict[str, Any] | None
    multimodal_inputs: Any
    scr_state: object
    scr_inherited: torch.Tensor  # A refresh's or an audit's slots from its earlier chunks.

    def finished(self) -> bool: ...
    def needs_host_load_back(self) -> bool: ...
    def init_next_round_input(self, tree: Any, /) -> None: ...
    def owned_kv_len(self) -> int: ...
    def _compute_max_prefix_len(self, length: int, /) -> int: ...


class Batch(Protocol):
    """This is a `ScheduleBatch` that is prepared for a prefill."""

    reqs: list[Req]
    model_config: Any
    out_cache_loc: torch.Tensor
    prefill_input_ids_cpu: torch.Tensor
    replace_positions: torch.Tensor | None
    extend_num_tokens: int
    prefix_lens: list[int]
    extend_lens: list[int]
    extend_logprob_start_lens: list[int]
    mamba_track_mask: torch.Tensor | None
    mamba_prefill_track_mask_cpu: list[bool]
    scr_splice: object

    def _collect_deferred_mamba_cow_and_clear(self, reqs: list[Req], /) -> None: ...


class Adder(Protocol):
    """This is a `PrefillAdder`, which has the budgets of the batch that is being filled."""

    can_run_list: list[Req]
    running_batch: Batch
    new_chunked_req: Req | None
    page_size: int
    rem_total_tokens: int
    rem_input_tokens: int
    rem_chunk_tokens: int | None
    chunked_req_limit: int | None
    log_input_tokens: int
    log_hit_tokens: int
    log_device_hit_tokens: int
    reprocessed_log_input_tokens: int
    reprocessed_log_hit_tokens: int

    def budget_state(self) -> Any: ...
    def ceil_paged_tokens(self, tokens: int, /) -> int: ...


class Runner(Protocol):
    model: torch.nn.Module
    dtype: torch.dtype
    device: str
    attn_backend: Any
    use_mla_backend: bool
    prefill_cuda_graph_runner: Any
    token_to_kv_pool: Any
    req_to_token_pool: Any


if TYPE_CHECKING:

    class RadixCache:
        """This stands for `UnifiedRadixCache` while mypy runs, so that a wrong call is an error."""

        page_size: int
        tree_core: Any
        components: Any
        cache_controller: Any  # HiCache's, or `None`.
        host_pool_group: Any
        is_write_back: bool
        enable_storage: bool
        ongoing_write_through: dict[Any, Any]  # Copies in flight, which lock their nodes.
        ongoing_load_back: dict[Any, Any]
        load_back_threshold: int
        token_to_kv_pool_allocator: Any
        req_to_token_pool: Any

        def __init__(self, params: Any) -> None: ...
        def reset(self) -> None: ...
        def root_node_handle(self) -> Node: ...
        def match_prefix(self, params: Any) -> Any: ...
        def insert(self, params: Any) -> Any: ...
        def lock(self, node: Node, skip_lock_components: Sequence[Any] = ()) -> Any: ...
        def unlock(self, lock: Any) -> None: ...
        def path_device_indices(self, node: Node) -> torch.Tensor: ...
        def prefix_device_indices(self, req: Req) -> torch.Tensor: ...
        def checkpoint(self, req: Req, *, up_to: int, **kwargs: Any) -> None: ...
        def claim_kv_row(self, req: Req) -> bool: ...
        def free_kv_row(self, kv: Row, ranges: list[tuple[int, int]], **kwargs: Any) -> None: ...
        def on_release(self, req: Req, *, checkpointed: bool) -> None: ...
        def evict(self, params: Any) -> Any: ...
        def evict_for_alloc(self, request: Any, **kwargs: Any) -> Any: ...
        def _evict_device_next_node(
            self, kind: Any, tracker: dict[Any, int]
        ) -> tuple[Node | None, bool]: ...
        def _drain_device_frees(self, device_frees: dict[Any, Any]) -> None: ...
        def init_hicache(self, server_args: Any, params: Any) -> None: ...
        def evict_host(self, num_tokens: int, component_type: Any = ...) -> int: ...
        def load_back(self, node: Node, /) -> bool: ...
        def ready_to_load_host_cache(self) -> int: ...
        def loading_check(self, finish_count: int) -> None: ...
        def _build_sidecar_transfers(self, phase: Any, kv: Any, others: Any, /) -> list[Any]: ...
        def evictable_size(self) -> int: ...
        def full_evictable_size(self) -> int: ...
        def swa_evictable_size(self) -> int: ...
        def window_evictable_size(self, sub_pool: str) -> int: ...
        def mamba_evictable_size(self, *args: Any, **kwargs: Any) -> int: ...
