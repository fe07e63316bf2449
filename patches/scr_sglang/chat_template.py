"""Learn the markers of the chat template that this server renders its prompts with."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from sglang.srt.entrypoints.openai import encoding_dsv32
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.parser.conversation import generate_chat_conv
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context

from scr.edits.learning import Json, learn
from scr.edits.template import Template


def learn_template(scheduler: Any) -> Template:
    """The HTTP process chooses a template, so the scheduler repeats that choice."""
    config, flags = scheduler.model_config, get_context().resolved_server_args_dict()
    if scheduler.tokenizer is None:
        return Template(vocabulary=config.vocab_size)
    tokenizer, manager = copy.copy(scheduler.tokenizer), TemplateManager()
    processor = getattr(scheduler, "processor", None)
    owner = SimpleNamespace(tokenizer=tokenizer, processor=processor, model_config=config)
    manager.load_chat_template(owner, flags["chat_template"], flags["model_path"])
    added = set(getattr(tokenizer, "added_tokens_decoder", ()))  # A tiktoken file has none.
    return learn(
        partial(_render, tokenizer, manager.chat_template_name),
        partial(tokenizer.encode, add_special_tokens=False),
        partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False),
        added,
        min(max([tokenizer.vocab_size - 1, *added]) + 1, config.vocab_size),
    )


def _render(
    tokenizer: Any, name: str | None, messages: list[Json], tools: list[Json] | None
) -> str | None:
    try:
        if name is not None:
            request = ChatCompletionRequest(model="default", messages=messages)
            return str(generate_chat_conv(request, name).get_prompt())
        if tokenizer.chat_template is None and "<\uff5cUser\uff5c>" in tokenizer.get_added_vocab():
            return str(encoding_dsv32.encode_messages(messages, thinking_mode="thinking"))
        answered = messages[-1]["role"] == "assistant"
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": not answered}
        return str(tokenizer.apply_chat_template(messages, **options))
    except (TemplateError, TypeError, ValueError, LookupError, encoding_dsv32.DS32EncodingError):
        return None  # Most templates refuse some of the chats, such as those with tools.
