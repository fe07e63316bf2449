"""Build tiny random draft models, and targets whose tokens they often guess."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from scrbench.tiny import COMMON, FAMILIES

ALGORITHMS = ("NEXTN", "EAGLE", "EAGLE3", "NGRAM", "ASSISTANT")
COMMON_TOKENS = (1000, 1001)


def build(
    algorithm: str,
    base: Path,
    folder: Path,
    branches: int = 1,
    llama: Path | None = None,
    bias: float = 20,
) -> tuple[Path, list[object]]:
    """Return a target made from `base`, and the flags that make the server speculate for it.

    With enough `bias`, the target answers mostly with `COMMON_TOKENS`. So does a draft, which
    shares its head, and is right half of the time. NEXTN takes a Qwen3.5, and the EAGLEs a Llama,
    or any model with a `llama` of its width for the draft. An ASSISTANT takes a Gemma 4 as it is.
    """
    torch.manual_seed(0)
    if algorithm == "ASSISTANT":
        return base, _assistant(base, folder / "assistant")
    target = Path(shutil.copytree(base, folder / "target"))
    weights, config = load_file(base / "model.safetensors"), _config(llama or base)
    head, width = weights["lm_head.weight"], config["hidden_size"]
    head[list(COMMON_TOKENS)] = torch.tensor([[bias], [-bias]]) * head[COMMON_TOKENS[0]]
    last = f"model.layers.{config.get('num_hidden_layers', 1) - 1}."
    layer = {
        name.partition(last)[2]: _like(weight)
        for name, weight in load_file((llama or base) / "model.safetensors").items()
        if last in name
    }
    flags: list[object] = ["--speculative-algorithm", algorithm]
    flags += ["--speculative-num-draft-tokens", 3 + branches]
    if algorithm == "NGRAM":
        flags += ["--speculative-ngram-max-bfs-breadth", branches]
    else:
        flags += ["--speculative-num-steps", 3, "--speculative-eagle-topk", branches]

    own = {f"layers.0.{name}": weight for name, weight in layer.items()}
    own["fc.weight"] = 0.1 * torch.randn(width, 2 * width)
    if algorithm == "NEXTN":
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        own |= {f"{name}.weight": torch.zeros(width) for name in norms}
        weights |= {f"mtp.{name}": weight for name, weight in own.items()}
    elif algorithm != "NGRAM":
        # A base of its own, so that the target's frequencies would move its keys wrongly.
        config |= {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle"]}
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
        if algorithm == "EAGLE3":
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            config["draft_vocab_size"] = None
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
            for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
                own[name] = torch.cat([own[name], _like(own[name])], dim=1)
        draft = Path(shutil.copytree(llama or base, folder / "draft"))
        save_file(own, draft / "model.safetensors")
        (draft / "config.json").write_text(json.dumps(config))
        flags += ["--speculative-draft-model-path", draft]
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target, flags


def _assistant(base: Path, draft: Path) -> list[object]:
    """Build a draft that reads its target's entries, and return the flags for it."""
    own = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    none = ("num_kv_shared_layers", "hidden_size_per_layer_input", "vocab_size_per_layer_input")
    text = {**COMMON, **FAMILIES["gemma4"], **own, **dict.fromkeys(none, 0)}
    width = _config(base)["hidden_size"]
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=width)
    AutoModelForCausalLM.from_config(config).save_pretrained(draft)
    flags = ["--speculative-algorithm", "NEXTN", "--speculative-draft-model-path", draft]
    flags += ["--speculative-num-draft-tokens", 4, "--speculative-num-steps", 3]
    return [*flags, "--speculative-eagle-topk", 1]


def _config(model: Path) -> dict[str, Any]:
    config = json.loads((model / "config.json").read_bytes())
    return dict(config.get("text_config") or config)


def _like(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone() if weight.ndim == 1 else 0.1 * torch.randn_like(weight)
