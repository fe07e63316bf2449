"""Run a check of something that the server can do without, on all ranks in step."""

import logging
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

from scr_sglang.scheduler.selfcheck.probe import SelfCheckError

logger = logging.getLogger(__name__)

PATIENCE = timedelta(seconds=120)
_FAILED, _GOES_ON, _PASSED = range(3)


class NotProvedError(RuntimeError):
    """The check could not be made."""


def holds(steps: Iterator[None], group: Any, otherwise: str) -> bool:
    """Return whether the check passes on every rank of `group`, and warn if it does not.

    A forward pass needs all ranks. So `steps` yields wherever one rank alone may have failed, and
    there they agree whether to go on.
    """
    while True:
        surprise = None
        try:
            own = _PASSED if next(steps, True) else _GOES_ON
        except (SelfCheckError, NotProvedError) as error:
            own = _FAILED
            logger.warning("%s: %s.", otherwise, getattr(error, "finding", error))
        except Exception as error:  # SGLang's graphs and encoders may raise anything.
            own, surprise = _FAILED, error
            logger.warning("%s: its self-check raised %r.", otherwise, error, exc_info=True)
        if (verdict := _least(own, group, surprise)) != _GOES_ON:
            return verdict == _PASSED


def _least(own: int, group: Any, surprise: Exception | None) -> int:
    verdict = torch.tensor([own], dtype=torch.int32, device="cpu")
    work = torch.distributed.all_reduce(
        verdict, torch.distributed.ReduceOp.MIN, group, async_op=True
    )
    if surprise is None:
        work.wait()
        return int(verdict)
    try:
        work.wait(PATIENCE)
    except RuntimeError:  # The others wait for this rank inside a pass, and nothing can free them.
        raise RuntimeError("A self-check's forward pass failed on this rank alone.") from surprise
    return int(verdict)
