"""Changes to a forked server that speculates, named by TEST_PATCH."""

import dataclasses


def dictate():
    """A request's `custom_params.reply` takes the place of whatever was drafted for it."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def overwrite(_, cls, batch, *args, **kwargs):
        if not batch.forward_mode.is_target_verify():
            return
        rows = len(batch.reqs)
        drafts = batch.spec_info.draft_token.view(rows, -1)
        positions = batch.spec_info.positions.view(rows, -1).tolist()
        for req, own, places in zip(batch.reqs, drafts, positions, strict=True):
            if reply := (req.sampling_params.custom_params or {}).get("reply"):
                for node, place in enumerate(places[1:], start=1):
                    own[node] = reply[min(place - len(req.origin_input_ids), len(reply) - 1)]

    target = "sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new"
    HookRegistry.register(target, overwrite, HookType.AFTER)


def the_draft_turns_as_the_target_does():
    from scr_sglang.scheduler.selfcheck.probe import Probe

    def init(probe, scheduler, right=Probe.__init__):
        right(probe, scheduler)
        target, draft = probe.models
        draft.profile = target.profile

    Probe.__init__ = init


def the_draft_reads_across_spans():
    from scr_sglang.scheduler.selfcheck import gaps

    right = gaps.cut

    def wrong(*args):
        splice = right(*args)
        return dataclasses.replace(splice, following=splice.following[:, :0])

    gaps.cut = wrong


def the_draft_ignores_gaps():
    from scr_sglang.forward import draft

    right = draft.running
    draft.running = lambda splice, *args, **kw: right(
        dataclasses.replace(splice, gaps=()), *args, **kw
    )
