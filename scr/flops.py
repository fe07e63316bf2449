"""Modelled FLOPs of a turn, counted as in "Context Language Models" (arXiv 2609.37725)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from scr.report import Report
from scr.spans import Gap, gaps_within


def linear_layers(config: Mapping[str, Any]) -> int:
    if kinds := config.get("layer_types"):
        return int(kinds.count("linear_attention"))
    layers = config["num_hidden_layers"]
    return int(layers - layers // (config.get("full_attention_interval") or 1))


@dataclass(frozen=True, slots=True)
class FlopModel:
    per_token: int  # Two per active weight of the MLPs and projections; no embeddings or head.
    per_pair: int  # Per query and key that attention compares.

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "FlopModel":
        """From a Transformers text config. MLPs are taken to be gated, and windows to be full."""
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or width // heads
        kv_heads = config.get("num_key_value_heads") or heads
        linear = linear_layers(config)

        query_sized = 3 if config.get("attn_output_gate", bool(linear)) else 2
        weights = (layers - linear) * width * head_size * (query_sized * heads + 2 * kv_heads)
        per_pair = 4 * heads * head_size
        if latent := config.get("kv_lora_rank"):  # As in a prefill, which expands the latent.
            plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
            value, query = config["v_head_dim"], config.get("q_lora_rank")
            weights = width * (latent + rotary) + heads * (latent * (plain + value) + value * width)
            weights += heads * (plain + rotary) * (query or width) + width * (query or 0)
            weights, per_pair = layers * weights, 2 * heads * (plain + rotary + value)
        if linear:
            keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
            value_heads = config["linear_num_value_heads"]
            values = value_heads * config["linear_value_head_dim"]
            weights += linear * width * (2 * keys + 3 * values + 2 * value_heads)

        dense = config.get("intermediate_size") or 4 * width
        active = dense
        if experts := config.get("num_experts_per_tok"):
            experts += config.get("n_shared_experts") or 0
            active = experts * (config.get("moe_intermediate_size") or dense)
            active += config.get("shared_expert_intermediate_size") or 0
        dense_layers = config.get("first_k_dense_replace") or 0
        weights += 3 * width * (dense_layers * dense + (layers - dense_layers) * active)
        sliding = (config.get("layer_types") or []).count("sliding_attention")
        in_windows = sliding * per_pair * (config.get("sliding_window") or 0)
        return cls(2 * weights + in_windows, (layers - linear - sliding) * per_pair)

    def of_gaps(self, gaps: Iterable[Gap]) -> float:
        return sum(
            self.per_token * (end - start) + self.per_pair * (end**2 - start**2) / 2
            for start, end in gaps
        )

    def of_turn(self, report: Report, generated: int = 0) -> float:
        end = report.prompt_tokens + generated
        return self.of_gaps(gaps_within(report.spans, report.prefix_tokens, end))

    def saved(self, report: Report) -> float:
        """What a prefix cache with the same prefix would have spent on the spans."""
        return self.of_gaps((span.target, span.end) for span in report.spans)
