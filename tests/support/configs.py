"""Have SGLang read models' configs, and tell how the plugin refuses them."""

import json
import tempfile
from pathlib import Path

from sglang.srt.configs.model_config import ModelConfig

from scr_sglang.support import UnsupportedError, models, refusal

FLAGS = {
    "is_embedding": False,
    "disable_hybrid_swa_memory": False,
    "prefill_attention_backend": None,
    "attention_backend": "flex_attention",
    "mamba_radix_cache_strategy": "novel",
    "chunked_prefill_size": -1,
    "speculative_algorithm": "NGRAM",
    "speculative_eagle_topk": 1,
}


def refusals(configs, flags=None):
    found = {}
    for kind, fields in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps({"model_type": kind, **fields}))
            try:
                refusal.refuse(models.in_config(ModelConfig(folder), FLAGS | (flags or {})))
            except UnsupportedError as error:
                found[kind] = str(error)
    return found
