"""Make coding agents that only append, from the shapes of sessions and words of one token each."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError
from tokenizers import Tokenizer

from scr.config import InvalidInputError
from scr.editing.dialects import Json
from scrbench import shapes

# Like Qwen3's, it shows reasoning only until a user speaks again.
_TEMPLATE = """
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}
    {%- if m.role == "user" %}{% set ns.asked = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" }}
    {%- if m.reasoning_content and loop.index0 > ns.asked %}
        {{- "<think>" ~ m.reasoning_content ~ "</think>" }}
    {%- endif %}
    {{- m.content or "" }}
    {%- for call in m.tool_calls or [] %}{{ "<tool_call>" ~ call.function.name }}{% endfor %}
    {{- "<|im_end|>" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt else "" }}"""
_MARKERS = ["<think>", "</think>", "<tool_call>"]

Message = tuple[Literal["user", "assistant", "tool"], NonNegativeInt, NonNegativeInt]


class Shape(BaseModel):
    """A session has, for each message, its role and its tokens of content and of reasoning."""

    messages: list[Message]

    @property
    def tokens(self) -> int:
        return sum(content + reasoning for _, content, reasoning in self.messages)

    def scaled(self, scale: float) -> "Shape":
        sized = [(role, round(a * scale), round(b * scale)) for role, a, b in self.messages]
        return Shape(messages=sized)


def read_shapes(path: Path) -> list[Shape]:
    found = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        try:
            found += [Shape.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InvalidInputError(f"{path}, line {number}: {where} {first['msg']}") from None
    roles = [[role for role, *_ in shape.messages] for shape in found]
    if not roles or any(own[:1] != ["user"] or "assistant" not in own for own in roles):
        raise InvalidInputError(f"{path}: each session must start with a user, and have a reply")
    return found


def modelled_shapes() -> list[Shape]:
    """Return three seeded sessions whose means are near those of real Claude Code and pi ones."""
    pick, found = random.Random(0), []
    for replies in (70, 125, 210):
        messages: list[Message] = [("user", 500, 0)]
        for _ in range(replies):
            reasoning = round(pick.lognormvariate(4.7, 1)) if pick.random() < 0.15 else 0
            messages.append(("assistant", round(pick.lognormvariate(4.7, 0.9)), reasoning))
            result: Message = ("tool", min(round(pick.lognormvariate(5.2, 1.6)), 14_000), 0)
            messages.append(("user", 40, 0) if pick.random() < 0.1 else result)
        found.append(Shape(messages=messages))
    return found


def write_model(shape: str, folder: Path, vocabulary: int | None = None) -> Path:
    """Write a model without weights, whose chat template shows tools and reasoning."""
    shapes.write(shape, folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    source = json.loads((folder / "tokenizer.json").read_bytes())
    if vocabulary:
        bpe, config = source["model"], json.loads((folder / "config.json").read_bytes())
        bpe["vocab"] = {
            word: n for word, n in bpe["vocab"].items() if n < vocabulary - len(_MARKERS)
        }
        bpe["merges"] = [
            own for own in bpe["merges"] if {*own, "".join(own)} <= bpe["vocab"].keys()
        ]
        (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
    tokenizer = Tokenizer.from_str(json.dumps(source))
    tokenizer.add_special_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Words:
    """Any text of these words has a token for each. They are drawn by Zipf's law."""

    def __init__(self, model: Path) -> None:
        vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
        whole = {n: word[1:] for word, n in vocabulary.items() if word[0] == "\u0120"}
        ids = sorted(n for n, word in whole.items() if word.isascii() and word.isalpha())
        self._words = [f" {whole[n]}" for n in ids]
        self._weights = list(accumulate(1 / rank for rank in range(1, len(ids) + 1)))
        self.ids = ids

    def text(self, pick: random.Random, tokens: int) -> str:
        return "".join(pick.choices(self._words, cum_weights=self._weights, k=tokens))


@dataclass
class Agent:
    shape: Shape
    words: Words
    name: str

    def __post_init__(self) -> None:
        self._pick = random.Random(self.name)
        self.messages: list[Json] = [{"role": "system", "content": "You are a coding agent."}]

    def text(self, tokens: int) -> str:
        return self.words.text(self._pick, tokens)

    def steering(self, tokens: int) -> Json:
        """Return the fields under which a model without weights replies in words, each once."""
        ids = self._pick.sample(self.words.ids, min(tokens, len(self.words.ids)))
        bias = {str(token): 100 - place / len(ids) for place, token in enumerate(ids)}
        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}
        return {"logit_bias": bias, "frequency_penalty": 2, **greedy}

    def requests(self) -> Iterator[int]:
        """Yield the length of each reply that is due. `replied` must follow each."""
        unanswered: list[str] = []
        for index, (role, content, reasoning) in enumerate(self.shape.messages):
            if role == "assistant":
                later: Sequence[Message] = self.shape.messages[index + 1 :]
                results = len(list(takewhile(lambda message: message[0] == "tool", later)))
                unanswered = [f"call_{index}_{number}" for number in range(results)]
                self._due = reasoning, unanswered[:]
                yield max(content + reasoning, 1)
            else:
                call = {"tool_call_id": unanswered.pop(0)} if role == "tool" and unanswered else {}
                self.messages.append({"role": role, "content": self.text(content), **call})

    def log(self) -> Iterator[Json]:
        """Yield the whole session as `scr replay` reads it."""
        for length in self.requests():
            body = {"session_id": self.name, "messages": self.messages[:]}
            reply = self.replied(self.text(length))
            yield {"body": body, "response": {"choices": [{"message": reply}]}}

    def replied(self, text: str) -> Json:
        """Append the reply, whose first words count as its reasoning."""
        reasoning, calls = self._due
        words = [f" {word}" for word in text.split()]
        function = {"name": "bash", "arguments": "{}"}
        message = {
            "role": "assistant",
            "content": "".join(words[reasoning:]),
            "reasoning_content": "".join(words[:reasoning]),
            "tool_calls": [{"id": id, "type": "function", "function": function} for id in calls],
        }
        self.messages.append(message)
        return message
