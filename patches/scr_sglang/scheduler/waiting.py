"""The waiting queue: rank a request by all that it will reuse, and keep that from ageing."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from scr.spans import total_length
from scr_sglang.memory.cache import cache_of
from scr_sglang.memory.turn import turn_of
from scr_sglang.scheduler.planning import choice_for
from scr_sglang.seams import Req

_KEPT_YOUNG = 128  # SGLang does the same for the tree prefixes of as many requests.


def count_spans(deferred: set[str], policy: object, queue: Iterable[Req], *_: Any) -> None:
    """Policies that favour cached prompts would otherwise see only the tree's short prefix."""
    for req in queue:
        if (turn := turn_of(req)) is None:
            continue
        if spans := choice_for(cache_of(policy), req, turn).plan.spans:
            req.num_matched_prefix_tokens += total_length(spans)
            deferred.discard(req.rid)  # It does not wait for another request's prefix.


def keep_young(policy: object, queue: Iterable[Req], *_: Any, **__: Any) -> None:
    for req in reversed(list(islice(queue, _KEPT_YOUNG))):
        if (turn := turn_of(req)) and (record := turn.next_round()):
            cache_of(policy).store.touch(record)
