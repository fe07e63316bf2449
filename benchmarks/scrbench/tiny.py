"""Build tiny random checkpoints of real architectures, with SmolLM2's tokenizer."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scr.config import DEFAULT_MODEL
from scrbench import vision

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # The smallest that every GPU backend takes.
    "max_position_embeddings": 32768,
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
    # With less, the logits hardly depend on positions and no comparison could fail.
    "initializer_range": 0.1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN3_5 = {**_HYBRID, "rope_parameters": _HYBRID["rope_parameters"] | _MROPE}  # type: ignore[operator]
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_LATENT_HEADS = {"qk_nope_head_dim": 128, "v_head_dim": 128}  # The sizes that FA3 has a kernel for.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
    "yarn": {"model_type": "qwen3", "rope_parameters": _YARN},
    "qwen2": {"model_type": "qwen2", "hidden_size": 256},
    "qwen3": {"model_type": "qwen3"},
    "qwen3_moe": {"model_type": "qwen3_moe", **_EXPERTS},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "gemma3": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 128,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {**_YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "sliding_window": 128,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 49152,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 64,
        **_LATENT_HEADS,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen3_5": {"model_type": "qwen3_5_text", **_QWEN3_5},
    "qwen3_5_vision": {"model_type": "qwen3_5_text", **_QWEN3_5},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **_QWEN3_5, **_EXPERTS},
    "qwen3_5_moe_vision": {"model_type": "qwen3_5_moe_text", **_QWEN3_5, **_EXPERTS},
    "qwen3_next": {"model_type": "qwen3_next", **_HYBRID, **_EXPERTS},
    "nemotron_h": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M*EM*E",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 128,
        "time_step_min": 1e-9,  # Transformers clamps a prompt's steps to this, and SGLang does not.
        "time_step_floor": 0.02,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "rescale_prenorm_residual": False,
    },
    "granite_h": {
        "model_type": "granitemoehybrid",
        "hidden_size": 256,  # Its heads' size follows from this.
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.05,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "initializer_range": 0.05,
    },
    "kimi_linear": {
        "model_type": "kimi_linear",
        "num_hidden_layers": 4,
        "num_key_value_heads": 4,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "num_heads": 4,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
        **_LATENT_HEADS,
        "mla_use_nope": True,
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
    },
    "llama4": {
        "model_type": "llama4_text",
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 128,
        "num_local_experts": 4,
        "attention_chunk_size": 128,
        "floor_scale": 128,
        "use_qk_norm": False,  # Off CUDA, SGLang computes it in bfloat16.
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
        },
    },
    "ministral3": {  # As Devstral Small 2, whose queries grow with their position.
        "model_type": "ministral3",
        "original_max_position_embeddings": 128,  # SGLang reads it here, and Transformers below.
        "rope_parameters": {
            **_YARN,
            "original_max_position_embeddings": 128,
            "factor": 256.0,
            "llama_4_scaling_beta": 0.1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0]},
    "cohere": {"model_type": "cohere", "logit_scale": 1.0, "tie_word_embeddings": True},
    "nanochat": {"model_type": "nanochat"},
    "hunyuan": {"model_type": "hunyuan_v1_dense"},
    "gpt2": {"model_type": "gpt2", "num_key_value_heads": 4, "head_dim": 16, "n_inner": 128},
}
_WITH_VISION = {
    "qwen3_5_vision": vision.qwen,
    "qwen3_5_moe_vision": vision.qwen,
    "gemma4": vision.gemma,
    "llama4": vision.llama,
    "ministral3": vision.mistral,
}


def build(family: str, folder: Path, seed: int = 0, **changes: Any) -> Path:
    settings = {**COMMON, **FAMILIES[family], **changes}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A long memory, or a wrong state would go unseen.
            weight.data.uniform_(-7, -4)
        if family == "gemma4" and name.endswith("q_norm.weight"):
            weight.data.fill_(0.2)  # Gemma 4 has no other scale on its attention scores.
        if name.endswith("key_layernorm.weight"):  # Equal weights would commute with RoPE.
            weight.data.uniform_(0.5, 1.5)
        if name.endswith("sinks"):  # Large enough to matter. SGLang keeps them in bfloat16.
            weight.data.copy_(torch.randn_like(weight).add(3).bfloat16())
    if family in _WITH_VISION:
        return _WITH_VISION[family](model, folder)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    _as_published(settings, folder)
    return folder


def _as_published(settings: dict[str, Any], folder: Path) -> None:
    """Transformers saves these two with other names than their makers, and SGLang, use."""
    if pattern := settings.get("hybrid_override_pattern"):
        config = json.loads((folder / "config.json").read_bytes())
        config = {name: value for name, value in config.items() if "block_type" not in name}
        config |= {"hybrid_override_pattern": pattern, "mamba_n_groups": config["n_groups"]}
        (folder / "config.json").write_text(json.dumps(config))
    if settings["model_type"] == "kimi_linear":
        weights = load_file(file := folder / "model.safetensors")
        renamed = {name.replace("block_sparse_moe", "mlp"): own for name, own in weights.items()}
        save_file(renamed, file, {"format": "pt"})


@cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def deep(family: str, layers: int) -> dict[str, Any]:
    """Return the changes to `build` that repeat the family's pattern of layers, and add experts."""
    settings = FAMILIES[family]
    changes: dict[str, Any] = {"num_hidden_layers": layers}
    patterns = (name for name in ("layer_types", "no_rope_layers") if name in settings)
    experts = {name: 32 for name in ("num_experts", "num_local_experts") if name in settings}
    dense = {name: layers for name in ("first_k_dense_replace",) if name in settings}
    if linear := settings.get("linear_attn_config"):
        odd, even = (list(range(first, layers + 1, 2)) for first in (1, 2))
        changes["linear_attn_config"] = linear | {"kda_layers": odd, "full_attn_layers": even}
    if pattern := settings.get("hybrid_override_pattern"):
        changes["hybrid_override_pattern"] = (pattern * layers)[:layers]
    return changes | experts | dense | {n: (settings[n] * layers)[:layers] for n in patterns}


def build_adapter(base: Path, folder: Path, rank: int = 8) -> tuple[Path, Path]:
    """Build a random LoRA adapter for `base`, and a checkpoint with the adapter merged in."""
    model, targets, weights = AutoModelForCausalLM.from_pretrained(base), ["q_proj", "v_proj"], {}
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in targets:
            down = torch.randn(rank, module.in_features) * 0.1
            up = torch.randn(module.out_features, rank) * 0.1
            module.weight.data += up @ down
            weights[f"base_model.model.{name}.lora_A.weight"] = down
            weights[f"base_model.model.{name}.lora_B.weight"] = up
    adapter, merged = folder / "adapter", folder / "merged"
    adapter.mkdir()
    save_file(weights, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    model.save_pretrained(merged)
    return adapter, merged
