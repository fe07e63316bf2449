"""What the server should answer, from Transformers alone.

The oracle takes only the reported spans from the server. It splices them one after another,
with a forward pass for each gap, and moves keys with Transformers' own rotary code.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from scr.spans import Span
from scrbench.client import Reply

Entries = list[tuple[torch.Tensor, torch.Tensor]]  # Per layer: [1, heads, tokens, size], twice.


@dataclass(frozen=True, slots=True)
class Transcript:
    """A prompt and its reply, their entries, and the logprobs from which the reply was drawn."""

    tokens: list[int]
    entries: Entries
    logprobs: torch.Tensor  # [reply tokens, vocabulary]


class Oracle:
    def __init__(self, model: str | Path) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.no_grad()
    def run(
        self,
        prompt: Sequence[int],
        reply: Sequence[int],
        spans: Sequence[Span] = (),
        source: Transcript | None = None,
    ) -> Transcript:
        tokens, cache, done = [*prompt, *reply], DynamicCache(), 0
        for span in spans:
            assert source is not None
            if done < span.target:
                self._forward(tokens, done, span.target, cache, 1)
            for layer, (keys, values) in enumerate(source.entries):
                part = slice(span.source, span.source_end)
                cache.update(self._move(keys[:, :, part], span, layer), values[:, :, part], layer)
            done = span.end
        logits = self._forward(tokens, done, len(tokens), cache, len(reply) + 1)
        entries = [(layer.keys, layer.values) for layer in cache.layers]
        return Transcript(tokens, entries, logits[:-1].log_softmax(-1))

    def exact_error(self, prompt: Sequence[int], reply: Reply) -> float:
        return max(token_errors(self.run(prompt, reply.tokens), reply))

    def _forward(self, tokens: list[int], start: int, end: int, cache: Any, keep: int) -> Any:
        ids, positions = torch.tensor([tokens[start:end]]), torch.arange(start, end)[None]
        output = self.model(ids, position_ids=positions, past_key_values=cache, logits_to_keep=keep)
        return output.logits[0]

    def _move(self, keys: torch.Tensor, span: Span, layer: int) -> torch.Tensor:
        """Undo the rotation of the source positions, and apply that of the target's."""
        rotate = sys.modules[type(self.model).__module__].apply_rotary_pos_emb
        rotary = self.model.model.rotary_emb
        cos, sin = rotary(keys, torch.arange(span.source, span.source_end)[None])
        scale = cos**2 + sin**2
        _, plain = rotate(keys, keys, cos / scale, -sin / scale)
        return rotate(plain, plain, *rotary(keys, torch.arange(span.target, span.end)[None]))[1]


def token_errors(expected: Transcript, reply: Reply) -> list[float]:
    """Per token, the largest logprob error. Without logprobs, how far from greedy it is."""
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
    """Follows one session. A span that none of its own turns explains is an error."""

    oracle: Oracle
    tolerance: float = 1e-3
    memory: int = 24
    history: list[Transcript] = field(default_factory=list)

    def error(self, prompt: Sequence[int], reply: Reply) -> float:
        """How far `reply` is from the oracle, given the newest earlier turn that fits it."""
        spans = reply.report.spans
        sources = [t for t in reversed(self.history) if _holds(t, prompt, spans)]
        # A retracted request whose entries were evicted goes on from an exact prefill.
        retracted = spans and reply.meta.get("num_retractions")
        exact = self.oracle.run(prompt, reply.tokens) if retracted else None
        best = float("inf")
        for source in sources if spans else [None]:
            expected = self.oracle.run(prompt, reply.tokens, spans, source)
            errors = token_errors(expected, reply)
            if exact is not None:
                after = token_errors(exact, reply)
                cuts = range(len(errors) + 1)
                errors = [min(max(errors[:cut] + after[cut:]) for cut in cuts)]
            best = min(best, max(errors))
            if best <= self.tolerance:
                self.history = [*self.history[-self.memory :], expected]
                break
        return best


def _holds(source: Transcript, prompt: Sequence[int], spans: Sequence[Span]) -> bool:
    return all(
        source.tokens[span.source : span.source_end] == list(prompt[span.target : span.end])
        for span in spans
    )
