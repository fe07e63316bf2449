"""Turn chat requests into token ids as SGLang does, from a model's small files alone.

Transformers would do this too, but importing it imports torch.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from scr.config import InvalidInputError
from scr.diff import common_prefix
from scr.naming.learning import learn
from scr.naming.template import Template
from scr.profile import Profile
from scr.replay import pictures
from scr.replay.entry import Entry, Json, LogError, Notes, Prompt
from scr.replay.folding import Folding
from scr.spans import Tokens
from scr.text import well_formed

MAX_TOKENS = 1 << 21  # In one request.

# Up to a million characters. If there are more, it ends between words where it can.
_PIECE = re.compile(r"(?s).{1,1000000}\Z|.{1,1000000}(?<=\w)(?= \w)|.{1000000}")
_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_FILES += ["preprocessor_config.json", "processor_config.json"]
_MESSAGE = re.compile(
    r"(?is).{0,24}?(system|developer|user|assistant|model|tool)(?:\S*\s+|\W+)(\S.*)"
)
_MESSAGE_INSIDE = re.compile("end_header|end_of_role|message")  # Between a role and its text.
_RENDER_ERRORS = (TemplateError, TypeError, ValueError, KeyError, AttributeError)


class Renderer:
    def __init__(self, model: str, notes: Notes | None = None) -> None:
        """It tells the `notes` of text that it has had to mend."""
        folder = _folder(model)
        for name in _FILES[:3]:
            if not (folder / name).exists():
                raise InvalidInputError(f"--model: {model} has no {name}")
        try:
            config = json.loads((folder / "config.json").read_bytes())
            settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        except ValueError as error:
            raise InvalidInputError(f"--model: a config of {model} is not JSON: {error}") from None
        self.profile = Profile.of(config)
        self.context: int | None = config.get("text_config", config).get("max_position_embeddings")
        self.counter = None  # Of images, if the server would reuse them.
        if self.profile.images:
            self.counter = pictures.Counter(folder, config["image_token_id"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._specials = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {item["name"]: item["template"] for item in source}.get("default")
        if not source:
            raise InvalidInputError(f"--model: {model} has no chat template")
        self._template = _compile(source)
        self._takes_later_system = _takes_later_system(self._template)
        self._notes = notes
        self.folding = Folding(
            self._probe, lambda text: sum(map(len, self._pieces(well_formed(text))))
        )
        added = self.tokenizer.get_added_tokens_decoder().items()
        self._marks = [
            number for number, token in added if not _MESSAGE_INSIDE.search(token.content)
        ]

    @cached_property
    def template(self) -> Template:
        return learn(
            self._probe,
            lambda text: self.encode(text).tolist(),
            partial(self.tokenizer.decode, skip_special_tokens=False),
            set(self.tokenizer.get_added_tokens_decoder()),
            Template.vocabulary,
        )

    def encode(self, text: str, special: bool = False) -> Tokens:
        """Raise `ValueError` above `MAX_TOKENS`."""
        pieces = [np.empty(0, dtype=np.int64)]
        for piece in self._pieces(text, special):
            pieces.append(piece)
            _check_length(sum(map(len, pieces)))
        return np.concatenate(pieces)

    def decode(self, tokens: Tokens) -> str:
        readable = self.counter.readable(tokens) if self.counter else tokens
        return self.tokenizer.decode(readable.tolist(), False)

    def prompt(self, entry: Entry) -> Tokens:
        if "prompt" in entry.body:
            tokens = self._raw(entry, entry.body["prompt"], special=True)
            tokens = self._with_images(entry, tokens, [m for m, _ in entry.body.get("images", ())])
        else:
            tokens = self._render(entry, self.chat(entry), add_generation_prompt=True)
        if not len(tokens):
            raise LogError(entry.place, "the prompt has no tokens")
        return tokens

    def reply(self, entry: Entry, prompt: Tokens) -> Tokens:
        """Return the tokens that the model generated, as far as the log tells."""
        if not isinstance(entry.reply, dict):
            return self._raw(entry, entry.reply or [], special=False)
        messages = self.chat(entry, {"role": "assistant", **entry.reply})
        whole = self._render(entry, messages, add_generation_prompt=False)
        return whole[common_prefix(prompt, whole) :]

    def chat(self, entry: Entry, *more: Json) -> list[Json]:
        """Return the messages, with the system's in front if the template takes no others."""
        messages, between = [*entry.body["messages"], *more], entry.body.get("joins_system")
        system = [message["content"] for message in messages if message["role"] == "system"]
        if between is not None and system and not self._takes_later_system:
            rest = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": between.join(system)}, *rest]
        return self.folding.apply(messages, entry.body.get("tools"))

    def messages(self, entry: Entry, prompt: Tokens) -> tuple[list[Json], Json | None]:
        """Return the messages with the reply. Special tokens divide those of a rendered prompt."""
        if "messages" in entry.body:
            return entry.body["messages"], entry.reply if isinstance(entry.reply, dict) else None
        pieces = np.split(prompt, np.flatnonzero(np.isin(prompt, self._marks)))
        texts = map(self.decode, pieces)
        found = filter(None, map(_MESSAGE.match, texts))
        roles = {"model": "assistant"}
        return [{"role": roles.get(m[1], m[1].lower()), "content": m[2]} for m in found], None

    def _pieces(self, text: str, special: bool = False) -> Iterator[Tokens]:
        """The tokenizer's memory grows with the text that it is given at once."""
        for found in _PIECE.finditer(text):
            first = special and not found.start()
            (encoding,) = self.tokenizer.encode_batch_fast([found[0]], add_special_tokens=first)
            yield np.array(encoding.ids, dtype=np.int64)

    def _probe(self, messages: list[Json], tools: list[Json] | None) -> str | None:
        given: Json = {"messages": list(map(_plain, messages)), "tools": tools}
        given["add_generation_prompt"] = messages[-1]["role"] != "assistant"
        try:
            return self._template.render(self._specials | given)
        except _RENDER_ERRORS:
            return None

    def _encode(self, entry: Entry, text: str, special: bool = False) -> Tokens:
        if (whole := well_formed(text)) != text and self._notes:
            self._notes.add("half of a surrogate pair is counted as U+FFFD", entry.place)
        try:
            return self.encode(whole, special)
        except ValueError as error:
            raise LogError(entry.place, str(error)) from None

    def _raw(self, entry: Entry, given: Prompt, special: bool) -> Tokens:
        if isinstance(given, str):
            return self._encode(entry, given, special)
        try:
            _check_length(len(given))
            if not all(type(token) is int and 0 <= token < 1 << 31 for token in given):
                raise ValueError("they are not all token ids")
            return np.array(given, dtype=np.int64)
        except (TypeError, ValueError, OverflowError) as error:
            raise LogError(
                entry.place, f"a prompt or reply must be text or tokens: {error}"
            ) from None

    def _render(self, entry: Entry, messages: list[Any], add_generation_prompt: bool) -> Tokens:
        marks: list[str] = []
        try:
            variables = {
                **self._specials,
                **(entry.body.get("chat_template_kwargs") or {}),
                "messages": [_with_parts(_plain(message), marks) for message in messages],
                "tools": entry.body.get("tools"),
                "add_generation_prompt": add_generation_prompt,
            }
            text = self._template.render(variables)
        except _RENDER_ERRORS as error:
            raise LogError(entry.place, f"the chat template cannot render this: {error}") from None
        return self._with_images(entry, self._encode(entry, text), marks)

    def _with_images(self, entry: Entry, tokens: Tokens, marks: list[str]) -> Tokens:
        try:
            return self.counter.expand(tokens, marks) if self.counter and marks else tokens
        except ValueError as error:
            raise LogError(entry.place, f"its images cannot be counted: {error}") from None


def _check_length(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"it is over the limit of {MAX_TOKENS:,} tokens")


def _takes_later_system(template: jinja2.Template) -> bool:
    roles = ("system", "user", "system", "user")
    messages = [{"role": role, "content": f"<{number}>"} for number, role in enumerate(roles)]
    try:
        return "<2>" in template.render(messages=messages, add_generation_prompt=False)
    except (TemplateError, TypeError):
        return False


def _folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    disable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=_FILES))
    except (OSError, HfHubHTTPError, HFValidationError) as error:
        cause = str(error).splitlines()[0]
        raise InvalidInputError(f"--model: {model} is no folder or hub model: {cause}") from None


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message with the arguments of its tool calls as objects."""
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in calls]
    return plain


def _with_parts(message: Json, marks: list[str]) -> Json:
    """Return the message with its images as a chat template takes them, and add to `marks`."""
    parts = list(pictures.parts(message.get("content") or ""))
    if not (own := [part for part, is_mark in parts if is_mark]):
        return message
    marks += own
    content = [
        {"type": "image"} if mark else {"type": "text", "text": part} for part, mark in parts
    ]
    return {**message, "content": content}


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {**function, "arguments": json.loads(function["arguments"])}
    except (KeyError, TypeError, ValueError):
        return function


def _compile(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    # Transformers' tags around generated text only matter for training.
    source = source.replace("endgeneration %}", "endif %}").replace(
        "endgeneration -%}", "endif -%}"
    )
    source = source.replace(" generation %}", " if true %}").replace(
        " generation -%}", " if true -%}"
    )
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise InvalidInputError(f"--model: its chat template does not compile: {error}") from None
