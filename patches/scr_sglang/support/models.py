"""List the models, pools and attention backends that are refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from scr.config import Settings
from scr.profile import Profile
from scr_sglang import profile, rope
from scr_sglang.cpu.mode import ATTENTION_BACKEND
from scr_sglang.support.deployments import role_of
from scr_sglang.support.refusal import Cause

ATTENTION_BACKENDS = ("fa3", "fa4", "flashinfer", "trtllm_mha", "triton", "torch_native")
MLA_BACKENDS = ("fa3", "flashinfer", "trtllm_mla", "triton")
_STRATEGIES = ("extra_buffer", "extra_buffer_lazy", "no_buffer")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def in_config(config: Any, flags: Mapping[str, Any]) -> Iterator[Cause]:
    from sglang.srt.configs import model_config as configs
    from sglang.srt.configs.hybrid_arch import mambaish_config

    model, known = config.hf_config.architectures[0], profile.configured(config)
    if not (config.is_generation or flags["is_embedding"]) or config.is_encoder_decoder:
        yield Cause(f"{model}, which is not a decoder that generates")
    if configs.is_deepseek_dsa(config.hf_config):
        yield Cause(f"the sparse-attention indexer of {model}")
    if configs.is_deepseek_v4(config.hf_config) or configs.is_minimax_sparse(config.hf_config):
        yield Cause(f"the compressed or sparse attention of {model}")
    if config.use_ngram_embedding:
        yield Cause(f"the n-gram embeddings of {model}")
    if config.attention_chunk_size:
        yield from _chunks(model, known, flags)
    yield from _ropes(model, known)
    sliding = config.is_hybrid_swa and not flags["disable_hybrid_swa_memory"]
    if sliding and Settings.load().refresh != "off":
        yield Cause("--scr-refresh with a sliding-window pool", "drop the flag")
    if sliding and role_of(flags):
        yield Cause("a window pool with --disaggregation-mode", "add --disable-hybrid-swa-memory")
    if mambaish_config(config):
        yield from _hybrid(model, known, flags)
    yield from _backend(flags, latent=config.attention_arch == configs.AttentionArch.MLA)


def once_loaded(model_runner: Any) -> Iterator[Cause]:
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    known = profile.loaded(model_runner)
    if getattr(model_runner.req_to_token_pool, "mamba_pool", None) and not known.hybrid:
        yield Cause(f"the recurrent layers of {known.name}")
    if rope.wraps_transformers(model_runner.model):
        kinds = getattr(model_runner.model_config.hf_text_config, "layer_types", None) or ()
        for kind in sorted(set(kinds) - _ATTENTION_LAYERS):
            yield Cause(f"the {kind} layers of {known.name} on the Transformers backend")
    pool, allocator = model_runner.token_to_kv_pool, model_runner.token_to_kv_pool_allocator
    if getattr(model_runner, "prefill_aware_swa", False):
        yield Cause("a window that decodes with all of the prompt")
    if type(pool) is not SWAKVPool:
        yield from _entries(model_runner, known, pool)
    elif type(allocator) is SWATokenToKVPoolAllocator and not allocator.swa_req_ring:
        for part in (pool.full_kv_pool, pool.swa_kv_pool):
            yield from _entries(model_runner, known, part)
    else:
        yield Cause(f"the window pool of {known.name}", "add --disable-hybrid-swa-memory")


def _entries(model_runner: Any, known: profile.LoadedProfile, pool: Any) -> Iterator[Cause]:
    from sglang.srt.mem_cache import memory_pool as pools

    model = known.name
    yield from _ropes(model, known)
    if getattr(model_runner.req_to_token_pool, "mamba_pool", None):
        pool = getattr(pool, "full_kv_pool", pool)
    if type(pool) is pools.MLATokenToKVPool:
        from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

        if not any(isinstance(m, DeepseekV2AttentionMLA) for m in model_runner.model.modules()):
            yield Cause(f"the latent attention of {model}")
    elif type(pool) is not pools.MHATokenToKVPool:
        yield Cause(f"{model} with its KV pool {type(pool).__name__}")
    else:
        if pool.kv_cache_layout != "nhd":
            yield Cause(f"the KV layout {pool.kv_cache_layout}", "use the default, NHD")
        if pool.is_quantized_kv_cache:
            yield Cause("a block-scaled KV cache", "set --kv-cache-dtype bfloat16 or fp8_e4m3")


def of_draft(draft_runner: Any) -> Iterator[Cause]:
    """Yield the causes in a draft, whose backend and pool may be other than the target's."""
    for cause in _entries(
        draft_runner, profile.loaded(draft_runner), draft_runner.token_to_kv_pool
    ):
        yield Cause(f"{cause.what}, in the draft", "drop --speculative-algorithm")
    accepted = MLA_BACKENDS if draft_runner.use_mla_backend else ATTENTION_BACKENDS
    name = draft_runner.attn_backend.prefill_attention_backend_str
    if name not in (*accepted, ATTENTION_BACKEND):
        way_out = f"set --speculative-draft-attention-backend to one of {', '.join(accepted)}"
        yield Cause(f"the draft's attention backend {name}", way_out)


def _ropes(model: str, known: Profile) -> Iterator[Cause]:
    for kind in sorted(known.varying_ropes):
        yield Cause(f"the {kind} position embedding of {model}")


def _chunks(model: str, known: Profile, flags: Mapping[str, Any]) -> Iterator[Cause]:
    """SGLang's other backends ignore the chunks, and read entries that a window pool has freed."""
    if not known.chunked:
        yield Cause(f"the chunked attention of {model}")
    for phase in ("prefill", "decode"):
        name = flags.get(f"{phase}_attention_backend") or flags["attention_backend"]
        if known.chunked and name not in ("fa3", ATTENTION_BACKEND):
            yield Cause(f"chunked attention on the backend {name}", "set --attention-backend fa3")
    if flags.get("speculative_algorithm"):
        yield Cause("speculation with chunked attention", "drop --speculative-algorithm")


def _hybrid(model: str, known: Profile, flags: Mapping[str, Any]) -> Iterator[Cause]:
    if not known.hybrid:
        yield Cause(f"the recurrent layers of {model}")
    if (strategy := flags["mamba_radix_cache_strategy"]) not in _STRATEGIES:
        yield Cause(f"--mamba-radix-cache-strategy {strategy}", "set it to extra_buffer")
    if strategy == "no_buffer" and flags.get("enable_linear_replayssm_spec"):
        # Its live state lags behind the reply, and there would be no tracked one to keep.
        what = "--enable-linear-replayssm-spec with no_buffer"
        yield Cause(what, "set --mamba-radix-cache-strategy to extra_buffer")
    if (flags["chunked_prefill_size"] or 0) <= 0:
        yield Cause("a hybrid without chunked prefill", "set --chunked-prefill-size")
    if flags.get("speculative_algorithm") == "NGRAM" and flags["speculative_eagle_topk"] == 1:
        # Such drafts can still branch, and SGLang's linear layers would take them for a chain.
        yield Cause("NGRAM of breadth 1 on a hybrid", "raise --speculative-ngram-max-bfs-breadth")


def _backend(flags: Mapping[str, Any], *, latent: bool) -> Iterator[Cause]:
    name = flags["prefill_attention_backend"] or flags["attention_backend"]
    accepted = MLA_BACKENDS if latent else ATTENTION_BACKENDS
    if name not in (*accepted, ATTENTION_BACKEND, None):
        apart = name != flags["attention_backend"]
        yield Cause(
            f"{'latent attention on the' if latent else 'the attention'} backend {name}",
            f"set --{'prefill-' * apart}attention-backend to one of {', '.join(accepted)}",
        )
