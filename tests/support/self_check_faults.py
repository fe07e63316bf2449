"""Faults that the self-check must find. One server runs it under each in turn, and then serves.

Each takes a function like `setattr`, whose changes are undone afterwards.
"""

import dataclasses
from contextlib import ExitStack
from unittest import mock

import torch

from scr_sglang import rope
from scr_sglang.cpu.attention import CpuAttention
from scr_sglang.forward import draft, gap_view
from scr_sglang.memory.states import States
from scr_sglang.scheduler import selfcheck
from scr_sglang.scheduler.selfcheck import gaps
from scr_sglang.scheduler.selfcheck.probe import EntryMover, Probe, SelfCheckError


def try_each(names):
    def prove(scheduler, right=selfcheck.prove):
        for name in names:
            print(f"<{name}>", flush=True)
            with ExitStack() as undo:
                globals()[name](lambda *change: undo.enter_context(mock.patch.object(*change)))
                try:
                    outcome = right(scheduler)
                except SelfCheckError as error:
                    outcome = error
            print(f"{outcome}<{name}>", flush=True)
        return right(scheduler)

    selfcheck.prove = prove


def wrong_layout(patch):
    right = rope.rope_of
    patch(rope, "rope_of", lambda rotary: dataclasses.replace(right(rotary), interleaved=True))


def a_gap_sees_too_little(patch):
    """Only the second gap, which misses the last eight entries before it."""

    def wrong(batch, rows, right=gap_view._gap_fields):
        own = [(a - 8, b - 8) if index == 1 else (a, b) for index, (a, b) in enumerate(rows[0])]
        return right(batch, [own])

    patch(gap_view, "_gap_fields", wrong)


def _change_splices(patch, change):
    right = gaps.cut
    patch(gaps, "cut", lambda *args: change(right(*args)))


def a_gap_is_one_position_off(patch):
    def change(splice):
        splice.positions[-7:] += 1
        return splice

    _change_splices(patch, change)


def noisy_experts(patch):
    """As in an fp8 MoE, each MLP's output is off by an amount that no two passes share."""
    from sglang.srt.models.llama import LlamaMLP

    exact, seeded = LlamaMLP.forward, torch.Generator().manual_seed(0)

    def noisy(*args, **kwargs):
        out = exact(*args, **kwargs)
        return out * (1 + 0.25 * torch.randn(out.shape, generator=seeded).to(out))

    patch(LlamaMLP, "forward", noisy)


def noisy_experts_and_a_wrong_gap(patch):
    noisy_experts(patch)
    patch(gap_view, "_gap_fields", lambda batch, rows: {})


def snapshots_are_not_copied(patch):
    patch(States, "copy", lambda *_: None)


def window_keys_do_not_rotate(patch):
    move = EntryMover.move_windows
    patch(EntryMover, "move_windows", lambda own, old, new, _=0, **how: move(own, old, new, **how))


def attention_reads_past_the_window(patch):
    attend = CpuAttention._run_sdpa_forward_extend

    def wider(*args, sliding_window_size, **kwargs):
        window = sliding_window_size and sliding_window_size + 1
        return attend(*args, sliding_window_size=window, **kwargs)

    patch(CpuAttention, "_run_sdpa_forward_extend", wider)


def images_take_the_positions_of_text(patch):
    _change_splices(patch, lambda splice: dataclasses.replace(splice, axes=()))


def the_draft_rotates_as_the_target_does(patch):
    def init(probe, scheduler, right=Probe.__init__):
        right(probe, scheduler)
        target, own = probe.models
        own.profile = target.profile

    patch(Probe, "__init__", init)


def the_draft_reads_across_spans(patch):
    _change_splices(patch, lambda own: dataclasses.replace(own, following=own.following[:, :0]))


def the_draft_ignores_gaps(patch):
    def running(splice, *args, right=draft.running, **kwargs):
        return right(dataclasses.replace(splice, gaps=()), *args, **kwargs)

    patch(draft, "running", running)
