"""SGLang's prefill graph runner on a CPU.

Only capture and replay are replaced. As a graph does, a replay runs the layers on the very
tensors that the capture saw, so it knows nothing but what the runner copied into them.
"""

import functools
import sys


def capture_one(backend, shape_key, forward_fn, **_):
    layers = backend._cuda_graph_runner.layer_model
    forward = layers.forward

    @functools.wraps(forward)  # SGLang passes the embeddings only if the signature takes them.
    def record(*args, **kwargs):
        backend._graphs[shape_key] = lambda: forward(*args, **kwargs)
        return forward(*args, **kwargs)

    layers.forward = record
    forward_fn()
    del layers.forward


def replay(backend, shape_key, static_batch, **_):
    return backend._graphs[shape_key]()


def capture(runner):
    with runner.backend.replay_session():
        for size in runner.capture_num_tokens:
            runner.capture_one_shape(size)


def no_cpu(holder, name, *default):
    asks = sys._getframe(1).f_code.co_name, name
    return (
        "cuda" if asks == ("capture_prefill_graph", "device") else getattr(holder, name, *default)
    )


def install():
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as module
    from sglang.srt.model_executor.runner_backend.breakable_cuda_graph_backend import (
        BreakableCudaGraphBackend,
    )

    BreakableCudaGraphBackend.capture_one = capture_one
    BreakableCudaGraphBackend.replay = replay
    module.PrefillCudaGraphRunner._capture = capture
    cuda_graph_setup.getattr = no_cpu  # SGLang 1.0 would capture nothing on a CPU.
    module.is_cuda = lambda: True  # Elsewhere, MLA is captured in another form.
