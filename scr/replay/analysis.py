"""Serve a log on paper, once for each way of caching."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scr.config import PAPER, InvalidInputError, Options, Settings
from scr.flops import FlopModel
from scr.identity.clients import Owner
from scr.records.match import Match
from scr.replay.conversations import Conversations
from scr.replay.entry import Entry, LogError
from scr.replay.memory import Boundless, Pooled
from scr.replay.pictures import images_in
from scr.replay.render import Renderer
from scr.replay.simulation import Request, Simulation
from scr.report import Reason, Report
from scr.sessions.registry import SessionKey
from scr.spans import Tokens

ARMS = {"none": "no cache", "prefix": "prefix cache", "paper": "paper's rule", "scr": "SCR"}
LIVE = {"live": "live server"}
_EXCERPT_TOKENS, _MAX_EDITS, _COSTLIEST = 16, 16, 5
_SALTS = ("cache_salt", "extra_key", "model")


@dataclass(slots=True)
class Outcome:
    entry: Entry
    session: str
    generated: int
    reports: dict[str, Report]  # By arm.
    edits: dict[int, str]  # Where the prompt departs from the last one, and how it goes on.


@dataclass(slots=True)
class Totals:
    model: FlopModel | None
    requests: int = 0
    tokens: dict[str, int] = field(default_factory=dict)  # Prompt tokens computed, by arm.
    flops: dict[str, float] = field(default_factory=dict)
    longest: int = 0
    _costliest: list[tuple[float, int, dict[str, Any]]] = field(default_factory=list)

    def add(self, outcome: Outcome) -> dict[str, Any]:
        """Count the turn, and return it as JSON."""
        self.requests += 1
        prompt_tokens = outcome.reports["scr"].prompt_tokens
        self.longest = max(self.longest, prompt_tokens)
        arms = {}
        for arm, report in outcome.reports.items():
            flops = self.model.of_turn(report, outcome.generated) if self.model else None
            self.tokens[arm] = self.tokens.get(arm, 0) + report.computed_tokens
            if flops is not None:
                self.flops[arm] = self.flops.get(arm, 0) + flops
            arms[arm] = {**report.to_json(), "modelled_flops": flops}
        row = {
            "request": self.requests,
            "line": outcome.entry.line,
            "session": outcome.session,
            "prompt_tokens": prompt_tokens,
            "generated_tokens": outcome.generated,
            "edits": list(outcome.edits),
            **arms,
        }
        cost = arms["scr"]["modelled_flops" if self.model else "computed_tokens"]
        heapq.heappush(self._costliest, (cost, -self.requests, row))
        if len(self._costliest) > _COSTLIEST:
            heapq.heappop(self._costliest)
        return row

    def costliest(self) -> list[dict[str, Any]]:
        return [row for *_, row in sorted(self._costliest, reverse=True)]

    def table(self) -> list[list[str]]:
        rows = [["", "prompt tokens computed", "of prefix cache"]]
        if self.model:
            rows[0] += ["FLOPs (modelled)", "of prefix cache"]
        for arm, tokens in self.tokens.items():
            rows.append(
                [(ARMS | LIVE)[arm], f"{tokens:,}", f"{tokens / self.tokens['prefix']:.1%}"]
            )
            if self.model:
                flops = self.flops[arm]
                rows[-1] += [f"{flops:.3e}", f"{flops / self.flops['prefix']:.1%}"]
        return rows


def analyse(
    entries: Iterable[Entry],
    renderer: Renderer,
    settings: Settings,
    max_moves: int,
    pool_tokens: int | None = None,
) -> Iterator[Outcome]:
    def server() -> Simulation:
        shape = settings, renderer.profile.recurrent
        memory = Pooled(*shape, pool_tokens) if pool_tokens else Boundless(*shape)
        return Simulation(memory, max_moves, renderer.template)

    servers = {arm: server() for arm in ("prefix", "paper", "scr")}
    paper = settings.model_copy(update={**PAPER, "hybrid_prefix": "recompute"})
    conversations = Conversations(settings.max_sessions)
    for entry in entries:
        prompt = renderer.prompt(entry)
        reply = renderer.reply(entry, prompt)
        tokens = np.concatenate([prompt, reply[:-1]])  # The last is never fed to the model.
        name = entry.session_id or conversations.assign(*renderer.messages(entry, prompt))
        salt, extra_key, model = (ascii(entry.body.get(field)) for field in _SALTS)
        agent, (api_key, user) = entry.body.get("agent"), entry.body.get("owner", Owner())
        plain = Reason.UNSUPPORTED_REQUEST if entry.body.get("media") else None
        reports = {"none": Report(len(prompt), 0, (), Reason.NO_SESSION)}
        try:
            options = Options.parse(entry.body.get("scr"))
            request = Request(
                SessionKey(name, salt, extra_key, model, api_key, user, agent),
                tokens,
                len(prompt),
                paper,
                plain,
                options.exact,
                images_in(prompt),
            )
            reports["prefix"], _ = servers["prefix"].serve(
                replace(request, plain=Reason.NO_SESSION)
            )
            reports["paper"], _ = servers["paper"].serve(request)
            reports["scr"], match = servers["scr"].serve(
                replace(request, settings=options.override(settings))
            )
        except InvalidInputError as error:
            raise LogError(entry.line, str(error)) from None
        edits = {
            at: renderer.decode(prompt[at : at + _EXCERPT_TOKENS])
            for at in _edits(match, prompt)[:_MAX_EDITS]
        }
        label = str(request.key.names[-1]) if entry.session_id else f"conversation {name}"
        yield Outcome(entry, label, len(reply), reports, edits)


def _edits(match: Match | None, prompt: Tokens) -> list[int]:
    """Return where a stretch of the old prompt stops short of its end."""
    if match is None:
        return []
    ends = [(match.common, match.common), *((run.source_end, run.end) for run in match.runs)]
    return [at for source, at in ends if source < match.record.prompt_len and at < len(prompt)]
