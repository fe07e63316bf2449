"""Refuse at the start what cannot be served rightly, and tell which requests get no spans."""

import logging
from typing import Any

from scr_sglang import media
from scr_sglang.releases import TESTED_VERSIONS, VERSION, release
from scr_sglang.support import flags, models
from scr_sglang.support.deployments import role_of
from scr_sglang.support.refusal import UnsupportedError, refuse

__all__ = ["UnsupportedError", "can_reuse", "check_launch", "check_model", "warn_if_untested"]

logger = logging.getLogger(__name__)

# Requests with any of these need every position computed, or are not described by their tokens.
PLAIN_REQUEST_FIELDS = (
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "return_hidden_states",
    "return_indexer_topk",
    "multi_item_delimiter_indices",
    "token_indices_to_pool",
    "beam_group",
    "session",
    "skip_radix_cache_insert",
    "decision_layout",
)


def warn_if_untested() -> None:
    if VERSION not in TESTED_VERSIONS:
        tested = " and ".join(TESTED_VERSIONS)
        logger.warning("Suffix Cache Reuse is tested on SGLang %s, not %s.", tested, VERSION)


def check_launch(context: Any) -> None:
    """Refuse all that the flags and the model's config show, before any weight is loaded."""
    from sglang.srt.arg_groups.model_override_base import model_config_of

    resolved, config = context.resolved_server_args_dict(), model_config_of(context.server_args)
    given = flags.given(context.server_args)
    # A decode server moves nothing, so any model and backend will do there.
    known = () if role_of(resolved) == "decode" else models.in_config(config, resolved)
    refuse([*known, *flags.causes(resolved, given)])


def check_model(context: Any, model_runner: Any, draft_runner: Any) -> None:
    """Check the flags again, since loading may change them, and then what only the model shows."""
    resolved = context.resolved_server_args_dict()
    resolved["prefill_attention_backend"] = model_runner.prefill_attention_backend_str
    known = [*models.in_config(model_runner.model_config, resolved)]
    known += models.of_draft(draft_runner) if draft_runner else ()
    given = flags.given(context.server_args)
    refuse([*known, *models.once_loaded(model_runner), *flags.causes(resolved, given)])


def can_reuse(req: Any, *, images: bool) -> bool:
    """Return whether the request's KV entries depend on its tokens alone, and may be skipped."""
    values = (getattr(req, name) for name in PLAIN_REQUEST_FIELDS)
    plain = any(value is not None and value is not False for value in values)
    if req.multimodal_inputs is not None:
        plain |= not (images and media.only_images(req.multimodal_inputs))
    return not plain and not release.attends_both_ways(req)
