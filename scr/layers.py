"""Read a model's layers from its config, whose fields each family names in its own way."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt, model_validator

Attention = Literal["full_attention", "sliding_attention", "chunked_attention"]
_LINEAR, _FULL = "linear_attention", "full_attention"
# As checkpoints have them. The single letters are those of Nemotron's pattern.
_KINDS = {"mamba": _LINEAR, "M": _LINEAR, "attention": _FULL, "*": _FULL, "-": "mlp", "E": "moe"}


def _named(*names: str | AliasPath) -> Any:
    return Field(validation_alias=AliasChoices(*names))


class Layers(BaseModel):
    """The counts of weights are those that one token meets, without norms and routers."""

    model_type: str = ""
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: PositiveInt
    num_key_value_heads: int = 0
    head_dim: int = 0
    attn_output_gate: bool | None = None
    layer_types: list[Attention | Literal["linear_attention", "mlp", "moe"]] = []
    sliding_window: int = 0
    attention_chunk_size: int = 0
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

    kda_heads: Annotated[
        int, _named(AliasPath("linear_attn_config", "num_heads"), "linear_num_heads")
    ] = 0
    kda_head_dim: Annotated[
        int, _named(AliasPath("linear_attn_config", "head_dim"), "linear_head_dim")
    ] = 0

    mamba_heads: Annotated[int, _named("mamba_num_heads", "mamba_n_heads")] = 0
    mamba_head_dim: int = 0
    mamba_expand: int = 0
    mamba_groups: Annotated[int, _named("mamba_n_groups", "n_groups")] = 0
    mamba_state: Annotated[int, _named("ssm_state_size", "mamba_d_state")] = 0

    intermediate_size: int = 0
    intermediate_size_mlp: int = 0
    experts_per_token: Annotated[int, _named("num_experts_per_tok", "num_experts_per_token")] = 0
    num_local_experts: int | None = None
    shared_experts: Annotated[int, _named("n_shared_experts", "num_shared_experts")] = 0
    moe_intermediate_size: int = 0
    moe_latent_size: int = 0
    shared_size: Annotated[
        int,
        _named(
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ),
    ] = 0
    first_k_dense_replace: int = 0
    moe_layers: list[int] = []

    @model_validator(mode="before")
    @classmethod
    def _list_the_kinds(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in config.items() if value is not None}
        names = ("layer_types", "layers_block_type", "hybrid_override_pattern")
        kinds = [_KINDS.get(kind, kind) for kind in next(filter(None, map(given.get, names)), ())]
        if not kinds and (kda := given.get("linear_attn_config", {}).get("kda_layers")):
            numbers = range(1, given.get("num_hidden_layers", 0) + 1)
            kinds = [_LINEAR if number in kda else _FULL for number in numbers]
        return ({"num_hidden_layers": len(kinds)} if kinds else {}) | given | {"layer_types": kinds}

    @property
    def linear_layers(self) -> int:
        if self.layer_types:
            return self.count(_LINEAR)
        layers = self.num_hidden_layers
        return layers - layers // (self.full_attention_interval or 1)

    @property
    def attention_layers(self) -> int:
        return self.num_hidden_layers - self.linear_layers - self.count("mlp") - self.count("moe")

    def count(self, kind: str) -> int:
        return sum(own == kind for own in self.layer_types)

    @property
    def linear_weights(self) -> int:
        """Return those of one recurrent layer: GatedDeltaNet, KDA or Mamba2. Others have 0."""
        width = self.hidden_size
        if self.linear_num_key_heads:
            keys = self.linear_num_key_heads * self.linear_key_head_dim
            values = self.linear_num_value_heads * self.linear_value_head_dim
            return width * (2 * keys + 3 * values + 2 * self.linear_num_value_heads)
        if inner := self.kda_heads * self.kda_head_dim:
            return width * (4 * inner + self.kda_heads) + 2 * self.kda_head_dim * (width + inner)
        if self.mamba_heads:
            inner = self.mamba_heads * self.mamba_head_dim or self.mamba_expand * width
            return width * (3 * inner + 2 * self.mamba_groups * self.mamba_state + self.mamba_heads)
        return 0

    @property
    def mlp_weights(self) -> int:
        """Return those of all layers."""
        width, layers = self.hidden_size, self.num_hidden_layers
        active = dense = self.intermediate_size or 4 * width
        expert = self.moe_intermediate_size or dense
        if self.model_type == "nemotron_h":  # Its MLPs are layers of their own, and have no gate.
            routed = self.experts_per_token * expert * (self.moe_latent_size or width)
            sparse = routed + width * (self.shared_size + self.moe_latent_size)
            return 2 * (self.count("mlp") * width * dense + self.count("moe") * sparse)
        dense_layers = self.first_k_dense_replace
        if self.num_local_experts == 0:  # A dense Granite has only the shared MLP.
            active = self.shared_size or dense
        elif self.experts_per_token:
            active = (self.experts_per_token + self.shared_experts) * expert + self.shared_size
        if self.model_type == "llama4_text":
            active, dense = active + expert, self.intermediate_size_mlp
            dense_layers = layers - len(self.moe_layers) if self.moe_layers else 0
        return 3 * width * (dense_layers * dense + (layers - dense_layers) * active)
