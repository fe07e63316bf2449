"""A loaded model's profile has what its config tells, and what its modules and the flags do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sglang.srt.runtime_context import get_context, mamba_checkpoint_grid

from scr.profile import Profile
from scr_kernels import Rope
from scr_sglang import rope

# With these, SGLang gives images other positions or embeds them in another way.
_IMAGE_FLAGS = ("rl_on_policy_target", "enable_adaptive_dispatch_to_encoder")
_LEAST_QUERIES_ON_A_CPU = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadedProfile(Profile):
    name: str  # Of its architecture.
    # By layer with entries of its own: the ways in which its keys may rotate. The self-check finds
    # out which one holds.
    ropes: Mapping[int, Sequence[Rope]]


def configured(model_config: Any) -> Profile:
    """Read SGLang's `ModelConfig`, which knows where each family keeps its text config."""
    # `to_dict` gives the `model_type` of the config's class, which other families may share.
    whole, text = (
        config.to_dict() | {"model_type": config.model_type}
        for config in (model_config.hf_config, model_config.hf_text_config)
    )
    return Profile.of(whole | {"text_config": text})


def loaded(runner: Any) -> LoadedProfile:
    known, flags = configured(runner.model_config), get_context().resolved_server_args_dict()
    sees = getattr(runner.model, "visual", None) is not None
    grid = mamba_checkpoint_grid(runner.page_size) if known.hybrid else known.checkpoint_grid
    flops, backend = known.flops, flags["prefill_attention_backend"] or flags["attention_backend"]
    if flops and backend == "trtllm_mla":  # It expands a prefix of any length.
        flops = replace(flops, expands_from=0)
    if flops and runner.device == "cpu":
        flops = replace(flops, least_queries=_LEAST_QUERIES_ON_A_CPU)
    return LoadedProfile(
        recurrent=known.recurrent,
        hybrid=known.hybrid,
        checkpoint_grid=grid,
        images=known.images and sees and not any(flags.get(name) for name in _IMAGE_FLAGS),
        chunked=known.chunked,
        rotates=known.rotates,
        flops=flops,
        varying_ropes=(*known.varying_ropes, *rope.unreadable(runner.model)),
        name=runner.model_config.hf_config.architectures[0],
        ropes=rope.candidates(runner.model),
    )
