"""Ways to break a server before it starts."""

import dataclasses


def wrong_layout():
    from scr_sglang import rope

    right = rope.rope_of
    rope.rope_of = lambda rotary: dataclasses.replace(right(rotary), interleaved=True)


def attention_ignores_gaps():
    from scr_sglang import gap_view

    gap_view._view = lambda batch, gaps: batch


def a_hook_is_gone():
    from sglang.srt.managers.scheduler import Scheduler

    del Scheduler.close_session
