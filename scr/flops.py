"""Model a request's FLOPs, counted as in "Context Language Models" (arXiv 2609.37725)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from scr.report import Report
from scr.spans import Gap, gaps_within


class _Shape(BaseModel):
    """These are the fields of a Transformers text config that the FLOP model reads."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: PositiveInt
    num_key_value_heads: int = 0
    head_dim: int = 0
    attn_output_gate: bool | None = None
    layer_types: list[Literal["full_attention", "sliding_attention", "linear_attention"]] = []
    sliding_window: int = 0
    full_attention_interval: int = 0

    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    qk_nope_head_dim: int = 0
    qk_rope_head_dim: int = 0
    v_head_dim: int = 0

    linear_num_key_heads: int = 0
    linear_key_head_dim: int = 0
    linear_num_value_heads: int = 0
    linear_value_head_dim: int = 0

    intermediate_size: int = 0
    num_experts_per_tok: int = 0
    n_shared_experts: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    first_k_dense_replace: int = 0

    @property
    def linear_layers(self) -> int:
        if self.layer_types:
            return self.layer_types.count("linear_attention")
        layers = self.num_hidden_layers
        return layers - layers // (self.full_attention_interval or 1)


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

        MLPs are taken to be gated, and windows to be full.
        """
        given = {name: value for name, value in config.items() if value is not None}
        try:
            shape = _Shape.model_validate(given)
        except ValidationError:
            return None
        linear = shape.linear_layers
        if any("mamba" in name for name in given) or (linear and not shape.linear_num_key_heads):
            return None

        width, layers, heads = shape.hidden_size, shape.num_hidden_layers, shape.num_attention_heads
        head_size, kv_heads = shape.head_dim or width // heads, shape.num_key_value_heads or heads
        gated = bool(linear) if shape.attn_output_gate is None else shape.attn_output_gate
        weights = (layers - linear) * width * head_size * ((2 + gated) * heads + 2 * kv_heads)
        per_pair, absorbed_extra, per_expansion = 4 * heads * head_size, 0, 0
        if latent := shape.kv_lora_rank:  # As in a prefill, which expands the latent.
            plain, rotary = shape.qk_nope_head_dim, shape.qk_rope_head_dim
            value, query = shape.v_head_dim, shape.q_lora_rank
            weights = width * (latent + rotary) + heads * (latent * (plain + value) + value * width)
            weights += heads * (plain + rotary) * (query or width) + width * query
            weights, per_pair = layers * weights, 2 * heads * (plain + rotary + value)
            absorbed_extra = layers * (2 * heads * (2 * latent + rotary) - per_pair)
            per_expansion = layers * 2 * heads * latent * (plain + value)
        keys = shape.linear_num_key_heads * shape.linear_key_head_dim
        values = shape.linear_num_value_heads * shape.linear_value_head_dim
        weights += linear * width * (2 * keys + 3 * values + 2 * shape.linear_num_value_heads)

        active = dense = shape.intermediate_size or 4 * width
        if shape.num_experts_per_tok:
            experts = shape.num_experts_per_tok + shape.n_shared_experts
            active = experts * (shape.moe_intermediate_size or dense)
            active += shape.shared_expert_intermediate_size
        dense_layers = shape.first_k_dense_replace
        weights += 3 * width * (dense_layers * dense + (layers - dense_layers) * active)
        sliding = shape.layer_types.count("sliding_attention")
        in_windows = sliding * per_pair * shape.sliding_window
        per_pair *= layers - linear - sliding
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
