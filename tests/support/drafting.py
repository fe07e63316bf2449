"""Changes to a forked server that speculates, named by TEST_PATCH."""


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
