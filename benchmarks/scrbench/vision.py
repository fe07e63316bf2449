"""Give a tiny text model an image encoder, a processor and the special tokens that they need."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from scr.config import DEFAULT_MODEL

_FIRST_MARK = 10  # SmolLM2 has seven special tokens from here on that no chat uses.
_QWEN_MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_MARKS = {
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
_MISTRAL_MARKS = {
    "image_token": "[IMG]",
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
}
_LLAMA_MARKS = {
    "image_token": "<|patch|>",
    "boi_token": "<|image_start|>",
    "eoi_token": "<|image_end|>",
    "fake_image_token": "<|image|>",
}
_QWEN_TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}
{%- if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>
{%- elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>
{%- else %}{{ part.text }}{% endif %}
{%- endfor %}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def qwen(text: Any, folder: Path) -> Path:
    """Build Qwen3.5 and 3.6 as they ship, with a token for every 32 by 32 pixels."""
    encoder: dict[str, Any] = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
    }
    encoder |= {"out_hidden_size": text.config.hidden_size, "deepstack_visual_indexes": []}
    kind = text.config.model_type.removesuffix("_text")
    _save(kind, text, {**encoder, "initializer_range": 0.1}, _QWEN_MARKS, folder)
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    pixels = {"size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096}}
    for file, key, name in (
        ("preprocessor_config.json", "image_processor_type", "Qwen2VLImageProcessor"),
        ("video_preprocessor_config.json", "video_processor_type", "Qwen3VLVideoProcessor"),
    ):
        settings = {key: name, "processor_class": "Qwen3VLProcessor", **patches, **pixels}
        (folder / file).write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_QWEN_TEMPLATE)
    return folder


def gemma(text: Any, folder: Path) -> Path:
    """Build Gemma 4 in the only form in which SGLang reads it."""
    encoder = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    _save("gemma4", text, encoder, _GEMMA_MARKS, folder)
    parts = {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    settings = {"processor_class": "Gemma4Processor", **parts}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def mistral(text: Any, folder: Path) -> Path:
    """Build Devstral Small 2 as it ships, with Pixtral's encoder."""
    encoder = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    encoder |= {"num_attention_heads": 2, "patch_size": 14, "image_size": 112}
    _save("mistral3", text, encoder, _MISTRAL_MARKS, folder)
    settings = {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2}
    images = {"image_processor": {"image_processor_type": "PixtralImageProcessor"}}
    (folder / "processor_config.json").write_text(json.dumps(settings | images))
    return folder


def llama(text: Any, folder: Path) -> Path:
    """Build Llama 4 as it ships."""
    encoder = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 128}
    encoder |= {"num_attention_heads": 2, "patch_size": 14, "image_size": 56}
    encoder |= dict.fromkeys(("vision_output_dim", "projector_input_dim"), 64)
    _save("llama4", text, {**encoder, "projector_output_dim": 64}, _LLAMA_MARKS, folder)
    tiles = {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 56, "width": 56}}
    settings = {"processor_class": "Llama4Processor", "image_processor": tiles}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def _save(
    kind: str, text: Any, encoder: Mapping[str, Any], marks: Mapping[str, str], folder: Path
) -> None:
    ids = {f"{name}_id": number for number, name in enumerate(marks, _FIRST_MARK)}
    if kind == "llama4":
        ids = {name.replace("_id", "_index"): number for name, number in ids.items()}
    parts = {"text_config": text.config.to_dict(), "vision_config": dict(encoder)}
    parts["tie_word_embeddings"] = text.config.tie_word_embeddings
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **parts, **ids))
    if kind == "llama4":
        model.language_model.load_state_dict(text.state_dict())
    else:
        model.model.language_model.load_state_dict(text.model.state_dict())
        model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)
    unused = tokenizer.convert_ids_to_tokens(list(ids.values()))
    for name, more in (("tokenizer.json", {}), ("tokenizer_config.json", marks)):
        content = (folder / name).read_text()
        for old, new in zip(unused, marks.values(), strict=True):
            content = content.replace(f'"{old}"', f'"{new}"')
        (folder / name).write_text(json.dumps({**json.loads(content), **more}))
