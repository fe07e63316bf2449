"""Prove, on this model and this device, that relocation and gaps work. Runs once, at start."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_context

from scr.plan import MAX_MOVES
from scr_sglang import media
from scr_sglang.forward import graphs
from scr_sglang.memory.cache import cache_of
from scr_sglang.scheduler.selfcheck.gaps import PROMPT_TOKENS, GapCheck
from scr_sglang.scheduler.selfcheck.probe import Probe, SelfCheckError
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
            cache.replays = _holds(scheduler, partial(_replay, check), fallback)
        if media.reusable(probe.runner, get_context().resolved_server_args_dict()):
            images = partial(_among_images, probe, scratch[:length], state)
            cache.reuses_images = _holds(
                scheduler, images, "Requests with images will reuse no span"
            )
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


def _replay(check: GapCheck) -> str | None:
    return None if check.replayed() else "no captured size suits the self-check's batch"


def _among_images(probe: Probe, scratch: torch.Tensor, state: Any) -> None:
    check = GapCheck(probe, scratch, state, images=True)
    check.eager()
    if probe.cache.replays:
        check.replayed()


def _holds(scheduler: Any, find_problem: Callable[[], str | None], otherwise: str) -> bool:
    """For what the server can do without."""
    try:
        problem = find_problem()
    except SelfCheckError as error:
        problem = error.finding
    if problem:
        logger.warning("%s: %s.", otherwise, problem)
    verdict = torch.tensor([problem is None], dtype=torch.int32, device="cpu")
    # Ranks that took different paths would wait for each other for ever.
    torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MIN, scheduler.tp_cpu_group)
    return bool(verdict)
