"""Read what a model's config tells, for the server and for `scr replay`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scr.flops import FlopModel

CHECKPOINT_GRID = 64  # SGLang's, unless the model's config names another.


class _Family(NamedTuple):
    hybrid: bool = False
    images: bool = False


# By `model_type`: the families of which more is proved than attention over text.
_FAMILIES = {
    "qwen3_5": _Family(hybrid=True, images=True),
    "qwen3_5_moe": _Family(hybrid=True, images=True),
    "qwen3_5_text": _Family(hybrid=True),
    "qwen3_5_moe_text": _Family(hybrid=True),
    "qwen3_next": _Family(hybrid=True),
}


@dataclass(frozen=True, slots=True)
class Profile:
    recurrent: bool = False  # It has linear-attention layers.
    hybrid: bool = False  # They are of a kind whose state the server can continue from.
    checkpoint_grid: int = CHECKPOINT_GRID  # A hybrid's exact states lie at multiples of this.
    images: bool = False  # Its images attend causally, and differ from text only in positions.
    flops: FlopModel | None = None  # `None` if the FLOP model does not cover its layers.
    # The kinds of RoPE that it uses whose frequencies change with the prompt's length.
    varying_ropes: tuple[str, ...] = ()

    @staticmethod
    def of(config: Mapping[str, Any]) -> "Profile":
        """Read the content of a checkpoint's `config.json`."""
        text = config.get("text_config") or config
        outer, inner = (_FAMILIES.get(c.get("model_type", ""), _Family()) for c in (config, text))
        return Profile(
            recurrent=inner.hybrid or "linear_attention" in (text.get("layer_types") or ()),
            hybrid=inner.hybrid,
            checkpoint_grid=config.get("mamba_chunk_size") or CHECKPOINT_GRID,
            images=outer.images and "image_token_id" in config,
            flops=FlopModel.from_config(text),
            varying_ropes=_varying_ropes(text.get("rope_parameters") or {}),
        )


def _varying_ropes(parameters: Mapping[str, Any]) -> tuple[str, ...]:
    """A config has one set of parameters, or one for each kind of layer."""
    sets = [parameters, *(value for value in parameters.values() if isinstance(value, Mapping))]
    kinds = (each.get("rope_type") for each in sets)
    return tuple(kind for kind in kinds if kind in ("dynamic", "longrope"))
