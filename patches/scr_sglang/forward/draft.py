"""Prefill an EAGLE or MTP draft. Its pool has the target's slot numbers, and moves with it.

It prefills right after the target, over the same gaps. At each position it reads the target's
hidden state and the token that follows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from scr_sglang.forward.run import current, running
from scr_sglang.forward.splice import drafts_entries
from scr_sglang.memory.pages import upload
from scr_sglang.sglang_types import Runner


def draft_runner(scheduler: Any) -> Runner | None:
    if not drafts_entries(scheduler.spec_algorithm):
        return None
    runner: Runner = scheduler.draft_worker.draft_worker.draft_runner
    return runner


def prefill(original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    if (splice := vars(batch).pop("scr_splice", None)) is None:
        return original(worker, batch, *args, **kw)
    # With images the draft reads the target's embeddings, which SGLang shifts left like the ids.
    embeddings = args[2] if len(args) > 2 else kw.get("mm_input_embeds")
    if embeddings is not None and splice.following.size:
        inside = splice.following[:, splice.following[0] + 1 < len(embeddings)]
        ends, tokens = upload(inside, embeddings.device)
        embeddings[ends + 1] = worker.target_worker.model_runner.model.get_input_embeddings()(
            tokens
        )
    # The draft's own prefill graph has not been proved with gaps.
    with running(dataclasses.replace(splice, replay=False), worker.draft_runner, draft=True):
        return original(worker, batch, *args, **kw)


def never_in_two_passes(result: bool, *_: Any, **__: Any) -> bool:
    return result and current.get() is None
