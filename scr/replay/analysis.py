"""Serve a log on paper, once for each way of caching."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from scr.config import PAPER, InvalidInputError, Options, Settings
from scr.context_edits import policy
from scr.flops import FlopModel
from scr.identity.clients import Owner
from scr.records.match import Match
from scr.replay.conversations import Conversations
from scr.replay.editing import Editor, Sent
from scr.replay.entry import Entry, LogError, Notes
from scr.replay.pictures import images_in
from scr.replay.render import Renderer
from scr.report import Reason, Report
from scr.sessions.anchors import AnchorRing
from scr.sessions.registry import SessionKey
from scr.simulation.memory import Boundless, Pooled
from scr.simulation.serving import Request, Simulation
from scr.spans import Tokens

POLICIES = ("safe", "all")
_NO_LIMIT = 1 << 40
_EXCERPT_TOKENS, _MAX_EDITS = 16, 16
_SALTS = ("cache_salt", "extra_key", "model")


class Limits(NamedTuple):
    """A server's dtype, memory and device set these."""

    max_moves: int
    anchor_tokens: int = 0
    flops: FlopModel | None = None


@dataclass(slots=True)
class Outcome:
    entry: Entry
    sent: Sent
    session: str
    generated: int
    reports: dict[str, Report]  # By arm.
    edits: dict[int, str]  # Where the prompt departs from the last one, and how it goes on.


class Analysis:
    """It simulates a server for each arm. `scr` repeats the policy that the settings name."""

    def __init__(
        self,
        renderer: Renderer,
        settings: Settings,
        limits: Limits,
        pool_tokens: int | None = None,
        context: int | None = None,
    ) -> None:
        def server() -> Simulation:
            shape = settings, renderer.profile.recurrent
            memory = Pooled(*shape, pool_tokens) if pool_tokens else Boundless(*shape)
            memory.store.anchors = AnchorRing(limits.anchor_tokens)
            return Simulation(memory, limits.max_moves, renderer.template, limits.flops)

        context = min(context or renderer.context or _NO_LIMIT, pool_tokens or _NO_LIMIT)
        self._renderer, self._settings, self._editor = renderer, settings, Editor(renderer, context)
        self._servers = {arm: server() for arm in ("prefix", "paper", *POLICIES)}
        self._unedited = server() if policy(settings.context_edits, context) else None
        self._paper = settings.model_copy(update={**PAPER, "hybrid_prefix": "recompute"})
        self._conversations = Conversations(settings.max_sessions)

    def outcomes(self, entries: Iterable[Entry], notes: Notes) -> Iterator[Outcome]:
        for entry in self._renderer.folding.decide(iter(entries)):
            try:
                yield self._serve(entry)
            except LogError as error:
                notes.lost(error.cause, entry.place)
            except InvalidInputError as error:
                raise LogError(entry.place, str(error)) from None

    def _serve(self, entry: Entry) -> Outcome:
        renderer, options = self._renderer, Options.parse(entry.body.get("scr"))
        logged = renderer.prompt(entry)
        sent = self._editor.send(entry, logged, options.override(self._settings).context_edits)
        prompt, reply = sent.prompt, renderer.reply(sent.entry, sent.prompt)
        key = self._key(entry, logged)
        renderer.folding.count(entry, len(logged))
        stock = _as_stock(key, prompt, reply, self._paper)
        plain = Reason.UNSUPPORTED_REQUEST if entry.body.get("media") else None
        request = replace(stock, plain=plain, exact=options.exact, receipt=sent.receipt)
        reports = {"none": Report(len(prompt), 0, (), Reason.NO_SESSION)}
        if self._unedited:
            reports["unedited"], _ = self._unedited.serve(
                _as_stock(key, logged, reply, self._paper)
            )
        reports["prefix"], _ = self._servers["prefix"].serve(stock)
        served = {"paper": self._servers["paper"].serve(request)}
        for arm in POLICIES:  # As on a server with that flag, the request's own options come first.
            own = options.override(self._settings.model_copy(update={"reuse": arm}))
            served[arm] = self._servers[arm].serve(replace(request, settings=own))
        served["scr"] = served[self._settings.reuse]
        stock_prefix = reports["prefix"].prefix_tokens
        reports |= {arm: report.against(stock_prefix) for arm, (report, _) in served.items()}
        edits = {
            at: renderer.decode(prompt[at : at + _EXCERPT_TOKENS])
            for at in _edits(served["scr"][1], prompt)[:_MAX_EDITS]
        }
        label = str(key.names[-1]) if entry.session_id else f"conversation {key.session_id}"
        return Outcome(entry, sent, label, len(reply), reports, edits)

    def _key(self, entry: Entry, prompt: Tokens) -> SessionKey:
        name = entry.session_id or self._conversations.assign(
            *self._renderer.messages(entry, prompt)
        )
        salt, extra_key, model = (ascii(entry.body.get(field)) for field in _SALTS)
        agent, (api_key, user) = entry.body.get("agent"), entry.body.get("owner", Owner())
        return SessionKey(name, salt, extra_key, model, api_key, user, agent)


def _as_stock(key: SessionKey, prompt: Tokens, reply: Tokens, settings: Settings) -> Request:
    tokens = np.concatenate([prompt, reply[:-1]])  # The last is never fed to the model.
    return Request(key, tokens, len(prompt), settings, Reason.NO_SESSION, images=images_in(prompt))


def _edits(match: Match | None, prompt: Tokens) -> list[int]:
    """Return where a stretch of the old prompt stops short of its end."""
    if match is None:
        return []
    ends = [(match.common, match.common), *((run.source_end, run.end) for run in match.runs)]
    return [at for source, at in ends if source < match.record.prompt_len and at < len(prompt)]
