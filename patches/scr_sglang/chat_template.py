"""Learn the markers of the chat template that this server renders its prompts with."""

import copy
import re
from functools import partial
from types import SimpleNamespace
from typing import Any

from sglang.srt.entrypoints.openai import encoding_dsv32
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.parser.conversation import generate_chat_conv
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context

from scr.naming.learning import Json, learn
from scr.naming.template import Template

_DEEPSEEK_USER = "<\uff5cUser\uff5c>"


def learn_template(scheduler: Any) -> Template:
    """The HTTP process chooses a template, so the scheduler repeats that choice."""
    config, flags = scheduler.model_config, get_context().resolved_server_args_dict()
    if scheduler.tokenizer is None:
        return Template(vocabulary=config.vocab_size)
    tokenizer, manager = copy.copy(scheduler.tokenizer), TemplateManager()
    processor = getattr(scheduler, "processor", None)
    owner = SimpleNamespace(tokenizer=tokenizer, processor=processor, model_config=config)
    manager.load_chat_template(owner, flags["chat_template"], flags["model_path"])
    return template_of(tokenizer, manager.chat_template_name, config.vocab_size)


def template_of(tokenizer: Any, name: str | None, vocabulary: int) -> Template:
    """`name` is that of one of SGLang's conversation templates, if the server uses one."""
    decode = partial(
        tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    # Mistral's tokenizers list only special tokens, and tiktoken's list none.
    added = {*getattr(tokenizer, "all_special_ids", ())}
    added.update(getattr(tokenizer, "get_added_vocab", dict)().values())
    ids = {decode([token]): token for token in sorted(added)}
    vocabulary = min(max([tokenizer.vocab_size - 1, *added]) + 1, vocabulary)
    render = partial(_render, tokenizer, name, _DEEPSEEK_USER in ids)
    return learn(render, partial(_encode, tokenizer, ids), decode, added, vocabulary)


def _encode(tokenizer: Any, added: dict[str, int], text: str) -> list[int]:
    """Mistral's tokenizers never make a special token from text, so those are put in here."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    whole, present = list(encode(text)), [each for each in added if each.strip() and each in text]
    if not present or any(added[each] in whole for each in present):
        return whole
    pieces = filter(None, re.split(f"({'|'.join(map(re.escape, present))})", text))
    return [
        token for each in pieces for token in ([added[each]] if each in added else encode(each))
    ]


def _render(
    tokenizer: Any, name: str | None, deepseek: bool, messages: list[Json], tools: list[Json] | None
) -> str | None:
    try:
        if name is not None:
            request = ChatCompletionRequest(model="default", messages=messages)
            return str(generate_chat_conv(request, name).get_prompt())
        if deepseek and tokenizer.chat_template is None:
            return str(encoding_dsv32.encode_messages(messages, thinking_mode="thinking"))
        answered = messages[-1]["role"] == "assistant"
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": not answered}
        return str(tokenizer.apply_chat_template(copy.deepcopy(messages), **options))
    except Exception:  # noqa: BLE001  A model's own code refuses some chats, with errors of its own.
        return None
