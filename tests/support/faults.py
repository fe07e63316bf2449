"""Changes to a forked server before it starts, named by TEST_PATCH."""

import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch


def refresh_waits_for_a_request():
    """A chunk lasts until the next request has arrived, so that each arrives during one."""
    from scr_sglang.scheduler.refresh import dense, hybrid

    prefill = dense.prefill

    def held(scheduler, *args, **kwargs):
        if scheduler.recv_from_tokenizer is not None:  # Other ranks wait for this one.
            scheduler.recv_from_tokenizer.poll()
        return prefill(scheduler, *args, **kwargs)

    dense.prefill = hybrid.prefill = held
    own_passes_must_use_the_forward_stream()


def no_pinned_memory():
    """SGLang's LoRA code pins memory, which needs a CUDA driver."""

    def unpinned(create):
        return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, unpinned(getattr(torch, name)))


def the_session_names_a_wrong_state():
    """A session called `zeroed` gets a slot that is never handed out, and `wrong` another's."""
    from scr_sglang.memory.states import StateHold

    def load(hold, right=StateHold.load):
        right(hold)
        first = hold.reservation.match.record.snapshots[:1]
        if (name := hold.request.session.key.session_id) == "zeroed":
            hold.req.kv.mamba_cow_src_index = torch.tensor([0])
        elif name == "wrong" and first:
            hold.req.kv.mamba_cow_src_index = hold.pool.table.slots(first[0].pages)

    StateHold.load = load


def some_keys_are_not_rotated():
    """In prompts that start with the token 777. The self-check cannot see that."""
    from scr.records.match import Match

    rotation = Match.rotation
    Match.rotation = lambda match, span: 0 if match.prompt[0] == 777 else rotation(match, span)


def poison_what_is_freed():
    """Whatever a session gives up, on the device or the host, is overwritten at once."""
    from scr_sglang.memory.host import HostTier

    def poisoning(table, tensors, unit=1):
        free = table.ledger._free

        def poison(pages):
            for tensor in tensors:
                tensor.view(torch.uint8)[table.slots(pages) // unit] = 0x7F
            free(pages)

        table.ledger._free = poison

    def init(tier, pool, original=HostTier.__init__):
        original(tier, pool)
        host, device = tier._memory, pool.tree.host_pool_group.get_entry(tier._name).device_pool
        if pool is pool.tree.entries:
            poisoning(tier.table, [host.k_buffer, host.v_buffer], pool.unit)
            poisoning(pool.table, [*device.k_buffer, *device.v_buffer])
        else:
            poisoning(tier.table, [host.temporal_buffer, *host.conv_buffer])
            poisoning(pool.table, [*device.mamba_cache.temporal, *device.mamba_cache.conv[0]])

    HostTier.__init__ = init


def layers_load_when_waited_for():
    """As on a stream of their own, where nothing else orders them before the forward pass."""
    from sglang.srt.managers.cache_controller import LayerDoneCounter
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost as Host

    load, pending = Host.load_to_device_per_layer_physical, []

    def land(counter, layer):
        while counter.consumer_index >= 0 and pending and pending[0][0][4] <= layer:
            args, kwargs = pending.pop(0)
            load(*args, **kwargs)

    Host.load_to_device_per_layer_physical = lambda *args, **kwargs: pending.append((args, kwargs))
    LayerDoneCounter.wait_until = land


def print_hooks():
    """SGLang logs them too, but applies the first ones before its logging is set up."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    def apply(target, *args, right=HookRegistry._apply_target):
        for _, handler, _ in HookRegistry._hooks[target]:
            print(f"hooked by {handler.__module__}", flush=True)
        return right(target, *args)

    HookRegistry._apply_target = apply


def a_hook_is_gone():
    from sglang.srt.managers.scheduler import Scheduler

    del Scheduler.close_session


def poison_unowned_windows():
    """After each batch: slot 0, to which a freed window entry maps, and every free slot."""
    from sglang.srt.managers.scheduler import Scheduler

    run = Scheduler.run_batch

    def poisoning(scheduler, *args, **kwargs):
        result = run(scheduler, *args, **kwargs)
        pool = scheduler.tp_worker.model_runner.token_to_kv_pool.swa_kv_pool
        allocator = scheduler.token_to_kv_pool_allocator.swa_attn_allocator
        pages = torch.cat([allocator.get_all_free_pages(), torch.tensor([0])])
        for buffer in (*pool.k_buffer, *pool.v_buffer):
            buffer.unflatten(0, (-1, allocator.page_size))[pages] = 100
        return result

    Scheduler.run_batch = poisoning


def log_encoded_images():
    from sglang.srt.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

    encode = Model.get_image_feature

    def logged(model, items):
        print("encoded an image\n" * len(items), flush=True)
        return encode(model, items)

    Model.get_image_feature = logged


def on_rank_one():
    return torch.distributed.get_rank() == 1


def _raise_in_replays(where):
    from scr_sglang.forward.run import current
    from support import graphs

    def replay(*args, right=graphs.replay, **kwargs):
        if current.get() is not None and where():
            raise KeyError("planted")
        return right(*args, **kwargs)

    graphs.replay = replay
    graphs.install()


def both_optional_checks_raise():
    """Each within a forward pass, while the check's request holds slots and a state."""
    from scr_sglang.forward import images

    _raise_in_replays(lambda: True)
    images._COLUMNS = ("planted",)


def graphs_ignore_positions():
    from support import graphs

    def replay(backend, shape_key, batch, right=graphs.replay, **kwargs):
        real = batch.extend_seq_lens_cpu[0]
        batch.positions[:real] = batch.extend_prefix_lens_cpu[0] + torch.arange(real)
        return right(backend, shape_key, batch, **kwargs)

    graphs.replay = replay
    graphs.install()


def wrong_layout():
    from support import self_check_faults

    self_check_faults.wrong_layout(setattr)


def one_rank_raises_within_a_pass():
    from datetime import timedelta

    from scr_sglang.scheduler.selfcheck import optional

    optional.PATIENCE = timedelta(seconds=2)
    _raise_in_replays(on_rank_one)


def one_rank_fails_among_images():
    """It fails after the eager pass, and the graph's pass is still to come."""
    from scr_sglang.scheduler.selfcheck import gaps
    from support import graphs

    def compare(check, result, right=gaps.GapCheck._compare):
        if check._prefill.keywords["prepare"] and on_rank_one():
            raise gaps.SelfCheckError("gap", "planted values are", 1, 0)
        return right(check, result)

    gaps.GapCheck._compare = compare
    graphs.install()


def own_passes_must_use_the_forward_stream():
    from sglang.srt.managers.tp_worker import TpModelWorker

    def checked(worker, batch, *args, forward=TpModelWorker.forward_batch_generation, **kwargs):
        if batch.reqs[0].rid == "scr-inline":
            assert torch.cpu.current_stream() is worker.model_runner.forward_stream
        return forward(worker, batch, *args, **kwargs)

    TpModelWorker.forward_batch_generation = checked


def the_audit_never_waits():
    from scr.audit.pacing import Pace
    from scr_sglang.scheduler.audit import timing

    Pace.due, timing._VOTE_EVERY = lambda *_, **__: True, 1


def copies_to_the_host_take_their_time():
    """Parking lands only once a stream or the next 50 polls have waited for it."""
    from scr_sglang.memory.host import HostTier

    queue = []

    class Event(torch.cpu.Event):
        polls = 0

        def query(self):
            self.polls += 1
            if self.polls > 50:
                land(self)
            return all(self is not event for event, _ in queue)

        def synchronize(self):
            raise AssertionError("the scheduler waits for a copy")

    def land(last):
        while any(last is event for event, _ in queue):
            queue.pop(0)[1]()

    def to_host(tier, pages, *, spare, original=HostTier.to_host):
        engine = tier._tree.cache_controller.l2_transfer_engine
        submit = engine.submit_device_to_host

        def later(transfers):
            queue.append((event := Event(), partial(submit, transfers)))
            return SimpleNamespace(finish_event=event)

        with mock.patch.object(engine, "submit_device_to_host", later):
            return original(tier, pages, spare=spare)

    HostTier.to_host = to_host
    torch.cpu.Stream.wait_event = lambda _, event: land(event)


def save_the_first_keys():
    """Those of the first layer, of the last request that ended, in the file TEST_KEYS."""
    from scr_sglang.memory.rows import SessionRows

    def claim(cache, req, original=SessionRows.claim_kv_row):
        row = cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : len(req.origin_input_ids)]
        keys = cache.token_to_kv_pool_allocator.get_kvcache().get_key_buffer(0)
        torch.save(keys.view(torch.uint8)[row].view(keys.dtype).float(), os.environ["TEST_KEYS"])
        return original(cache, req)

    SessionRows.claim_kv_row = claim


def log_closed_sessions():
    from scr.sessions.registry import SessionRegistry

    def close(registry, session, original=SessionRegistry.close):
        print(f"closed {session.key.session_id} at {registry._now!r}.", flush=True)
        original(registry, session)

    SessionRegistry.close = close


def two_moves_in_float32():
    from scr.planning.plan import MAX_MOVES

    MAX_MOVES["float32"] = 2


def log_plans():
    from scr_sglang.request.state import RequestState

    def admitted(state, reservation, original=RequestState.chunk_admitted):
        if report := original(state, reservation):
            os.write(1, f"rank {torch.distributed.get_rank()} plans {report}.\n".encode())
        return report

    RequestState.chunk_admitted = admitted


def the_second_stage_ignores_gaps():
    from scr_sglang.forward import gap_view

    def fields(batch, gaps, right=gap_view._gap_fields):
        return right(batch, [] if on_rank_one() else gaps)

    gap_view._gap_fields = fields
