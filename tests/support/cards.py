"""Launch as on an NVIDIA card, without one.

SGLang resolves the flags in a child process that takes itself for that card. The server then runs
on the CPU with all that was resolved, but for `STAND_INS`.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from support import gpu_backends, graphs

MEMORY = {80: 81_920, 90: 143_771, 100: 183_359, 120: 97_887}  # MiB, by compute capability.
# What names a kernel, or is too large for a test.
STAND_INS = {
    "device": "cpu",
    "dtype": "float32",
    "sampling_backend": "pytorch",
    "moe_runner_backend": "triton",
    "speculative_moe_runner_backend": "triton",
    "mem_fraction_static": 0.6,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
    "sleep_on_idle": True,
    "flashinfer_allreduce_fusion_backend": None,
}
LARGEST_GRAPH = 256  # In tokens. All smaller prefill graphs are captured, as on the card.


def pretend(card):
    """Answer all that SGLang asks about the device. There is no way back."""
    from sglang.srt import platforms
    from sglang.srt.platforms.cuda import CudaSRTPlatform
    from sglang.srt.utils import get_device_sm

    probes = sys.modules[get_device_sm.__module__]
    del os.environ["SGLANG_USE_CPU_ENGINE"]
    platforms.current_platform.__class__ = CudaSRTPlatform
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 8
    torch.cuda.get_device_capability = lambda *_: divmod(card, 10)
    torch.cuda.get_device_name = lambda *_: f"NVIDIA sm_{card}"
    probes.is_integrated_gpu = lambda: False
    probes._get_device_sm_via_nvml = lambda *_: card
    probes.get_nvgpu_memory_capacity = lambda: MEMORY[card]
    for probe in list(vars(probes).values()):
        if hasattr(probe, "cache_clear"):
            probe.cache_clear()


def in_a_child(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *args).result()


def _resolve(flags, card):
    from sglang.srt.server_args import prepare_server_args

    pretend(card)
    before, server_args = dict(os.environ), prepare_server_args(flags)
    server_args.resolve_once()
    return server_args, dict(os.environ.items() - before.items())


def install(card):
    """Have the server that this process starts take itself for the card."""
    from sglang.srt import server_args as module
    from sglang.srt.arg_groups.overrides import declare_resolution, resolved_view

    from scr_sglang.cpu import mode

    prepare = module.prepare_server_args

    def as_on_the_card(flags):
        module.prepare_server_args = prepare
        flags[flags.index("--device") + 1] = "cuda"
        server_args, env = in_a_child(_resolve, flags, card)
        # The kernel packages' versions do not matter, as none of their kernels runs.
        os.environ.update(env, SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1")
        resolved = resolved_view(server_args)
        prefill = resolved.cuda_graph_config.prefill
        prefill.bs = [size for size in prefill.bs or () if size <= LARGEST_GRAPH]
        prefill.max_bs = LARGEST_GRAPH
        declare_resolution(server_args, __name__, **STAND_INS)
        kinds = ("", "prefill_", "decode_", "speculative_draft_")
        names = {getattr(resolved, f"{kind}attention_backend") for kind in kinds}
        gpu_backends.install(names - {None}, card)
        graphs.install()
        return server_args

    mode._FLAGS, module.prepare_server_args = {}, as_on_the_card


def _verdict(flags, card):
    from sglang.srt import runtime_context

    from scr_sglang import launch, support

    server_args, _ = _resolve(launch.prepare([*flags, "--device", "cuda"]), card)
    runtime_context.publish(server_args, role="tokenizer")
    context, refusal = runtime_context.get_context(), None
    try:
        support.check_launch(context)
    except support.UnsupportedError as error:
        refusal = str(error)
    resolved = json.loads(json.dumps(context.resolved_server_args_dict(), default=repr))
    return {"flags": resolved, "refusal": refusal}


def verdicts(*launches):
    """For each pair of flags and card, return what is resolved or refused."""
    return [in_a_child(_verdict, *launch) for launch in launches]
