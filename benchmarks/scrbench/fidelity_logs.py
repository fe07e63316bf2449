"""Take the edits on which to measure fidelity from a log of requests."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

from scr.pages.ledger import NO_PAGES
from scr.records.match import compare
from scr.records.record import Record
from scr.replay.conversations import Conversations
from scr.replay.entry import Entry
from scr.replay.render import Renderer
from scrbench.fidelity_tasks import CONTINUATION_TOKENS, PLACEHOLDER, Case, Messages, render

Session = list[Entry]
_MAX_CUTS = 16  # Per reply.
_SHORTEST_RUN = 32  # An edit that no longer run of old text follows gives nothing to reuse.


def sessions_of(entries: list[Entry], renderer: Renderer) -> list[Session]:
    """Group requests as replay does: by their ids, or else by the messages that they keep."""
    found: dict[object, Session] = {}
    conversations = Conversations(len(entries))
    for entry in entries:
        name = entry.session_id or conversations.assign(
            *renderer.messages(entry, renderer.prompt(entry))
        )
        found.setdefault((name, entry.body.get("agent"), entry.body.get("owner")), []).append(entry)
    return list(found.values())


def own_edits(session: Session, renderer: Renderer) -> Iterator[Case]:
    """Yield each request that edits the one before it, with the reply that it got."""
    prompts = [renderer.prompt(entry) for entry in session]
    for number, (old, new) in enumerate(pairwise(prompts), 1):
        match = compare(Record.fresh(old, len(old), len(old), NO_PAGES), new, _SHORTEST_RUN)
        entry = session[number]
        reply = entry.reply or _reply_within(session[number + 1 : number + 2])
        continuation = renderer.reply(replace(entry, reply=reply), new)[:CONTINUATION_TOKENS]
        if match.runs and len(continuation):
            yield Case([old.tolist(), new.tolist()], continuation.tolist())


def _reply_within(following: Iterable[Entry]) -> dict[str, Any] | None:
    """A log without responses has each reply in the next request."""
    messages = (message for entry in following for message in entry.body.get("messages", ())[::-1])
    return next((message for message in messages if message["role"] == "assistant"), None)


def pruned(
    chat: Messages, renderer: Renderer, limit: int, rng: random.Random
) -> Iterator[list[Case]]:
    """Yield, by reply, shuffled ways to remove one or two earlier tool results.

    Long messages are cut short and old ones are dropped, to fit into `limit` tokens.
    """
    chat = [_shortened(message, limit * 2 // 5) for message in chat]
    head = chat[:1] if chat[0]["role"] == "system" else []
    for end, reply in enumerate(chat):
        if reply["role"] != "assistant" or not isinstance(reply.get("content"), str):
            continue
        window = chat[len(head) : end]
        while len(window) > 2 and len(render(renderer, head + window)) > limit:
            window = window[1:]
        results = [i for i, m in enumerate(window[:-3]) if m["role"] == "tool" and m.get("content")]
        continuation = renderer.encode(reply["content"])[:CONTINUATION_TOKENS].tolist()
        if not results or len(continuation) < 16:
            continue
        cuts = [*combinations(results, 1), *combinations(results, 2)]
        old, cases = render(renderer, head + window[:-1]), []
        for cut in rng.sample(cuts, min(len(cuts), _MAX_CUTS)):
            new = [{**m, "content": PLACEHOLDER} if i in cut else m for i, m in enumerate(window)]
            cases.append(Case([old, render(renderer, head + new)], continuation))
        yield cases


def _shortened(message: dict[str, Any], characters: int) -> dict[str, Any]:
    content = message.get("content")
    return {**message, "content": content[:characters]} if isinstance(content, str) else message
