"""Compare the distributions that a reply was served from with those of an exact prefill."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scr.spans import Tokens

TOP = 32  # So many of the likeliest tokens are compared one by one, and all others as one.
MAX_REPLY_TOKENS = 512
_LEAST_REST = 1e-6  # A sum of float32 probabilities is no more precise than this.
_LOWEST = -700  # A logprob whose `exp` is still above 0. It also stands in for NaN.

Floats = NDArray[np.floating]


class Rows(NamedTuple):
    """Each row has the likeliest tokens after one position, the likeliest first."""

    positions: Tokens
    inputs: Tokens  # The token at each position.
    ids: Tokens
    logprobs: Floats

    def take(self, index: NDArray[np.int64] | NDArray[np.bool_]) -> "Rows":
        return Rows._make(column[index] for column in self)


def served_rows(passes: Iterable[Rows], tokens: Tokens, prompt_len: int) -> Rows:
    """Return one row for each token of the reply, out of what the forward passes computed.

    A pass that verifies a draft has rows after the first. They count for as long as they go on
    along the reply, which leaves out rejected drafts and all but one branch of a tree.
    """
    kept = []
    for rows in passes:
        fits = rows.positions == rows.positions[0] + np.arange(len(rows.positions))
        fits &= (prompt_len - 1 <= rows.positions) & (rows.positions < len(tokens) - 1)
        fits[1:] &= rows.inputs[1:] == tokens.take(rows.positions[1:], mode="clip")
        kept.append(rows.take(np.logical_and.accumulate(fits)))
    joined = Rows(*map(np.concatenate, zip(*kept, strict=True)))
    return joined.take(np.unique(joined.positions, return_index=True)[1])


@dataclass(slots=True)
class Score:
    """A score adds up over the tokens of one reply."""

    tokens: int = 0
    nats: float = 0  # Of KL divergence, of the served distributions from the exact ones.
    top_differs: int = 0

    def add(self, served: Rows, exact: Floats, exact_best: Floats) -> None:
        """`exact` has the logprobs of `served.ids`, and `exact_best` each row's highest of all."""
        p, q = _with_the_rest(exact), _with_the_rest(served.logprobs)
        self.tokens += len(p)
        self.nats += float((np.exp(p) * (p - q)).sum(axis=1).clip(min=0).sum())
        # Logits in 16 bits often tie, and either of two that do is the likeliest.
        likeliest = served.logprobs == served.logprobs[:, :1]
        self.top_differs += int((~(likeliest & (exact >= exact_best[:, None])).any(axis=1)).sum())

    @property
    def mean_kl(self) -> float:
        return self.nats / self.tokens


def _with_the_rest(logprobs: Floats) -> Floats:
    top = np.exp(np.fmax(logprobs.astype(np.float64), _LOWEST))
    rest = (1 - top.sum(axis=1, keepdims=True)).clip(min=_LEAST_REST)
    whole = np.concatenate([top, rest], axis=1)
    result: Floats = np.log(whole / whole.sum(axis=1, keepdims=True))
    return result
