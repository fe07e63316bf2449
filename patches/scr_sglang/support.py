"""What the plugin refuses at start, by name, and which requests it serves plainly."""

import logging
from collections.abc import Mapping
from typing import Any

from scr.config import InvalidInputError, Settings
from scr_sglang import compat
from scr_sglang.cpu.mode import ATTENTION_BACKEND

logger = logging.getLogger(__name__)

ATTENTION_BACKENDS = ("fa3", "fa4", "flashinfer", "trtllm_mha", "triton", "torch_native")
_MLA_BACKENDS = ("fa3", "flashinfer", "triton")
_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")

# SGLang's flags, each with the values that leave the feature off. A release may lack a flag.
_OFF: tuple[object, ...] = (None, False)
_FLAGS: dict[str, tuple[object, ...]] = {
    "attn_cp_size": (None, 1),
    "attn_dp_size": (None, 1),
    "dcp_size": (None, 1),
    "disable_radix_cache": _OFF,
    "disaggregation_mode": (None, "null"),
    "dllm_algorithm": _OFF,
    "elastic_ep_backend": _OFF,
    "enable_dp_attention": _OFF,
    "enable_flexkv": _OFF,
    "enable_hierarchical_cache": _OFF,
    "enable_hisparse": _OFF,
    "enable_int8_mamba_checkpoint": _OFF,
    "enable_kv_cache_sharding": _OFF,
    "enable_linear_replayssm": _OFF,
    "enable_lmcache": _OFF,
    "enable_mis": _OFF,
    "enable_page_major_kv_layout": _OFF,
    "enable_pdmux": _OFF,
    "enable_prefill_cp": _OFF,
    "enable_session_radix_cache": _OFF,
    "enable_two_batch_overlap": _OFF,
    "enable_unified_cache_external_linker": _OFF,
    "enable_unified_memory": _OFF,
    "grpc_mode": _OFF,
    "grpc_port": _OFF,
    "is_embedding": _OFF,
    "kv_canary": (None, "none"),
    "pp_size": (None, 1),
    "smg_grpc_mode": _OFF,
    "speculative_algorithm": _OFF,
    "strip_thinking_cache": _OFF,
    "tokenizer_worker_num": (None, 1),
    "use_ray": _OFF,
}

# Requests with any of these need every position computed, or are not described by their tokens.
_PLAIN_REQUEST_FIELDS = (
    "multimodal_inputs",
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "return_hidden_states",
    "return_routed_experts",
    "return_indexer_topk",
    "multi_item_delimiter_indices",
    "token_indices_to_pool",
    "beam_group",
    "session",
    "skip_radix_cache_insert",
    "decision_layout",
)


class UnsupportedError(InvalidInputError):
    def __init__(self, what: str, way_out: str = "serve it without Suffix Cache Reuse") -> None:
        super().__init__(f"Suffix Cache Reuse does not support {what}: {way_out}")


def warn_if_untested() -> None:
    if compat.VERSION not in compat.TESTED_VERSIONS:
        tested = " and ".join(compat.TESTED_VERSIONS)
        logger.warning("Suffix Cache Reuse is tested on SGLang %s, not %s.", tested, compat.VERSION)


def check_flags(flags: Mapping[str, Any]) -> None:
    from sglang.srt.environ import envs

    for name, harmless in _FLAGS.items():
        if flags.get(name) not in harmless:
            flag = "--" + name.replace("_", "-")
            raise UnsupportedError(flag, "drop the flag, or serve without Suffix Cache Reuse")
    if envs.SGLANG_RUST_SERVER.get():
        raise UnsupportedError("the Rust server", "unset SGLANG_RUST_SERVER")
    if backend := flags.get("prefill_attention_backend") or flags.get("attention_backend"):
        check_attention_backend(backend)


def check_attention_backend(name: str) -> None:
    if name not in (*ATTENTION_BACKENDS, ATTENTION_BACKEND):
        raise UnsupportedError(
            f"the attention backend {name}",
            f"set --attention-backend to one of {', '.join(ATTENTION_BACKENDS)}",
        )


def check_model(model_runner: Any, flags: Mapping[str, Any]) -> None:
    from sglang.srt.mem_cache import memory_pool as pools

    config, pool = model_runner.model_config, model_runner.token_to_kv_pool
    model = type(model_runner.model).__name__
    if not model_runner.is_generation or config.is_encoder_decoder:
        raise UnsupportedError(f"{model}, which is not a decoder that generates")
    if model_runner.ngram_embedding_manager.enabled:
        raise UnsupportedError(f"the n-gram embeddings of {model}")
    if getattr(config, "attention_chunk_size", None):
        raise UnsupportedError(f"the chunked attention of {model}")
    if type(pool).__name__ == "SWAKVPool":
        raise UnsupportedError("a sliding-window pool", "add --disable-hybrid-swa-memory")
    if getattr(model_runner.req_to_token_pool, "mamba_pool", None):
        _check_hybrid(model, config.hf_text_config.model_type, flags)
        pool = pool.full_kv_pool
    if type(pool) is pools.MLATokenToKVPool:
        return _check_mla(model_runner)
    if isinstance(pool, pools.DSATokenToKVPool):
        raise UnsupportedError(f"the sparse-attention indexer of {model}")
    if type(pool) is not pools.MHATokenToKVPool:
        raise UnsupportedError(f"{model} with its KV pool {type(pool).__name__}")
    if pool.kv_cache_layout != "nhd":
        raise UnsupportedError(f"the KV layout {pool.kv_cache_layout}", "use the default, NHD")
    if pool.is_quantized_kv_cache:
        raise UnsupportedError("a block-scaled KV cache", "set --kv-cache-dtype auto or fp8_e4m3")


def _check_hybrid(model: str, family: str, flags: Mapping[str, Any]) -> None:
    if family not in _HYBRIDS:
        raise UnsupportedError(f"the recurrent layers of {model}")
    if flags["mamba_radix_cache_strategy"] not in ("extra_buffer", "no_buffer"):
        raise UnsupportedError(
            f"--mamba-radix-cache-strategy {flags['mamba_radix_cache_strategy']}",
            "set it to extra_buffer or no_buffer",
        )
    if (flags["chunked_prefill_size"] or 0) <= 0:
        raise UnsupportedError("a hybrid without chunked prefill", "set --chunked-prefill-size")
    if Settings.from_env().refresh != "off":
        raise UnsupportedError("--scr-refresh on a hybrid", "drop the flag")


def _check_mla(model_runner: Any) -> None:
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    model, backend = model_runner.model, model_runner.prefill_attention_backend_str
    if not any(isinstance(module, DeepseekV2AttentionMLA) for module in model.modules()):
        raise UnsupportedError(f"the latent attention of {type(model).__name__}")
    if backend not in (*_MLA_BACKENDS, ATTENTION_BACKEND):
        raise UnsupportedError(
            f"latent attention on the backend {backend}",
            f"set --attention-backend to one of {', '.join(_MLA_BACKENDS)}",
        )


def can_reuse(req: Any) -> bool:
    """Whether the request's KV entries depend on its tokens alone, and may be skipped."""
    values = (getattr(req, name, None) for name in _PLAIN_REQUEST_FIELDS)
    plain = any(value is not None and value is not False for value in values)
    return not plain and getattr(req, "bidir_prefix_len", -1) < 0
