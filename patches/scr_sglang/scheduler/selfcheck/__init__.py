"""Prove, on this model and this device, that relocation and gaps work. Runs once, at start."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from scr.plan import MAX_MOVES
from scr_sglang.forward import graphs
from scr_sglang.memory.cache import cache_of
from scr_sglang.scheduler.selfcheck.gaps import PROMPT_TOKENS, GapCheck
from scr_sglang.scheduler.selfcheck.images import TestCard
from scr_sglang.scheduler.selfcheck.optional import NotProvedError, holds
from scr_sglang.scheduler.selfcheck.probe import Probe
from scr_sglang.scheduler.selfcheck.rotation import prove_rotation
from scr_sglang.support import UnsupportedError

logger = logging.getLogger(__name__)


def set_up_relocation(scheduler: Any) -> None:
    """Give the cache its relocator, or raise if the model would be served wrongly."""
    cache, allocator = cache_of(scheduler), scheduler.token_to_kv_pool_allocator
    spare = scheduler.model_config.context_len - PROMPT_TOKENS - 1
    length = PROMPT_TOKENS + (max(min(cache.windows.size, spare), 0) if cache.windows else 0)
    room = -(-length // allocator.page_size) * allocator.page_size
    if allocator.size < 2 * room or spare < 0:
        pool = (
            "the window pool (--swa-full-tokens-ratio)" if cache.windows else "--max-total-tokens"
        )
        raise UnsupportedError(
            "so small a pool or context", f"give {pool} and --context-length at least {2 * room}"
        )
    probe = Probe(scheduler)
    cache.entries.max_moves = MAX_MOVES[probe.pools[0].dtype]  # No answer depends on a draft.
    scratch = probe.allocate(room)
    state = cache.states.allocator.alloc(1) if cache.states else None
    with torch.no_grad():
        rotation = prove_rotation(probe, scratch[:1])
        check = GapCheck(probe, scratch[:length], state)
        gaps = check.eager()
        if cache.settings.prefill_graphs == "on" and graphs.fit_gaps(probe.runner):
            fallback = "Batches with spans will not replay the prefill graph"
            cache.replays = holds(_replay(check), scheduler.tp_cpu_group, fallback)
        if cache.profile.images:
            steps = _among_images(probe, scratch[:length], state)
            fallback = "Requests with images will reuse no span"
            cache.reuses_images = holds(steps, scheduler.tp_cpu_group, fallback)
    allocator.free(scratch)
    if cache.states:
        cache.states.allocator.free(state)
    logger.info(
        "Suffix Cache Reuse self-check passed: rotation %.1e, gaps %.1e, noise %.1e; "
        "relocating with %s; batches with spans %s.",
        rotation,
        gaps,
        check.noise,
        type(cache.entries.relocators[0]).__name__,
        "replay the prefill graph" if cache.replays else "run eagerly",
    )


def _replay(check: GapCheck) -> Iterator[None]:
    if not check.replayed():
        raise NotProvedError("no captured size suits the self-check's batch")
    yield


def _among_images(probe: Probe, scratch: torch.Tensor, state: Any) -> Iterator[None]:
    card = TestCard(probe.runner, probe.prompt(len(scratch)))
    yield
    check = GapCheck(probe, scratch, state, card)
    yield
    check.eager()
    yield
    if probe.cache.replays:
        check.replayed()
