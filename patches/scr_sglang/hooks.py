"""List every place where the plugin enters SGLang, and why."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from scr_sglang.releases import TESTED_VERSIONS, VERSION, release
from scr_sglang.sglang_types import PoolKind
from scr_sglang.support import UnsupportedError

BEFORE, AFTER, AROUND = HookType.BEFORE, HookType.AFTER, HookType.AROUND


@dataclass(frozen=True, slots=True)
class Hook:
    role: str  # The SGLang process that needs it.
    target: str
    kind: HookType
    handler: str  # `module:function` under this package, imported only in that process.
    reason: str


def table() -> list[Hook]:
    """Return the hooks in the order in which a request meets them, then all others."""
    tokenizer = "managers.tokenizer_manager.TokenizerManager"
    anthropic = "entrypoints.anthropic.serving.AnthropicServing"
    chat = "entrypoints.openai.serving_chat.OpenAIServingChat"
    responses = "entrypoints.openai.serving_responses.OpenAIServingResponses"
    scheduler = "managers.scheduler.Scheduler"
    parts = "managers.scheduler_components"
    policy, adder = release.schedule_policy, release.prefill_adder
    # fmt: off
    rows = [
        ("tokenizer", "entrypoints.http_server.ORJSONRequest.json", AROUND,
         "api.identity:read_body", "read the session id, the salt and the options"),
        ("tokenizer", f"{anthropic}.handle_messages", AROUND,
         "api.editing.anthropic:handle_messages", "apply the context edits of Messages"),
        ("tokenizer", f"{anthropic}.handle_count_tokens", AROUND,
         "api.editing.anthropic:count_tokens", "count the prompt before and after them"),
        ("tokenizer", f"{responses}.create_responses", AROUND,
         "api.editing.openai:create_responses", "see whether to edit, and edit Harmony's messages"),
        ("tokenizer", f"{responses}._make_request_with_harmony", AROUND,
         "api.editing.openai:make_request_with_harmony", "serve those, and store the unedited"),
        ("tokenizer", f"{responses}._make_request", AROUND,
         "api.editing.openai:make_request", "edit other models' messages off the event loop"),
        ("tokenizer", f"{chat}._convert_to_internal_request", AROUND,
         "api.editing.openai:convert_chat", "see whether to edit a chat completion"),
        ("tokenizer", f"{chat}._process_messages", AROUND,
         "api.editing.openai:process_messages", "edit a chat or Responses, and count the result"),
        ("tokenizer", "entrypoints.openai.parallel_prompt_encode.parallel_prompt_encode", AROUND,
         "api.editing.encoding:encode", "tokenise no text twice for the sake of an edit"),
        *((role, f"{release.media_types}.MultimodalDataItem.set_pad_value", AROUND,
           "media:hash_the_shape", "images of different shapes must get different tokens")
          for role in ("tokenizer", "scheduler") if not release.hashes_image_shapes),
        ("tokenizer", f"{tokenizer}._create_tokenized_object", AFTER,
         "api.requests:issue_ticket", "send them to the scheduler, and pick the replica"),
        ("scheduler", f"{scheduler}._create_generation_req", AROUND,
         "scheduler.arrival:arrive", "find the session"),
        ("scheduler", f"{policy}.calc_priority", BEFORE,
         "scheduler.waiting:keep_young", "a waiting request keeps its record from ageing"),
        ("scheduler", f"{policy}._compute_prefix_matches", AFTER,
         "scheduler.waiting:count_spans", "rank a request by all that it will reuse"),
        ("scheduler", f"{adder}.add_one_req", AROUND,
         "scheduler.admission:add_one_req", "plan, pin the sources, and charge only for the gaps"),
        ("scheduler", f"{adder}.add_chunked_req", AROUND,
         "scheduler.admission:add_chunked_req", "charge later chunks only for their gaps"),
        ("scheduler", "managers.schedule_batch.ScheduleBatch.prepare_for_extend", BEFORE,
         "scheduler.in_place:free_sources", "let a move's targets take the slots of its sources"),
        ("scheduler", "managers.schedule_batch.ScheduleBatch.prepare_for_extend", AFTER,
         "scheduler.shrink:shrink", "cut the batch down to its gaps"),
        ("scheduler", "managers.tp_worker.TpModelWorker.forward_batch_generation", AROUND,
         "forward.run:run", "relocate on the forward stream, just before the model runs"),
        ("scheduler", "model_executor.forward_batch_info.ForwardBatch.init_new", AFTER,
         "forward.run:set_positions", "give the gaps their own positions"),
        ("scheduler", "managers.mm_utils.embed_mm_inputs", AROUND,
         "forward.images:embed_gaps", "encode only the images in gaps"),
        ("scheduler", f"{parts}.dp_attn._local_prefill_cuda_graph_vote", AFTER,
         "forward.graphs:vote", "tell the other ranks if this one cannot replay"),
        ("scheduler",
         "model_executor.runner.prefill_cuda_graph_runner.PrefillCudaGraphRunner.can_run_graph",
         AROUND, "forward.graphs:can_run_graph", "replay only a graph that was proved with gaps"),
        ("scheduler",
         f"{parts}.output_streamer.SchedulerOutputStreamer.is_request_level_customized_info_key",
         AFTER, "scheduler.lifecycle:is_report_key",
         "a report belongs to the request, not to a token"),
        ("tokenizer", f"{tokenizer}._wait_one_response", AFTER,
         "api.requests:attach_report", "put the report into the response"),

        ("scheduler", f"{scheduler}.init_all_attention_backends", AFTER,
         "scheduler.lifecycle:prepare_attention",
         "check the backend and make room for gaps, before graphs"),
        ("scheduler", f"{scheduler}.__init__", AFTER,
         "scheduler.lifecycle:start", "run the self-check before the server reports ready"),
        ("scheduler", f"{scheduler}.get_init_info", AFTER,
         "scheduler.lifecycle:add_settings", "show the settings in /server_info"),
        ("scheduler", f"{scheduler}.get_internal_state", AFTER,
         "scheduler.lifecycle:add_usage", "show sessions and slots in /server_info"),
        ("scheduler", f"{scheduler}.close_session", AROUND,
         "scheduler.lifecycle:close_session", "let /close_session free a session"),
        ("scheduler", f"{parts}.weight_updater.SchedulerWeightUpdaterManager._observe_weight_load",
         BEFORE, "scheduler.lifecycle:forget_old_weights",
         "a weight update can skip the cache flush"),
        ("scheduler", f"{parts}.pool_stats_observer.SchedulerPoolStatsObserver.session_held_tokens",
         AFTER, "scheduler.lifecycle:add_pinned_tokens",
         "count pinned slots in SGLang's leak check"),
        ("scheduler",
         f"{parts}.pool_stats_observer.SchedulerPoolStatsObserver.session_held_mamba_slots",
         AFTER, "scheduler.lifecycle:add_pinned_states", "count pinned snapshots in it too"),
        ("scheduler", f"{scheduler}.get_next_batch_to_run", BEFORE,
         "scheduler.expiry:each_round", "drop a few expired sessions"),
        ("scheduler", f"{scheduler}.maybe_sleep_on_idle", AROUND,
         "scheduler.refresh:instead_of_sleep", "refresh a chunk while there is nothing to do"),
    ]
    # fmt: on
    return [Hook(role, f"sglang.srt.{target}", *rest) for role, target, *rest in rows]


def attention_table(backend: type) -> list[Hook]:
    """Return the hooks on the class of the attention backend that prefills."""
    name = f"{backend.__module__}.{backend.__qualname__}"
    reason = "attention sees each gap as a sequence of its own"
    return [
        Hook("scheduler", f"{name}.{method}", AROUND, f"forward.gap_view:{method}", reason)
        for method in ("init_forward_metadata", "forward_extend")
    ]


def mla_table() -> list[Hook]:
    target = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method"
    reason = "a spliced batch must attend to the pool, where its spans are"
    return [Hook("scheduler", target, AROUND, "forward.mla:read_the_pool", reason)]


def pool_table(kind: PoolKind) -> list[Hook]:
    """Return the hooks that only a model with this kind of pool needs."""
    if kind is not PoolKind.WINDOWS:
        return []
    observer = "managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver"
    # fmt: off
    rows = [
        ("mem_cache.unified_cache.components.swa.SWAComponent._free_out_of_window_slots", BEFORE,
         "memory.window_hooks:before_freeing", "a session keeps what leaves the window"),
        ("managers.schedule_batch.ScheduleBatch._evict_swa", BEFORE,
         "memory.window_hooks:before_freeing", "the same for a reply"),
        (f"{observer}.{release.held_windows}", AFTER,
         "scheduler.lifecycle:add_pinned_windows", "count pinned slots in SGLang's leak check"),
    ]
    # fmt: on
    return [Hook("scheduler", f"sglang.srt.{target}", *rest) for target, *rest in rows]


def draft_table() -> list[Hook]:
    # fmt: off
    rows = [
        ("eagle_worker_v2.EagleDraftWorker._draft_extend_for_prefill", AROUND,
         "forward.draft:prefill", "the draft prefills the same gaps"),
        ("eagle_utils.should_split_prefill_draft_extend", AFTER,
         "forward.draft:never_in_two_passes", "that way of prefilling knows nothing of gaps"),
    ][: 1 + release.splits_draft_prefills]
    # fmt: on
    return [Hook("scheduler", f"sglang.srt.speculative.{target}", *rest) for target, *rest in rows]


def prefill_table() -> list[Hook]:
    """Return the further hooks of a server that hands its requests to a decode server."""
    scheduler = "managers.scheduler.Scheduler"
    # fmt: off
    rows = [
        ("disaggregation.prefill.PrefillBootstrapQueue.init_sender", AFTER,
         "scheduler.handoff:see_a_shared_cache", "give no span to a decode server's radix cache"),
        (f"{scheduler}.get_next_disagg_prefill_batch_to_run", BEFORE,
         "scheduler.expiry:each_round", "drop a few expired sessions"),
        (f"{scheduler}.maybe_send_cached_prefix", AROUND,
         "scheduler.handoff:send_prefix", "send no page before it has come from the host"),
        ("disaggregation.utils.MetadataBuffers.set_buf", BEFORE,
         "scheduler.handoff:restore_report", "the report travels with the last chunk"),
    ]
    # fmt: on
    return [Hook("scheduler", f"sglang.srt.{target}", *rest) for target, *rest in rows]


def decode_table() -> list[Hook]:
    """Return all the hooks of a decode server's scheduler."""
    target = "sglang.srt.managers.scheduler.Scheduler.close_session"
    closing = Hook("scheduler", target, AROUND, "scheduler.handoff:close_nothing", "it has none")
    return [closing, *(hook for hook in table() if hook.handler.endswith(":is_report_key"))]


def audit_table() -> list[Hook]:
    # fmt: off
    rows = [
        ("model_executor.model_runner.ModelRunner.forward", AFTER,
         "scheduler.audit.watching:capture", "note the distributions that a reply is drawn from"),
        ("managers.scheduler.Scheduler.get_next_batch_to_run", BEFORE,
         "scheduler.audit.checking:between_batches", "compute a chunk of it again, exactly"),
    ]
    # fmt: on
    return [Hook("scheduler", f"sglang.srt.{target}", *rest) for target, *rest in rows]


def install(hooks: Iterable[Hook]) -> None:
    """Apply `hooks`, once per process. SGLang only logs a hook that fails, so this checks."""
    hooks = list(hooks)
    # Import every handler first: that may import modules that register hooks of their own.
    handlers = [pkgutil.resolve_name(f"scr_sglang.{hook.handler}") for hook in hooks]
    for hook, handler in zip(hooks, handlers, strict=True):
        if all(handler is not known for _, known, _ in HookRegistry._hooks[hook.target]):
            # Applying again wraps what is there, so another plugin's hook must not be repeated.
            if hook.target in HookRegistry._patched:
                HookRegistry._patched.discard(hook.target)
                HookRegistry._hooks[hook.target].clear()
            HookRegistry.register(hook.target, handler, hook.kind)
    HookRegistry.apply_hooks()
    for hook in hooks:
        if hook.target not in HookRegistry._patched:
            raise UnsupportedError(
                f"SGLang {VERSION}",
                f"{hook.target} could not be hooked ({hook.reason}); "
                f"install one of {', '.join(TESTED_VERSIONS)}",
            )
