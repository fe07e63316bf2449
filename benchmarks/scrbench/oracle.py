"""Compute what the server should answer, from Transformers alone.

The oracle takes only the reported spans from the server. It splices them one after another,
with a forward pass for each gap, and moves keys with Transformers' own rotary code.
"""

import copy
import inspect
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
)

from scr.report import Report
from scr.spans import Span
from scrbench.client import Reply
from scrbench.sight import Sight

# On a logprob. GPU kernels take no float32, and the others round by about this much.
TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "fp8_e4m3": 5e-2}
_NO_ENTRIES = ("linear_attention", "mlp", "moe")

# By attention layer: its two cached tensors, each [1, heads, tokens, size].
Entries = dict[int, tuple[torch.Tensor, torch.Tensor]]
State = dict[int, Any]  # By linear-attention layer: Transformers' cache of it.


@dataclass(frozen=True, slots=True)
class Transcript:
    """A transcript has a prompt, its reply, their entries, and the reply's logprobs."""

    tokens: list[int]
    entries: Entries
    logprobs: torch.Tensor  # [reply tokens, vocabulary]
    # A hybrid's state after the prompt, and after the reply with and without its last token.
    states: dict[str, list[State]]
    exact_len: int  # Where its first span starts, or all of it.
    spliced: tuple[int, State]  # Where its last span ends, and a hybrid's state there.


class Oracle:
    decoding_window: int | None = None  # If a reply's tokens read another window than a prompt's.

    def __init__(self, model: str | Path, device: str = "cpu") -> None:
        sees = hasattr(AutoConfig.from_pretrained(model), "vision_config")
        kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=torch.float32)
        self.model.eval().to(device)
        rotary = getattr(self.model.get_decoder(), "rotary_emb", None)
        self._sight = (
            Sight(self.model, model) if sees and hasattr(rotary, "mrope_section") else None
        )
        self._config = self.model.config.get_text_config()
        self._kinds = getattr(self._config, "layer_types", None) or []
        self.linear_layers = [i for i, kind in enumerate(self._kinds) if kind == "linear_attention"]
        self._without_entries = [i for i, kind in enumerate(self._kinds) if kind in _NO_ENTRIES]
        # For latent attention, Transformers caches the rotary part second.
        self._rotary_part = int(hasattr(self._config, "kv_lora_rank"))

    @torch.no_grad()
    def run(
        self,
        prompt: Sequence[int],
        reply: Sequence[int],
        spans: Sequence[Span] = (),
        source: Transcript | None = None,
        rotate: bool = True,
        state: State | None = None,
        withheld: int = 0,
    ) -> Transcript:
        """`state` takes the place of a hybrid's own from the first span on.

        The prompt's snapshot has not seen its last `withheld` tokens.
        """
        tokens, done = [*prompt, *reply], 0
        cache = self._new_cache()
        positions = self._positions(tokens)
        for span in spans:
            assert source is not None
            old = self._positions(source.tokens)[..., span.source : span.source_end]
            self._forward(tokens, done, span.target, cache, 1)
            for layer, entries in source.entries.items():
                parts = [tensor[:, :, span.source : span.source_end] for tensor in entries]
                if rotate and layer in self.rotating_layers:
                    turned = self._rotary_part
                    parts[turned] = self._move(
                        parts[turned], old, positions[..., span.target : span.end], layer
                    )
                cache.update(*parts, layer)
            if state is not None and span is spans[0]:
                for layer in self.linear_layers:
                    cache.layers[layer] = copy.deepcopy(state[layer])
            done = span.end

        spliced = done, self._state(cache)
        stops = [len(prompt) - withheld, max(len(tokens) - 1, len(prompt))]
        if not (self.linear_layers or self.decoding_window):
            stops = []
        logits, states = [], []
        for stop in [*stops, len(tokens)]:
            keep = stop - max(done, len(prompt) - 1)
            with self._decoding() if done >= len(prompt) else nullcontext():
                logits += self._forward(tokens, done, stop, cache, keep)
            states.append(self._state(cache))
            done = stop
        return Transcript(
            tokens,
            self._entries(cache),
            torch.stack(logits)[:-1].log_softmax(-1).cpu(),
            {"prompt": states[:1], "reply": states[:0:-1]},
            spans[0].target if spans else len(tokens),
            spliced,
        )

    @cached_property
    @torch.no_grad()
    def rotating_layers(self) -> set[int]:
        """Return the layers with RoPE, in which a lone token's key depends on its position."""
        keys = []
        for position in (0, 100):
            cache, given = self._new_cache(), torch.tensor([[position]], device=self.model.device)
            self.model(torch.full_like(given, 1000), position_ids=given, past_key_values=cache)
            keys.append({n: both[self._rotary_part] for n, both in self._entries(cache).items()})
        return {n for n, key in keys[0].items() if (key - keys[1][n]).norm() > 1e-3 * key.norm()}

    def exact_error(self, prompt: Sequence[int], reply: Reply) -> float:
        return max(token_errors(self.run(prompt, reply.tokens), reply))

    def states(self, source: Transcript, report: Report) -> list[State]:
        """Return the states of the source that the report may mean."""
        position, (start, state) = report.state_tokens, source.spliced
        if position is None:
            return source.states[report.state] if report.state else [{}]
        if position <= source.exact_len:
            return self.run(source.tokens[:position], []).states["prompt"]
        if not start < position <= len(source.tokens):  # Only another turn can have stopped there.
            return []
        rest = self.run(source.tokens[:position], [], [Span(0, 0, start)], source, False, state)
        return rest.states["prompt"]

    def _new_cache(self) -> Any:
        """Without a config, a sliding-window layer keeps all its entries too."""
        return DynamicCache(config=self._config if self.linear_layers else None)

    def _entries(self, cache: Any) -> Entries:
        layers = (item for item in enumerate(cache.layers) if item[0] not in self._without_entries)
        return {index: (layer.keys, layer.values) for index, layer in layers}

    def _decoding(self) -> AbstractContextManager[object]:
        if self.decoding_window is None:
            return nullcontext()
        return patch.object(self._config, "sliding_window", self.decoding_window)

    def _state(self, cache: Any) -> State:
        return {layer: copy.deepcopy(cache.layers[layer]) for layer in self.linear_layers}

    def _forward(self, tokens: list[int], start: int, end: int, cache: Any, keep: int) -> list[Any]:
        if start == end:
            return []
        given = {"input_ids": torch.tensor([tokens[start:end]], device=self.model.device)}
        if self._sight:
            given = {"inputs_embeds": self._sight.inputs(tokens)[0][:, start:end]}
        given["position_ids"] = self._positions(tokens)[..., start:end]
        output = self.model(**given, past_key_values=cache, logits_to_keep=keep)
        return list(output.logits[0][:keep])

    def _positions(self, tokens: list[int]) -> torch.Tensor:
        if self._sight:
            return self._sight.inputs(tokens)[1]
        return torch.arange(len(tokens), device=self.model.device)[None]

    def _move(
        self, keys: torch.Tensor, old: torch.Tensor, new: torch.Tensor, layer: int
    ) -> torch.Tensor:
        """Undo the rotation of the source positions, and apply that of the target's."""
        code = sys.modules[type(self.model.get_decoder()).__module__]
        decoder = self.model.get_decoder()
        rotary = getattr(decoder, "model", decoder).rotary_emb
        if hasattr(code, "apply_rotary_emb"):  # Llama 4 multiplies by complex numbers.
            turn, keys = rotary(keys, new) / rotary(keys, old), keys.transpose(1, 2)
            return torch.as_tensor(code.apply_rotary_emb(keys, keys, turn)[1]).transpose(1, 2)
        apply = code.apply_rotary_pos_emb
        per_kind = "layer_type" in inspect.signature(rotary.forward).parameters

        def angles(positions: torch.Tensor) -> Any:
            if hasattr(rotary, "mrope_section"):
                positions = positions.expand(3, 1, -1)
            return rotary(keys, positions, *([self._kinds[layer]] if per_kind else []))

        def rotate(x: torch.Tensor, *turn: torch.Tensor) -> Any:
            alone = "x" in inspect.signature(apply).parameters
            return apply(x, *turn) if alone else apply(x, x, *turn)[1]

        cos, sin = angles(old)
        scale = cos**2 + sin**2
        return rotate(rotate(keys, cos / scale, -sin / scale), *angles(new))


def token_errors(expected: Transcript, reply: Reply) -> list[float]:
    """Return each token's largest logprob error, or without logprobs its distance from greedy."""
    tops = reply.meta.get("output_top_logprobs")
    if not tops:
        pairs = zip(expected.logprobs, reply.tokens, strict=True)
        return [float(row.max() - row[token]) for row, token in pairs]
    return [
        max(abs(float(row[token]) - logprob) for logprob, token, _ in top)
        for row, top in zip(expected.logprobs, tops, strict=True)
    ]


@dataclass(slots=True)
class SessionOracle:
    """It follows one session.

    A span that none of the session's own requests explains is an error.
    """

    oracle: Oracle
    tolerance: float = 1e-3
    memory: int = 128
    history: list[Transcript] = field(default_factory=list)

    def error(self, prompt: Sequence[int], reply: Reply, one_of_many: bool = False) -> float:
        """Return how far `reply` is from the oracle, given the newest earlier request that fits."""
        spans = reply.report.spans
        sources = [t for t in reversed(self.history) if _holds(t, prompt, spans)]
        # A retracted request whose entries were evicted goes on from an exact prefill.
        retracted = spans and reply.meta.get("num_retractions")
        exact = self.oracle.run(prompt, reply.tokens) if retracted else None
        best = float("inf")
        # The server may or may not have fed a reply's last token before it kept the state.
        starts: Iterable[tuple[Transcript | None, State | None]] = (
            (source, state)
            for source in sources
            for state in self.oracle.states(source, reply.report)
        )
        for source, state in starts if spans else [(None, None)]:
            hybrid: dict[str, Any] = {"state": state, "withheld": int(one_of_many)}
            expected = self.oracle.run(prompt, reply.tokens, spans, source, **hybrid)
            errors = token_errors(expected, reply)
            if exact is not None:
                after = token_errors(exact, reply)
                cuts = range(len(errors) + 1)
                errors = [min(max(errors[:cut] + after[cut:]) for cut in cuts)]
            best = min(best, max(errors))
            if max(errors) <= self.tolerance:
                self.history = [*self.history[-self.memory :], *filter(None, [exact]), expected]
                # Greedy tokens alone do not tell which of several sources it was.
                if reply.meta.get("output_top_logprobs"):
                    break
        return best


def _holds(source: Transcript, prompt: Sequence[int], spans: Sequence[Span]) -> bool:
    return all(
        source.tokens[span.source : span.source_end] == list(prompt[span.target : span.end])
        for span in spans
    )
