import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scr.flops import FlopModel
from scr.report import Report
from scr.spans import Span
from scrbench import tiny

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


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M*EM-*"}),
        ("nemotron_h", {"moe_latent_size": 16}),
        ("granite_h", {}),
        ("granite_h", {"num_local_experts": 0}),
        ("kimi_linear", {"first_k_dense_replace": 1, "num_local_experts": 16}),
        ("llama4", {"attention_chunk_size": 0, "interleave_moe_layer_step": 2}),
    ],
)
def test_two_flops_for_each_active_weight_of_transformers_model(family, changes):
    config = AutoConfig.for_model(**tiny.COMMON | tiny.FAMILIES[family] | changes)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).named_parameters()
    uncounted = re.compile(r"embed|lm_head|conv|router|\.gate\.|A_log")
    active = sum(
        weight[: config.num_experts_per_tok if weight.ndim == 3 else None].numel()
        for name, weight in weights
        if weight.ndim > 1 and not uncounted.search(name)
    )
    as_saved = json.loads(config.to_json_string())
    assert FlopModel.from_config(as_saved).per_token == 2 * active
    as_published = tiny.COMMON | tiny.FAMILIES[family] | changes
    if family in ("nemotron_h", "kimi_linear"):  # Their own files list the layers otherwise.
        others = {name: as_saved[name] for name in as_saved if "_type" not in name}
        assert FlopModel.from_config(others | as_published).per_token == 2 * active
