"""Keys that move on every turn, in a cache that rounds them."""

import pytest
import torch
from support.servers import FIXED_REPAIR

pytestmark = pytest.mark.cpu_only


def test_fp8_keys_move_a_hundred_times_in_a_pool_that_they_fill(lab, editor, tmp_path):
    flags = ["--kv-cache-dtype", "fp8_e4m3", "--max-total-tokens", 512, *FIXED_REPAIR]
    env = {"TEST_PATCH": "support.faults:save_the_first_keys", "TEST_KEYS": str(tmp_path / "keys")}
    with lab.serve(*flags, "--scr-max-staleness", 100, env=env) as running:
        text = editor.text(360)
        for turn in range(101):
            prompt = editor.text(5 + turn % 2 * 40 + turn % 7) + text
            report = running.client.generate(prompt, 1, session_id="moved").report
            assert report.reused_tokens == (360 - 48 - 16) * (turn > 0)
        (span,) = report.spans
        keys = torch.load(tmp_path / "keys")[span.target : span.end]
    # In the first layer a key depends only on its token and its position.
    exact = running.oracle.run(prompt, [7]).entries[0][0][0, :, span.target : span.end]
    assert 0.03 < (keys.transpose(0, 1) - exact).norm() / exact.norm() < 0.05


def test_keys_without_an_anchor_are_recomputed_at_the_move_limit(lab, editor):
    with lab.serve("--dtype", "bfloat16", "--scr-max-record-tokens", 400, *FIXED_REPAIR) as running:
        text, reasons = editor.text(300), []
        for turn in range(36):
            prompt = editor.text(5 + turn % 2) + text
            reasons.append(running.client.generate(prompt, 1, session_id="moved").report.reason)
    assert reasons[1:] == ([None] * 16 + ["move_limit"]) * 2 + [None]


def test_keys_without_rope_move_any_number_of_times(lab, editor):
    with lab.serve("--dtype", "bfloat16", *FIXED_REPAIR, model=lab.model("granite_h")) as running:
        text, reports = editor.text(300), []
        for turn in range(20):
            prompt = editor.text(5 + turn % 2) + text
            reports.append(running.client.generate(prompt, 1, session_id="moved").report)
    assert all(report.reused_tokens > 200 for report in reports[1:])


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_answers_after_moves_from_anchors_equal_the_oracle(lab, family):
    """In float32, with the move limit of fp8, so that a wrong anchor cannot hide in the noise."""
    env = {"TEST_PATCH": "support.faults:two_moves_in_float32"}
    with lab.serve("--scr-anchor-gib", 1, model=lab.model(family), env=env) as running:
        reports = running.run_chain(12, size=500)
    assert "move_limit" not in [report.reason for report in reports]
