"""Get a case's next-token distributions from Transformers, or from a running server."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scr.config import InvalidInputError, Settings
from scr.naming.template import Template
from scr.planning.plan import MAX_MOVES
from scr.report import Report
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless
from scr.simulation.serving import Request, Simulation
from scr.spans import Span
from scrbench.client import Client
from scrbench.fidelity_tasks import Case
from scrbench.oracle import Oracle, Transcript

UNROTATED = "unrotated"  # An option that only `Local` has.
_TOP = 64


@dataclass(frozen=True, slots=True)
class Outcome:
    """For each token of the continuation, this has a distribution and that token's logprob."""

    logprobs: torch.Tensor
    chosen: torch.Tensor
    report: Report


class Local:
    """The Transformers oracle carries out the server's plans, in float32."""

    def __init__(self, model: str, template: Template) -> None:
        self._template = template
        self._oracle = Oracle(model, "cuda" if torch.cuda.is_available() else "cpu")
        self._first: Transcript | None = None
        if self._oracle.linear_layers:
            raise InvalidInputError("a hybrid is measured on a running server: use --url")

    def run(self, case: Case, options: Mapping[str, Any]) -> Outcome:
        if self._first is None or self._first.tokens != case.turns[0]:
            self._first = self._oracle.run(case.turns[0], [])
        known = {key: value for key, value in options.items() if key in Settings.model_fields}
        settings = Settings(**known)
        # The oracle has only the last request's entries, so the session keeps no others.
        memory, source = Boundless(settings, records=1, prompts=1), self._first
        simulation, key = (
            Simulation(memory, MAX_MOVES["float32"], self._template),
            SessionKey("case"),
        )
        first = np.array(source.tokens, dtype=np.int64)
        simulation.serve(Request(key, first, len(first), settings))

        for prompt in case.turns[-1:] if options.get("exact") else case.turns[1:]:
            tokens = np.array(prompt, dtype=np.int64)
            request = Request(key, tokens, len(prompt), settings, exact=bool(options.get("exact")))
            report, _ = simulation.serve(request)
            prefix = report.prefix_tokens
            reply = case.continuation if prompt is case.turns[-1] else []
            reused = [Span(0, 0, prefix), *report.spans] if prefix else report.spans
            source = self._oracle.run(prompt, reply, reused, source, not options.get(UNROTATED))
        return Outcome(source.logprobs, source.logprobs[range(len(reply)), reply], report)


class Remote:
    """A server gives the exact answer's 64 likeliest tokens, and the others count as one.

    Merging tokens can only lower a divergence, so this gives a lower bound. Run `exact` first.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tail_tokens = client.info()["scr"]["tail_tokens"]
        self._likely: list[list[int]] = []

    def run(self, case: Case, options: Mapping[str, Any]) -> Outcome:
        fields: dict[str, Any] = {"session_id": uuid.uuid4().hex, "cache_salt": uuid.uuid4().hex}
        exact, prompt = bool(options.get("exact")), case.turns[-1]
        for earlier in case.turns[:1] if exact else case.turns[:-1]:
            self._client.timed(earlier, 1, scr=dict(options), **fields)
        # The server takes the continuation for part of the prompt.
        tail = options.get("tail_tokens", self._tail_tokens) + len(case.continuation)
        fields |= {"scr": {**options, "tail_tokens": tail}, "logprob_start_len": len(prompt) - 1}
        if not exact:
            fields["token_ids_logprob"] = sorted({t for row in self._likely for t in row})
        whole = prompt + case.continuation
        reply = self._client.generate(whole, 1, top_logprobs_num=_TOP if exact else 0, **fields)
        self._client.post("/close_session", session_id=fields["session_id"])

        given = reply.meta["input_top_logprobs" if exact else "input_token_ids_logprobs"][1:]
        rows = [{token: logprob for logprob, token, _ in row} for row in given]
        if exact:
            self._likely = [list(row) for row in rows]
        top = torch.tensor([[r[t] for t in own] for r, own in zip(rows, self._likely, strict=True)])
        others = (1 - top.double().exp().sum(-1, keepdim=True)).clamp(min=1e-9).log()
        chosen = torch.tensor([value for value, _, _ in reply.meta["input_token_logprobs"][1:]])
        report = Report(len(prompt), reply.report.prefix_tokens, reply.report.spans, None)
        return Outcome(torch.cat([top, others.float()], -1), chosen, report)
