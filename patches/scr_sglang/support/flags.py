"""Each of SGLang's flags is guarded here or listed in `harmless_flags.txt`, or else refused."""

from collections.abc import Collection, Iterator, Mapping
from importlib.resources import files
from typing import Any

import msgspec

from scr.config import Settings
from scr_sglang.releases import TESTED_VERSIONS
from scr_sglang.support import deployments
from scr_sglang.support.refusal import Cause

HARMLESS = frozenset(files("scr_sglang.support").joinpath("harmless_flags.txt").read_text().split())

# The values that leave each feature off.
GUARDED: dict[str, tuple[object, ...]] = {
    "attn_cp_size": (1,),
    "cp_kv_layout": (),
    "dcp_size": (1,),
    "decoupled_spec_role": ("null",),
    "disable_radix_cache": (),
    "dllm_algorithm": (),
    "elastic_ep_backend": (),
    "enable_encoder_swa_bounded_replay": (),
    "enable_flexkv": (),
    "enable_hi_engram": (),
    "enable_hisparse": (),
    "enable_int8_mamba_checkpoint": (),
    "enable_kv_cache_sharding": (),
    "enable_linear_replayssm": (),
    "enable_lmcache": (),
    "enable_mis": (),
    "enable_multi_layer_eagle": (),
    "enable_page_major_kv_layout": (),
    "enable_pd_role_switch": (),
    "enable_pdmux": (),
    "enable_prefill_cp": (),
    "enable_session_radix_cache": (),
    "enable_two_batch_overlap": (),
    "enable_unified_cache_external_linker": (),
    "enable_unified_memory": (),
    "encoder_only": (),
    "grpc_mode": (),
    "grpc_port": (),
    "hicache_host_memory_mode": ("cache",),
    "inkling2_loop_num_passes": (),
    "is_embedding": (),
    "kv_canary": ("none",),
    "prefill_only_disable_kv_cache": (),
    "smg_grpc_mode": (),
    "speculative_adaptive": (),
    "strip_thinking_cache": (),
    "training_free_loop": (),
    "uocr_doc_split": (),
    "use_ray": (),
}
_ALGORITHMS = ("EAGLE", "NEXTN", "EAGLE3", "NGRAM")
_ASSISTANT = "FROZEN_KV_MTP"  # What SGLang makes of NEXTN when the draft is Gemma 4's assistant.
WORKER_APP = "scr_sglang.api.worker:app"
_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")


def given(server_args: Any) -> set[str]:
    """Return the flags that the user set. SGLang keeps what it derives from them apart."""
    defaults = type(server_args)(model_path=server_args.model_path)
    names = (field.name for field in msgspec.structs.fields(server_args))
    return {name for name in names if getattr(server_args, name) != getattr(defaults, name)}


def causes(resolved: Mapping[str, Any], given: Collection[str]) -> Iterator[Cause]:
    from sglang.srt.environ import envs

    on = [name for name, off in GUARDED.items() if resolved.get(name) not in (None, False, *off)]
    if deployments.role_of(resolved) == "decode":  # It has no radix cache, and must have none.
        on = [name for name in on if name != "disable_radix_cache"]
    yield from deployments.causes(resolved)
    for name in on:
        if name in given:
            yield Cause(_flag(name), "drop the flag")
        else:  # It may go away with the flags that the user did set.
            yield Cause(
                f"{_flag(name)}, which SGLang turned on",
                "it follows from the others" if any(other in given for other in on) else None,
            )
    for name in sorted(set(given) - HARMLESS - GUARDED.keys()):
        tested = " or ".join(TESTED_VERSIONS)
        yield Cause(f"{_flag(name)}, which is not in SGLang {tested}", "drop the flag")
    if (dtype := resolved.get("kv_cache_dtype", "auto")) not in _KV_DTYPES:
        yield Cause(f"--kv-cache-dtype {dtype}", "set it to bfloat16 or fp8_e4m3")
    way = resolved.get("speculative_algorithm")
    if way and way.upper() not in (*_ALGORITHMS, _ASSISTANT):
        yield Cause(f"--speculative-algorithm {way}", f"use one of {', '.join(_ALGORITHMS)}")
    gathers = resolved.get("enable_dp_attention") or resolved.get("attn_dp_size", 1) > 1
    settings = Settings.load()
    if gathers and settings.refresh != "off":  # A lone forward pass would hang.
        yield Cause("--scr-refresh with DP attention", "drop the flag")
    if gathers and settings.audit and way:
        yield Cause("--scr-audit with both DP attention and speculation", "drop the flag")
    if settings.audit and not resolved.get("enable_metrics"):
        yield Cause("--scr-audit without metrics, which hold its findings", "add --enable-metrics")
    if resolved.get("enable_prefill_weight_versions") and resolved.get("enable_hierarchical_cache"):
        # Entries return from the host without their versions.
        yield Cause("--enable-prefill-weight-versions with HiCache", "drop one of them")
    app = envs.SGLANG_HTTP_SERVER_APP_PATH
    if resolved.get("tokenizer_worker_num", 1) > 1 and app.get() not in (app.default, WORKER_APP):
        yield Cause("another app in the tokenizer workers", "unset SGLANG_HTTP_SERVER_APP_PATH")
    if envs.SGLANG_RUST_SERVER.get():
        yield Cause("the Rust server", "unset SGLANG_RUST_SERVER")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
