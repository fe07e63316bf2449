"""One pass over several gaps must equal SGLang's ordinary passes over one gap after another.

Kernels sum in another order for other shapes, and an MoE may then pick other experts. So the
tolerance follows the noise: how far ordinary passes over a whole prompt, and over its pieces,
are from each other. Each layer has its own. Noise grows with depth, while a wrong position
shows in the first layer's keys and a wrong gap in the second layer.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch

from scr.sessions.anchors import Move
from scr.spans import Gap, Span
from scr_sglang.forward.splice import Splice
from scr_sglang.memory.transfers import Transfers
from scr_sglang.scheduler.inline import prefill
from scr_sglang.scheduler.selfcheck.images import TestCard
from scr_sglang.scheduler.selfcheck.probe import (
    NOISE_MARGIN,
    EntryMover,
    Probe,
    Scratch,
    SelfCheckError,
    errors,
)
from scr_sglang.scheduler.shrink import cut
from scr_sglang.sglang_types import Batch, PoolKind

PROMPT_TOKENS = 96  # And a sliding window's, by which the last span is longer.
_BLIND = 0.5  # With so wide a tolerance in the first layer, a wrong position could pass.


@dataclass(frozen=True, slots=True)
class _Result:
    keys: torch.Tensor  # [layers, tokens, elements], as are the values
    values: torch.Tensor
    outputs: list[torch.Tensor]

    def errors(self, expected: "_Result") -> torch.Tensor:
        """Return the errors as `[layers, keys and values, tokens]`."""
        pairs = (self.keys, expected.keys), (self.values, expected.values)
        return torch.stack([errors(*pair) for pair in pairs], dim=1)

    def output_errors(self, expected: "_Result") -> list[float]:
        return [float(errors(*pair)) for pair in zip(self.outputs, expected.outputs, strict=True)]


class GapCheck:
    """Making one runs the ordinary passes, which give the expected result and the noise."""

    def __init__(
        self, probe: Probe, mover: EntryMover, scratch: Scratch, card: TestCard | None = None
    ) -> None:
        self._probe, self._mover, self._states = probe, mover, probe.states
        self._scratch, self._state = scratch
        self._prompt = probe.prompt(length := len(self._scratch))
        self._pieces = list(pairwise((0, 5, 24, 40, 59, 66, length - 7, length)))
        self._name = "gap and state" if self._states else "gap"
        self._prompt = card.prompt if card else self._prompt
        self._prefill = partial(prefill, probe.scheduler, prepare=card.attach if card else None)

        whole = self._one_after_another([(0, length)])
        pieces = self._one_after_another(self._pieces)
        noise = pieces.errors(whole)
        self.noise = float(self._typical(noise).max())
        stage = probe.scheduler.pp_group
        first_stage, has_outputs = stage.is_first_rank, stage.is_last_rank
        before = 0 if first_stage else probe.models[0].layers[0]
        depth = torch.arange(1, len(noise) + 1, device="cpu")[:, None] + before
        floor = (probe.rounding[:, None] * depth.clamp(max=4)).clamp(1e-3, 0.25)
        self._tolerances = torch.maximum(floor, NOISE_MARGIN * self._typical(noise))
        # Logits are a single token's, and that may be the noisiest.
        depths = accumulate(len(model.layers) for model in probe.models)
        self._output_tolerances = [
            max(float(floor[:n].max()), NOISE_MARGIN * max(float(noise[n - 1].max()), error))
            for n, error in zip(depths, pieces.output_errors(whole), strict=has_outputs)
        ]
        self._expected = self._one_after_another(self._pieces[::2])
        # After the last pass, which the other ranks could not finish without this one.
        if first_stage and (first := float(self._tolerances[0].max())) > _BLIND:
            what = "two of SGLang's ordinary prefills are"
            raise SelfCheckError(self._name, what, first / NOISE_MARGIN, _BLIND / NOISE_MARGIN)

    def eager(self) -> float:
        """Hold an eager pass against the ordinary ones, and return the largest error."""
        result, _ = self._spliced(replay=False)
        error = self._compare(result)
        self._expected = result
        return error

    def replayed(self) -> bool:
        """Hold a graph's pass against the eager one, and return whether a graph was replayed."""
        result, replayed = self._spliced(replay=True)
        self._compare(result)
        return replayed

    def _one_after_another(self, gaps: Sequence[Gap]) -> _Result:
        """Each gap is a plain prefix hit, which passes none of the plugin's forward hooks."""
        for start, end in gaps:
            change = partial(self._hit_prefix, start) if start else None
            following = int(self._prompt[end]) if end < len(self._prompt) else 0
            tokens = self._prompt[:end]
            with self._prefill(tokens, change, following=following) as done:
                self._mover.move(done.slots[start:], self._scratch[start:end])
                if self._states:
                    pool = self._probe.runner.req_to_token_pool.mamba_pool
                    pool.copy_from(done.req.kv.mamba_pool_idx.view(1), self._state)
        return self._read(self._scratch, done.outputs)

    def _hit_prefix(self, length: int, batch: Batch) -> None:
        batch.scr_splice = dataclasses.replace(self._reuse(batch, [Span(0, 0, length)]), gaps=())

    def _spliced(self, *, replay: bool) -> tuple[_Result, bool]:
        spans = [Span(start, start, end - start) for start, end in self._pieces[1::2]]
        if self._states:  # A snapshot is loaded at the first span, so the pass begins there.
            with self._prefill(self._prompt[: spans[0].target]) as head:
                self._states.copy(head.req.kv.mamba_pool_idx.view(1), self._state)
            spans[0] = Span(0, 0, spans[0].end)

        def change(batch: Batch) -> None:
            self._probe.poison(batch.out_cache_loc)
            batch.scr_splice = dataclasses.replace(self._reuse(batch, spans), replay=replay)

        with self._prefill(self._prompt, change) as done:
            return self._read(done.slots, done.outputs), done.replayed

    def _reuse(self, batch: Batch, spans: Sequence[Span]) -> Splice:
        """Take `spans` from the scratch slots, and go on from the state that was kept."""
        sources, targets = (
            [slots[span.target : span.end] for span in spans]
            for slots in (self._scratch, batch.out_cache_loc)
        )
        if self._states:
            batch.reqs[0].kv.mamba_cow_src_index = self._state
            batch._collect_deferred_mamba_cow_and_clear(batch.reqs)
        transfers = Transfers(self._mover.relocators)
        transfers.relocate(PoolKind.ENTRIES, sources, targets, [Move(span, 0) for span in spans])
        before, after = transfers.before, transfers.after
        if windows := self._probe.windows:  # No gap may read more than a span's last window.
            for source, target in zip(sources, targets, strict=True):
                last = slice(-windows.size, None)
                before.append(partial(self._mover.move_windows, source[last], target[last]))
                after.append(partial(self._mover.move_windows, source, target))
        return dataclasses.replace(cut(batch, [spans]), before=before, after=after)

    def _read(self, slots: torch.Tensor, outputs: list[torch.Tensor]) -> _Result:
        return _Result(self._probe.keys(slots), self._probe.values(slots), outputs)

    def _compare(self, result: _Result) -> float:
        found = self._typical(result.errors(self._expected))
        for layer, part in (found > self._tolerances).nonzero().tolist():
            what = f"{self._probe.names[layer]}'s {('keys', 'values')[part]} are"
            tolerance = float(self._tolerances[layer, part])
            raise SelfCheckError(self._name, what, float(found[layer, part]), tolerance)
        outputs, names = result.output_errors(self._expected), ("the logits", "the draft's outputs")
        for name, error, tolerance in zip(names, outputs, self._output_tolerances, strict=False):
            if error > tolerance:
                raise SelfCheckError(self._name, f"{name} are", error, tolerance)
        return max([*outputs, float(found.max())])

    def _typical(self, by_token: torch.Tensor) -> torch.Tensor:
        """Return the worst piece's median error. A fault takes a gap, another expert one token."""
        medians = [by_token[..., start:end].median(dim=-1).values for start, end in self._pieces]
        return torch.stack(medians).amax(dim=0)
