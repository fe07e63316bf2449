"""Prove, on this model and this device, that relocation and gaps work. Runs once, at start."""

import logging
from typing import Any

import torch

from scr.plan import MAX_MOVES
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
    with torch.no_grad():
        rotation = prove_rotation(probe, scratch[:1])
        check = GapCheck(probe, scratch[:length])
        gaps = check.eager()
        wanted = cache.settings.prefill_graphs == "on" and graphs.fit_gaps(probe.runner)
        cache.replays = wanted and _replays_rightly(scheduler, check)
        check.close()
    allocator.free(scratch)
    logger.info(
        "Suffix Cache Reuse self-check passed: rotation %.1e, gaps %.1e, noise %.1e; "
        "relocating with %s; batches with spans %s.",
        rotation,
        gaps,
        check.noise,
        type(cache.entries.relocators[0]).__name__,
        "replay the prefill graph" if cache.replays else "run eagerly",
    )


def _replays_rightly(scheduler: Any, check: GapCheck) -> bool:
    try:
        problem = None if check.replayed() else "no captured size suits the self-check's batch"
    except SelfCheckError as error:
        problem = error.finding
    if problem:
        logger.warning("Batches with spans will not replay the prefill graph: %s.", problem)
    verdict = torch.tensor([problem is None], dtype=torch.int32, device="cpu")
    # Ranks that took different paths would wait for each other for ever.
    torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MIN, scheduler.tp_cpu_group)
    return bool(verdict)
