"""The gradient against distance in four untrained cells, for each scale of their recurrent weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.cells import lstm1997
from gatewise.graph.cell import Input, cell
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol
from gatewise.nn import Recurrent
from gatewise.nn.gradient_flow import gradient_flow
from gatewise.report.page import numbers

STEPS, FEATURES, UNITS, FORGET_BIAS = 61, 8, 32, 3.0
SCALES = (0.25, 0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0)
_MEMORY = {"rnn": "h", "lstm1997": "c", "lstm": "c", "gru": "h"}


@cell(state=("h", "c"), inputs={"recorded": Input("hidden_size")})
def carousel_only(p: Parameters, x: Symbol, h: Symbol, c: Symbol, recorded: Symbol) -> tuple[Symbol, ...]:
    """The 1997 cell with its paper's truncated gradient: the gates read a recording of h, not h itself."""
    return lstm1997(p, x, recorded, c)


def scaled_layer(name: str, scale: float) -> Recurrent:
    """The recurrent matrices are orthogonal, so `scale` is by how much they stretch any vector."""
    torch.default_generator.manual_seed(0)
    forgetting = {"forget_bias": FORGET_BIAS} if name in ("lstm", "gru") else {}
    layer = Recurrent(name, FEATURES, UNITS, orthogonal=True, dtype=torch.float64, **forgetting)  # type: ignore[arg-type]
    layer.requires_grad_(False).get_parameter("weight_hh_l0").mul_(scale)
    return layer


def lab_input() -> Tensor:
    return 0.5 * torch.randn(STEPS, FEATURES, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def _every_path(layer: Recurrent, x: Tensor, memory: str, **inputs: Tensor) -> np.ndarray:
    """By distance from the last step, relative to that step's."""
    norms = gradient_flow(layer, x, **inputs).states[0][memory].flip(0).numpy()
    return norms / norms[0]


def _memory_path(layer: Recurrent, x: Tensor) -> np.ndarray:
    """As `_every_path`, without the detours through the gates."""
    values = layer.trace(x)[0]
    if layer.cell.keep:
        kept = values[layer.cell.keep].flip(0)[:-1].cumprod(0)
        return np.append(1, kept.square().mean(1).sqrt().numpy())
    truncated = Recurrent(carousel_only, FEATURES, UNITS, dtype=torch.float64)
    truncated.load_state_dict(layer.state_dict())
    return _every_path(truncated, x, "c", recorded=torch.cat([x.new_zeros(1, UNITS), values["h"][:-1]]))


def gradient_curves() -> dict[str, Any]:
    x = lab_input()
    curves: dict[str, dict[str, list[Any]]] = {"memory": {}, "every": {}}
    for name, memory in _MEMORY.items():
        layers = [scaled_layer(name, scale) for scale in SCALES]
        every = curves["every"][name] = [numbers(_every_path(layer, x, memory)) for layer in layers]
        # The plain cell's one path runs through its weights.
        own = every if name == "rnn" else [numbers(_memory_path(layer, x)) for layer in layers]
        curves["memory"][name] = own
    return {"scales": SCALES, "units": UNITS, "forgetBias": FORGET_BIAS, "curves": curves}
