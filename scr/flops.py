"""Model a request's FLOPs, counted as in "Context Language Models" (arXiv 2609.37725)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from scr.layers import Layers
from scr.report import Report
from scr.spans import Gap, gaps_within


@dataclass(frozen=True, slots=True)
class FlopModel:
    per_token: int  # Two per active weight of the MLPs and projections; no embeddings or head.
    per_pair: int  # Per query and key that attention compares.
    least_queries: int = 64  # On a GPU, reading the prefix takes as long as attending with so many.
    # Under latent attention, a pass with spans takes the absorbed path. Others expand the prefix.
    absorbed_extra: int = 0  # Per pair.
    per_expansion: int = 0  # Per token of the prefix.
    expands_from: int = 8192  # After a shorter prefix, most backends take the absorbed path anyway.

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "FlopModel | None":
        """Read a Transformers text config, or return `None` if it describes other layers.

        Windows are taken to be full, and chunks half full.
        """
        try:
            shape = Layers.model_validate(config)
        except ValidationError:
            return None
        linear, layers = shape.linear_layers, shape.attention_layers
        if not shape.linear_weights if linear else any("mamba" in name for name in config):
            return None

        width, heads = shape.hidden_size, shape.num_attention_heads
        head_size, kv_heads = shape.head_dim or width // heads, shape.num_key_value_heads or heads
        gated = shape.attn_output_gate
        gated = bool(linear and shape.linear_num_key_heads) if gated is None else gated
        weights = layers * width * head_size * ((2 + gated) * heads + 2 * kv_heads)
        per_pair, absorbed_extra, per_expansion = 4 * heads * head_size, 0, 0
        if latent := shape.kv_lora_rank:  # As in a prefill, which expands the latent.
            plain, rotary = shape.qk_nope_head_dim, shape.qk_rope_head_dim
            value, query = shape.v_head_dim, shape.q_lora_rank
            weights = width * (latent + rotary) + heads * (latent * (plain + value) + value * width)
            weights += heads * (plain + rotary) * (query or width) + width * query
            weights, per_pair = layers * weights, 2 * heads * (plain + rotary + value)
            absorbed_extra = layers * (2 * heads * (2 * latent + rotary) - per_pair)
            per_expansion = layers * 2 * heads * latent * (plain + value)
        weights += linear * shape.linear_weights + shape.mlp_weights
        sliding, chunked = shape.count("sliding_attention"), shape.count("chunked_attention")
        seen = sliding * shape.sliding_window + chunked * shape.attention_chunk_size // 2
        in_windows, per_pair = seen * per_pair, per_pair * (layers - sliding - chunked)
        return cls(
            2 * weights + in_windows,
            per_pair,
            absorbed_extra=absorbed_extra,
            per_expansion=per_expansion,
        )

    def of_gaps(self, gaps: Iterable[Gap]) -> float:
        return sum(
            self.per_token * (end - start) + self.per_pair * (end**2 - start**2) / 2
            for start, end in gaps
        )

    def of_turn(self, report: Report, generated: int = 0) -> float:
        end = report.prompt_tokens + generated
        return self.of_gaps(gaps_within(report.spans, report.prefix_tokens, end))

    def saved(self, report: Report) -> float:
        """Return what stock SGLang would have spent on the prompt, less what was spent."""
        stock_prefix = report.prefix_tokens + report.reused_tokens - report.saving
        return self.of_gaps([(stock_prefix, report.prompt_tokens)]) - self.of_turn(report)
