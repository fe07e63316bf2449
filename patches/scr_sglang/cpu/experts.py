"""Run the two kinds of experts that SGLang's PyTorch path lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def forward(
    original: Callable[..., Tensor], layer: Any, x: Tensor, routing: Any, config: Any
) -> Tensor:
    """Nemotron's have no gate, and Llama 4's take the router's weight before they compute."""
    squares, weighs_first = config.activation == "relu2", config.apply_router_weight_on_input
    if not (squares or weighs_first):
        return original(layer, x, routing, config)
    weights, chosen, _ = routing
    output = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        weight = weights[rows, ranks, None].to(x.dtype)
        before, after = (weight, 1) if weighs_first else (1, weight)
        inner = (x[rows] * before) @ layer.w13_weight[expert].T
        gate, up = inner.chunk(2, dim=1)
        inner = inner.relu().square() if squares else silu(gate) * up
        output.index_add_(0, rows, inner @ layer.w2_weight[expert].T * after)
    return output
