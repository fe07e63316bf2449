"""Serve a log on paper, once for each way of caching."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scr.config import PAPER, InvalidInputError, Options, Settings
from scr.context_edits import policy
from scr.flops import FlopModel
from scr.identity.clients import Owner
from scr.records.match import Match
from scr.replay.conversations import Conversations
from scr.replay.editing import Editor, Sent
from scr.replay.entry import Entry, LogError
from scr.replay.pictures import images_in
from scr.replay.render import Renderer
from scr.report import Reason, Report
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless, Pooled
from scr.simulation.serving import Request, Simulation
from scr.spans import Tokens

ARMS = {"none": "no cache", "prefix": "prefix cache", "paper": "paper's rule", "scr": "SCR"}
MORE_ARMS = {"unedited": "prefix cache, no edits", "live": "live server"}
_NO_LIMIT = 1 << 40
_EXCERPT_TOKENS, _MAX_EDITS, _COSTLIEST = 16, 16, 5
_SALTS = ("cache_salt", "extra_key", "model")


@dataclass(slots=True)
class Outcome:
    entry: Entry
    sent: Sent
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
            **({"context_edits": edited.to_json()} if (edited := outcome.sent.edited) else {}),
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
        """Under a policy, the shares are of what stock SGLang computes without it."""
        base = "unedited" if "unedited" in self.tokens else "prefix"
        share = "of unedited" if base == "unedited" else "of prefix cache"
        rows = [["", "prompt tokens computed", share]]
        if self.model:
            rows[0] += ["FLOPs (modelled)", share]
        for arm, tokens in self.tokens.items():
            name = (ARMS | MORE_ARMS)[arm]
            rows.append([name, f"{tokens:,}", f"{tokens / self.tokens[base]:.1%}"])
            if self.model:
                flops = self.flops[arm]
                rows[-1] += [f"{flops:.3e}", f"{flops / self.flops[base]:.1%}"]
        return rows


def analyse(
    entries: Iterable[Entry],
    renderer: Renderer,
    settings: Settings,
    max_moves: int,
    pool_tokens: int | None = None,
    context: int | None = None,
) -> Iterator[Outcome]:
    def server() -> Simulation:
        shape = settings, renderer.profile.recurrent
        memory = Pooled(*shape, pool_tokens) if pool_tokens else Boundless(*shape)
        return Simulation(memory, max_moves, renderer.template)

    context = min(context or renderer.context or _NO_LIMIT, pool_tokens or _NO_LIMIT)
    editor, servers = Editor(renderer, context), {a: server() for a in ("prefix", "paper", "scr")}
    unedited = server() if policy(settings.context_edits, context) else None
    paper = settings.model_copy(update={**PAPER, "hybrid_prefix": "recompute"})
    conversations = Conversations(settings.max_sessions)
    for entry in entries:
        logged = renderer.prompt(entry)
        name = entry.session_id or conversations.assign(*renderer.messages(entry, logged))
        salt, extra_key, model = (ascii(entry.body.get(field)) for field in _SALTS)
        agent, (api_key, user) = entry.body.get("agent"), entry.body.get("owner", Owner())
        key = SessionKey(name, salt, extra_key, model, api_key, user, agent)
        plain = Reason.UNSUPPORTED_REQUEST if entry.body.get("media") else None
        try:
            options = Options.parse(entry.body.get("scr"))
            own = options.override(settings)
            sent = editor.send(entry, logged, own.context_edits)
            prompt, reply = sent.prompt, renderer.reply(sent.entry, sent.prompt)
            stock = _as_stock(key, prompt, reply, paper)
            request = replace(stock, plain=plain, exact=options.exact, receipt=sent.receipt)
            reports = {"none": Report(len(prompt), 0, (), Reason.NO_SESSION)}
            if unedited:
                reports["unedited"], _ = unedited.serve(_as_stock(key, logged, reply, paper))
            reports["prefix"], _ = servers["prefix"].serve(stock)
            reports["paper"], _ = servers["paper"].serve(request)
            reports["scr"], match = servers["scr"].serve(replace(request, settings=own))
        except LogError:
            raise
        except InvalidInputError as error:
            raise LogError(entry.line, str(error)) from None
        edits = {
            at: renderer.decode(prompt[at : at + _EXCERPT_TOKENS])
            for at in _edits(match, prompt)[:_MAX_EDITS]
        }
        label = str(key.names[-1]) if entry.session_id else f"conversation {name}"
        yield Outcome(entry, sent, label, len(reply), reports, edits)


def _as_stock(key: SessionKey, prompt: Tokens, reply: Tokens, settings: Settings) -> Request:
    tokens = np.concatenate([prompt, reply[:-1]])  # The last is never fed to the model.
    return Request(key, tokens, len(prompt), settings, Reason.NO_SESSION, images=images_in(prompt))


def _edits(match: Match | None, prompt: Tokens) -> list[int]:
    """Return where a stretch of the old prompt stops short of its end."""
    if match is None:
        return []
    ends = [(match.common, match.common), *((run.source_end, run.end) for run in match.runs)]
    return [at for source, at in ends if source < match.record.prompt_len and at < len(prompt)]
