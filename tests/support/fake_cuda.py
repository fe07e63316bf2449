"""Build a spliced batch on CUDA tensors that have no data, and tell what went wrong.

PyTorch's fake tensors refuse to mix devices and to be read. `FakeCuda` adds the rest of what makes
the host wait on a real card: a copy to the host, and one to the device that is not asynchronous.
The plugin's code is real. SGLang's objects are only the fields that it reads.
"""

import contextlib
import traceback
from collections import defaultdict
from types import SimpleNamespace as Fields
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from scr.naming.template import Template
from scr.sessions.request import SessionRequest
from scr.sessions.store import Remains
from scr_sglang.capabilities import Capabilities
from scr_sglang.sglang_types import PoolKind

CUDA, PAGE, LENGTH, WINDOW = torch.device("cuda", 0), 4, 400, 32


def names_a_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value in ("cpu", "cuda"))


class FakeCuda(TorchFunctionMode):
    """Tensors on the host keep their data, as the plugin reads those."""

    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __init__(self, may_wait=False):
        super().__init__()
        self.may_wait = may_wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "pin_memory":
            args[0].pinned = True
            return args[0]
        given = tree_leaves((args, kwargs))
        named = {torch.device(x).type for x in given if names_a_device(x)}
        if not ("cuda" in named or any(isinstance(x, FakeTensor) for x in given)):
            return function(*args, **kwargs)
        if not self.may_wait:
            refuse_waits(name, args, kwargs, given, named)
        with torch._C.DisableTorchFunction(), self.fake:
            return function(*args, **kwargs)


def refuse_waits(name, args, kwargs, given, named):
    on_host = [x for x in given if type(x) is torch.Tensor and x.dim()]
    if name == "to" and on_host:
        assert kwargs.get("non_blocking"), "a blocking copy to the device"
        assert hasattr(args[0], "pinned"), "a copy from memory that is not pinned"
    else:
        assert not on_host, "the host and the device are mixed"
    if name in ("tensor", "as_tensor"):
        assert isinstance(args[0], FakeTensor), "a blocking copy to the device"
    reads = ("cpu", "item", "tolist", "numpy", "__int__", "__bool__", "__index__", "__float__")
    assert "cpu" not in named, "a wait for the device"
    assert name not in reads, "a wait for the device"


def on_device(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device=CUDA)


def table(page_size):
    from scr_sglang.memory.pages import PageTable

    allocator = Fields(size=4096, device=CUDA, alloc=on_device, available_size=lambda: 4096)
    return PageTable(allocator, page_size, lambda slots: None)


def relocator():
    """All of its launch but the kernel."""
    from scr_kernels import KVLayers, Rope, TritonRelocator

    keys, values = (on_device(4096, 2, 64, dtype=torch.bfloat16) for _ in "kv")
    # The table of layers is uploaded once, at the start.
    with mock.patch.object(FakeTensor, "data_ptr", return_value=0), FakeCuda(may_wait=True):
        return TritonRelocator(KVLayers([keys], [values], [Rope((1.0,) * 32)]))


def cache_with(pool):
    """A cache with an empty tree, and `pool` beside its entries."""
    from scr.config import Settings
    from scr.sessions.store import SessionStore
    from scr_sglang.memory.entries import Entries
    from scr_sglang.memory.states import States
    from scr_sglang.memory.windows import Windows

    tables = {"entries": table(PAGE), pool: table(1 if pool == "states" else PAGE)}
    ledgers = {name: each.ledger for name, each in tables.items() if name != "entries"}
    cache = Fields(
        store=SessionStore(Settings(), tables["entries"].ledger, PAGE, **ledgers),
        tree_core=Fields(is_eagle=False, match_full_device_prefix=lambda key: (0, 0, None)),
        components=defaultdict(lambda: Fields(sliding_window_size=WINDOW)),
        token_to_kv_pool_allocator=Fields(translate_loc_from_full_to_swa=torch.clone),
        cache_controller=None,
        flops=None,
        shared_later=False,
        capabilities=Capabilities(dict.fromkeys(PoolKind, (relocator(),)), max_moves=16),
    )
    cache.pools = [Entries(cache, cache.store, tables["entries"], cache.store.pages)]
    if pool == "windows":
        cache.pools.insert(0, Windows(cache, cache.store, tables[pool], cache.store.windows.order))
    if pool == "states":
        states = Fields(
            mamba_allocator=tables[pool].allocator,
            mamba_initial_tracking_slots=1,
            enable_mamba_extra_buffer=True,
            mamba_pool=Fields(copy_from=torch.add),
        )
        cache.pools.insert(0, States(cache, cache.store, tables[pool], states))
    return cache


def edited_request(cache, pool, in_place):
    """A request that deletes two stretches of its session's record, admitted with its plan."""
    from scr.config import Settings
    from scr.records.record import Snapshot
    from scr.sessions.registry import SessionKey
    from scr_sglang.request.state import RequestState
    from scr_sglang.scheduler.reserving import reserve

    session, old = cache.store.sessions.join(SessionKey("a"), 0), np.arange(LENGTH)
    pages, more = cache.pools[-1].table.adopt(on_device(LENGTH)), {}
    if pool == "windows":
        more["windows"], held = [], cache.pools[0].table.adopt(on_device(LENGTH))
        cache.store.windows.append(more["windows"], 0, held, extra=False)
    if pool == "states":
        more["snapshots"] = [Snapshot("prompt", LENGTH, cache.pools[0].table.adopt(on_device(1)))]
        cache.store.states.add(more["snapshots"][0], spare=False)
    cache.store.keep(session, old, LENGTH, Remains(LENGTH, pages=pages, **more))

    prompt = [*old[8:200], *old[220:]]
    row = Fields(cache_protected_len=0, mamba_pool_idx=on_device(), set_evicted_seqlen=mock.Mock())
    req = mock.Mock(kv=row, origin_input_ids=prompt, full_untruncated_fill_ids=prompt)
    vars(req).update(output_ids=[], prefix_len=0, extend_end=len(prompt), host_hit_length=0)
    vars(req).update(multimodal_inputs=None, mamba_branching_seqlen=None)
    req.return_routed_experts = False
    req._compute_max_prefix_len, req.needs_host_load_back = (lambda n: n - 1), bool
    state = RequestState(SessionRequest(cache.store, session, Settings(reuse="all"), Template()))
    cache.lock = cache.unlock = lambda _: None
    with mock.patch("scr_sglang.scheduler.planning.can_reuse", return_value=True):
        state.reservation = reserve(cache, req, state, LENGTH).reservation
    assert len(state.reservation.plan.spans) == 2
    if in_place:
        cache.entries = cache.pools[-1]
        cache.entries.table.ledger.unpin(pages)
        assert cache.entries.hold_in(state.reservation).go_in_place(LENGTH)
    state.chunk_admitted(state.reservation)
    req.scr_state = state
    return req


def splice(kind):
    """Shrink the batch, run its transfers, and give its pass the positions and the gaps."""
    from scr_kernels import relocate
    from scr_sglang.forward import gap_view, run
    from scr_sglang.scheduler.in_place import free_sources
    from scr_sglang.scheduler.shrink import shrink

    cache = cache_with(pool := kind.replace("in place", "entries"))
    req, launches = edited_request(cache, pool, kind == "in place"), mock.MagicMock()
    length, host = req.extend_end, torch.zeros(3, req.extend_end, dtype=torch.int64)
    req.multimodal_inputs = Fields(mrope_positions=host)
    batch = Fields(reqs=[req], tree_cache=cache, model_config=Fields(vocab_size=LENGTH))
    batch.out_cache_loc, batch.prefill_input_ids_cpu = on_device(length), host[0].clone()
    batch.prefix_lens, batch.extend_lens, batch.extend_logprob_start_lens = [0], [length], [length]
    batch.replace_positions, batch.mamba_track_mask = on_device(1), on_device(1, dtype=torch.bool)
    batch.mamba_prefill_track_mask_cpu = [True]
    if kind == "in place":
        free_sources(batch)
    shrink(None, batch)

    with mock.patch.object(relocate, "relocate_kernel", launches):
        for transfer in (*batch.scr_splice.before, *batch.scr_splice.after):
            transfer()
    count, gaps = batch.extend_num_tokens, batch.scr_splice.gaps
    names = ("req_pool_indices", "seq_lens", "extend_prefix_lens", "extend_seq_lens")
    forward = Fields(**{name: on_device(1) for name in (*names, "extend_start_loc")})
    forward.positions, forward.input_ids = on_device(count), on_device(count)
    forward.mrope_positions = on_device(3, count)
    forward.batch_size, forward.req_pool_indices_cpu = 1, host[0, :1]
    with run.running(batch.scr_splice, None, draft=True):
        run.set_positions(forward)
    fields = gap_view._gap_fields(forward, gaps)

    launched = launches.__getitem__.return_value.call_args_list
    tensors = [x for call in launched for x in call.args if torch.is_tensor(x)]
    tensors += [x for name, x in fields.items() if torch.is_tensor(x) and "cpu" not in name]
    tensors += [batch.out_cache_loc, batch.mamba_track_mask, forward.mrope_positions]
    assert {tensor.device for tensor in tensors} == {CUDA}, "a tensor on the wrong device"
    return {"launches": len(launched), "gaps": len(gaps[0])}


def with_upload(module, upload):
    return mock.patch(f"scr_sglang.{module}.upload", upload)


def left_on_the_host(values, device):
    return torch.from_numpy(values)


def blocking(values, device):
    return torch.from_numpy(values).to(device)


def waiting(values, device):
    return on_device(*values.shape)[: int(on_device())]


def findings():
    torch.cuda.current_stream = FakeTensor.record_stream = mock.Mock()
    found = {}
    cases = {
        pool: (pool, contextlib.nullcontext())
        for pool in ("entries", "states", "windows", "in place")
    }
    for module in (
        "scheduler.shrink",
        "forward.run",
        "forward.gap_view",
        "memory.pages",
        "memory.windows",
    ):
        cases[f"host {module}"] = "windows", with_upload(module, left_on_the_host)
    for fault in (blocking, waiting):
        cases[fault.__name__] = "windows", with_upload("memory.windows", fault)
    for name, (pool, change) in cases.items():
        try:
            with change, FakeCuda():
                found[name] = splice(pool)
        except AssertionError as error:
            traceback.print_exc()
            found[name] = str(error)
    return found
