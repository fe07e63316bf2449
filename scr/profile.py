"""Read what a model's config tells, for the server and for `scr replay`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scr.flops import FlopModel

CHECKPOINT_GRID = 64  # SGLang's, unless the model's config names another.


class _Family(NamedTuple):
    hybrid: bool = False
    images: bool = False
    chunked: bool = False
    rotates: bool = True
    grid: int = CHECKPOINT_GRID


# By `model_type`: the families of which more is proved than attention over text.
_FAMILIES = {
    "qwen3_5": _Family(hybrid=True, images=True),
    "qwen3_5_moe": _Family(hybrid=True, images=True),
    "qwen3_5_text": _Family(hybrid=True),
    "qwen3_5_moe_text": _Family(hybrid=True),
    "qwen3_next": _Family(hybrid=True),
    "nemotron_h": _Family(hybrid=True, rotates=False, grid=256),
    "granitemoehybrid": _Family(hybrid=True, rotates=False, grid=256),
    "kimi_linear": _Family(hybrid=True, rotates=False),
    "llama4_text": _Family(chunked=True),
}
_RECURRENT = re.compile("mamba|linear_attention|^conv$|^conv_L_cache$")
_NO_DECODER = re.compile("Bert|Roberta|Classification|Reward")
_REFUSED_FIELDS = {
    "index_topk": "its sparse-attention indexer",
    "compress_ratios": "its compressed or sparse attention",
    "sparse_attention_config": "its compressed or sparse attention",
    "ngram_vocab_size_ratio": "its n-gram embeddings",
    "is_encoder_decoder": "its encoder",
}


@dataclass(frozen=True, slots=True)
class Profile:
    recurrent: bool = False  # It has linear-attention layers.
    hybrid: bool = False  # They are of a kind whose state the server can continue from.
    checkpoint_grid: int = CHECKPOINT_GRID  # A hybrid's exact states lie at multiples of this.
    images: bool = False  # Its images attend causally, and differ from text only in positions.
    chunked: bool = False  # Some layers attend only within chunks at fixed positions.
    rotates: bool = True  # It has RoPE. Without, a move is a copy, which rounds nothing.
    flops: FlopModel | None = None  # `None` if the FLOP model does not cover its layers.
    # The kinds of RoPE that it uses whose frequencies change with the prompt's length.
    varying_ropes: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # What the server would not start with, as far as the file shows.

    @staticmethod
    def of(config: Mapping[str, Any]) -> "Profile":
        """Read the content of a checkpoint's `config.json`."""
        text = config.get("text_config") or config
        outer, inner = (_FAMILIES.get(c.get("model_type", ""), _Family()) for c in (config, text))
        ropes = _varying_ropes(text.get("rope_parameters") or text.get("rope_scaling") or {})
        legacy_grid = config.get("chunk_size") if inner.hybrid else None  # As Nemotron has it.
        return Profile(
            recurrent=inner.hybrid or "linear_attention" in (text.get("layer_types") or ()),
            hybrid=inner.hybrid,
            checkpoint_grid=config.get("mamba_chunk_size") or legacy_grid or inner.grid,
            images=outer.images and "image_token_id" in config,
            chunked=inner.chunked,
            rotates=inner.rotates or text.get("position_embedding_type") == "rope",
            flops=FlopModel.from_config(text),
            varying_ropes=ropes,
            refused=(*_refused(text, inner), *(f"its {kind} position embedding" for kind in ropes)),
        )


def _refused(text: Mapping[str, Any], family: _Family) -> Iterator[str]:
    """The server itself goes by SGLang's classes, which know more than the file tells."""
    given = {key for key, value in text.items() if value}
    kinds = set(text.get("layer_types") or ())
    named = any(_RECURRENT.search(name) for name in kinds or (*given, text.get("model_type", "")))
    if not family.hybrid and (named or given & {"linear_attn_config", "hybrid_override_pattern"}):
        yield "its recurrent layers"
    if "attention_chunk_size" in given and not family.chunked:
        yield "its chunked attention"
    yield from dict.fromkeys(what for key, what in _REFUSED_FIELDS.items() if key in given)
    if any(_NO_DECODER.search(name) for name in text.get("architectures") or ()):
        yield "not being a decoder that generates"


def _varying_ropes(parameters: Mapping[str, Any]) -> tuple[str, ...]:
    """A config has one set of parameters, or one for each kind of layer."""
    sets = [parameters, *(value for value in parameters.values() if isinstance(value, Mapping))]
    kinds = (each.get("rope_type", each.get("type")) for each in sets)
    return tuple(kind for kind in kinds if kind in ("dynamic", "longrope"))
