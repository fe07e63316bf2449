"""Tiny random checkpoints of real architectures, with SmolLM2's tokenizer."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scr.cli import DEFAULT_MODEL

_COMMON = {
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
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "gpt2": {"model_type": "gpt2", "num_key_value_heads": 4, "head_dim": 16, "n_inner": 128},
}


def build(family: str, folder: Path, seed: int = 0, **changes: Any) -> Path:
    settings = {**_COMMON, **FAMILIES[family], **changes}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    return folder


def build_adapter(base: Path, folder: Path, rank: int = 8) -> tuple[Path, Path]:
    """A random LoRA adapter for `base`, and a checkpoint with the adapter merged in."""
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
