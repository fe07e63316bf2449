"""Find the parts of one chat under each kind of template that is no Jinja file.

It runs in a process of its own, since importing SGLang changes Transformers.
"""

from importlib.resources import files

import numpy as np
from transformers import AutoTokenizer, MistralCommonBackend, PreTrainedTokenizerFast

from scr.config import DEFAULT_MODEL
from scr.naming.template import Outline

TEXTS = {"system": "Be kind.", "user": "Who are you?", "assistant": "A model."}
CHAT = [{"role": role, "content": TEXTS[role]} for role in (*TEXTS, "user")]


def parts_of(tokenizer, ids, name=None):
    from scr_sglang.chat_template import template_of

    template, tokens = template_of(tokenizer, name, 1 << 20), np.array(ids)
    outline = Outline(template, tokens, template.marks(tokens, 0, len(tokens)))
    return [
        {"role": role.name.lower(), "content": template.text(tokens[start:end])}
        for role, _, start, end in outline.parts(0, len(outline))
        if start < end
    ]


def mistral():
    tokenizer = MistralCommonBackend(files("mistral_common") / "data" / "tekken_240911.json")
    return parts_of(tokenizer, tokenizer.apply_chat_template(CHAT[1:])["input_ids"])


def conversation():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids, tokenizer.chat_template = tokenizer.apply_chat_template(CHAT)["input_ids"], None
    return parts_of(tokenizer, ids, "chatml")


def deepseek():
    marks = [f"<\uff5c{name}\uff5c>" for name in ("User", "Assistant", "end▁of▁sentence")]
    inner = AutoTokenizer.from_pretrained(DEFAULT_MODEL).backend_tokenizer
    inner.add_special_tokens([*marks, "<think>", "</think>"])
    user, assistant, end = marks
    text = f"Be kind.{user}Who are you?{assistant}</think>A model.{end}{user}Who are you?"
    return parts_of(PreTrainedTokenizerFast(tokenizer_object=inner), inner.encode(text).ids)


def all_parts():
    return {kind.__name__: kind() for kind in (mistral, conversation, deepseek)}
