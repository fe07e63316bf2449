import pytest

from scr.flops import FlopModel
from scr.report import Report
from scr.spans import Span

QWEN_27B = {
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attn_output_gate": True,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.mark.parametrize(("prefix", "flops"), [(18_000, 1.41), (10_000, 5.74), (0, 10.81)])
def test_the_papers_figures(prefix, flops):
    model = FlopModel.from_config(QWEN_27B)
    assert (round(model.per_token / 1e9, 2), model.per_pair) == (48.70, 393_216)
    assert round(model.of_turn(Report(20_000, prefix, (), None), 500) / 1e14, 2) == flops


def test_spent_and_saved_add_up_to_the_prefix_caches_cost():
    model, report = FlopModel(10, 2), Report(100, 10, (Span(50, 20, 30), Span(0, 60, 20)), None)
    for stock_prefix in (10, 50, 90):  # After an edit, on a later turn, and where stock wins.
        plain = model.of_turn(Report(100, stock_prefix, (), None))
        assert model.of_turn(report) + model.saved(report.against(stock_prefix)) == plain
