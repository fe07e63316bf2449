"""The planner judges spans by the time that they save."""

import numpy as np
import pytest

from scr.config import Settings
from scr.flops import FlopModel
from scr.pages.ledger import NO_PAGES
from scr.planning.plan import Bounds
from scr.planning.planner import make_plan
from scr.records.match import compare
from scr.records.record import Record
from scrbench.shapes import SHAPES

DENSE = FlopModel.from_config(SHAPES["qwen3-4b"])
LATENT = FlopModel.from_config(  # DeepSeek V3.
    {"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 18432}
)


def plan(flops, prefix, *pieces, private=False):
    """After the prefix, each piece is so many new tokens, and then so many that survive."""
    old, new = list(range(prefix)), list(range(prefix))
    for added, kept in pieces:
        text = list(range(len(old) + 1, len(old) + 1 + kept))
        old, new = [*old, len(old), *text], [*new, *[-1] * added, *text]
    record = Record.fresh(np.array(old), len(old), len(old), NO_PAGES)
    if private:
        record.base, record.exact_len, record.pages = 0, 0, np.arange(len(old))
    bounds = Bounds(len(new), prefix * (not private), len(new) - 1, record.base, 9, flops=flops)
    settings = Settings(repair_tokens=0, mention_tokens=0, tail_tokens=1)
    return make_plan(compare(record, np.array(new), 16), bounds, settings)


def test_the_absorbed_path_has_3_4_times_the_attention():
    assert (LATENT.per_pair + LATENT.absorbed_extra) / LATENT.per_pair == pytest.approx(3.4)
    assert DENSE.absorbed_extra == DENSE.per_expansion == 0


@pytest.mark.parametrize(
    ("prefix", "gap", "lengths"),
    [(100_000, 8, [999]), (500, 8, [30, 30, 999]), (100_000, 100, [30, 30, 999])],
    ids=["short gaps read a long prefix", "the prefix is short", "the gaps are long"],
)
def test_gaps_are_merged_if_one_is_quicker_than_two(prefix, gap, lengths):
    found = plan(DENSE, prefix, (gap, 30), (gap, 30), (gap, 1000)).spans
    assert [span.length for span in found] == lengths


def test_a_plan_that_would_lose_on_the_absorbed_path_is_dropped():
    assert plan(LATENT, 100_000, (4000, 1000)).reason == "no_gain"
    assert plan(LATENT, 100_000, (500, 4000)).spans
    assert plan(DENSE, 100_000, (4000, 1000)).spans
    assert plan(LATENT, 2000, (4000, 1000)).spans  # There stock takes that path too.


def test_the_unchanged_prefix_is_still_reused():
    (span,) = plan(LATENT, 100_000, (4000, 1000), private=True).spans
    assert (span.target, span.end) == (0, 100_000)
