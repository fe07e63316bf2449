"""Add up a replay, and lay the sums out as tables."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from scr.flops import FlopModel
from scr.replay.analysis import POLICIES, Outcome
from scr.report import name_of

_NAMES = {
    "none": "no cache",
    "unedited": "prefix cache, no edits",
    "prefix": "prefix cache",
    "paper": "paper's rule",
    "safe": "SCR, safe",
    "all": "SCR, all",
    "live": "live server",
}
_COSTLIEST = 5


@dataclass(slots=True)
class Totals:
    model: FlopModel | None
    requests: int = 0
    tokens: dict[str, int] = field(default_factory=dict)  # Prompt tokens computed, by arm.
    flops: dict[str, float] = field(default_factory=dict)
    by_edit: dict[str, Counter[str]] = field(default_factory=dict)
    usage: Counter[str] = field(default_factory=Counter)  # Of the requests that have one.
    _costliest: list[tuple[float, int, dict[str, Any]]] = field(default_factory=list)

    def add(self, outcome: Outcome) -> dict[str, Any]:
        """Count the turn, and return it as JSON."""
        self.requests += 1
        entry, reports, arms = outcome.entry, outcome.reports, {}
        for arm, report in reports.items():
            flops = self.model.of_turn(report, outcome.generated) if self.model else None
            self.tokens[arm] = self.tokens.get(arm, 0) + report.computed_tokens
            if flops is not None:
                self.flops[arm] = self.flops.get(arm, 0) + flops
            arms[arm] = {**report.to_json(), "modelled_flops": flops}
        kind = self.by_edit.setdefault(name_of(reports["safe"].edits) or "none", Counter())
        kind.update(requests=1, **{f"saved_{arm}": reports[arm].saving for arm in POLICIES})
        if entry.usage:
            replayed = reports.get("unedited", reports["prefix"]).prompt_tokens
            self.usage.update(requests=1, logged_tokens=entry.usage, replayed_tokens=replayed)
        row = {
            "request": self.requests,
            **({"file": entry.file} if entry.file else {}),
            "line": entry.line,
            "session": outcome.session,
            "prompt_tokens": reports["scr"].prompt_tokens,
            "logged_prompt_tokens": entry.usage,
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
        rows = [["", "tokens computed", share]]
        if self.model:
            rows[0] += ["FLOPs (modelled)", "share"]
        for arm in filter(self.tokens.__contains__, _NAMES):
            tokens = self.tokens[arm]
            rows.append([_NAMES[arm], f"{tokens:,}", f"{tokens / self.tokens[base]:.1%}"])
            if self.model:
                flops = self.flops[arm]
                rows[-1] += [f"{flops:.3e}", f"{flops / self.flops[base]:.1%}"]
        return rows

    def edit_table(self) -> list[list[str]]:
        kinds = sorted(self.by_edit.items(), key=lambda item: -item[1]["saved_all"])
        rows = [[kind, *(f"{count:,}" for count in own.values())] for kind, own in kinds]
        return [["kind of edit", "requests", "tokens saved: safe", "all"], *rows]

    def against_usage(self) -> str | None:
        """Return how the replayed prompts compare with the log's own counts, if it has any."""
        if not self.usage:
            return None
        requests, logged, replayed = self.usage.values()
        return (
            f"The log's usage has {logged:,} prompt tokens in {requests:,} requests. "
            f"Replay counts {replayed:,} there, or {replayed / logged:.0%}."
        )
