"""Prove, on this model and this device, that relocation and gaps work."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import torch

from scr_sglang.capabilities import Capabilities
from scr_sglang.forward import graphs
from scr_sglang.memory.cache import cache_of
from scr_sglang.scheduler import stages
from scr_sglang.scheduler.selfcheck.gaps import PROMPT_TOKENS, GapCheck
from scr_sglang.scheduler.selfcheck.images import TestCard
from scr_sglang.scheduler.selfcheck.optional import NotProvedError, holds
from scr_sglang.scheduler.selfcheck.probe import EntryMover, Probe, Scratch
from scr_sglang.scheduler.selfcheck.rotation import prove_rotation
from scr_sglang.sglang_types import PoolKind
from scr_sglang.support import UnsupportedError

logger = logging.getLogger(__name__)


def prove(scheduler: Any) -> Capabilities:
    """Return what the model can do, or raise if it would be served wrongly.

    It changes nothing, and frees all that it allocates. The scheduler must have nothing in flight.
    """
    stages.check_pools(scheduler)
    probe, group = Probe(scheduler), scheduler.tp_cpu_group
    replays = images = False
    optional = not stages.are_several(scheduler)  # One stage could not leave a check to the others.
    with torch.no_grad(), probe.scratch(_prompt_length(probe)) as scratch:
        mover, rotation = prove_rotation(probe, scratch.slots[:1])
        check = GapCheck(probe, mover, scratch)
        gaps = check.eager()
        wanted = cache_of(scheduler).settings.prefill_graphs == "on"
        if optional and wanted and graphs.fit_gaps(probe.runner):
            fallback = "Batches with spans will not replay the prefill graph"
            replays = holds(_replay(check), group, fallback)
        if optional and probe.profile.images:
            fallback = "Requests with images will reuse no span"
            images = holds(_among_images(probe, mover, scratch, replays), group, fallback)
    logger.info(
        "Suffix Cache Reuse self-check passed: rotation %.1e, gaps %.1e, noise %.1e; "
        "relocating with %s; batches with spans %s.",
        rotation,
        gaps,
        check.noise,
        type(mover.relocators[PoolKind.ENTRIES][0]).__name__,
        "replay the prefill graph" if replays else "run eagerly",
    )
    return Capabilities(mover.relocators, mover.max_moves, mover.anchor_tokens, replays, images)


def _prompt_length(probe: Probe) -> int:
    """Return the length of the check's prompt, or refuse a pool that cannot hold it twice."""
    allocator, windows = probe.scheduler.token_to_kv_pool_allocator, probe.windows
    spare = probe.scheduler.model_config.context_len - PROMPT_TOKENS - 1
    length = PROMPT_TOKENS + (max(min(windows.size, spare), 0) if windows else 0)
    least = 2 * math.ceil(length / allocator.page_size) * allocator.page_size
    if allocator.size < least or spare < 0:
        pool = "the window pool (--swa-full-tokens-ratio)" if windows else "--max-total-tokens"
        raise UnsupportedError(
            "so small a pool or context", f"give {pool} and --context-length at least {least}"
        )
    return length


def _replay(check: GapCheck) -> Iterator[None]:
    if not check.replayed():
        raise NotProvedError("no captured size suits the self-check's batch")
    yield


def _among_images(
    probe: Probe, mover: EntryMover, scratch: Scratch, replays: bool
) -> Iterator[None]:
    card = TestCard(probe.runner, probe.prompt(len(scratch.slots)))
    yield
    check = GapCheck(probe, mover, scratch, card)
    yield
    check.eager()
    yield
    if replays:
        check.replayed()
