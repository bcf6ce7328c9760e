"""ONNX's three recurrent operators with all their attributes, as cells. Gates are in ONNX's order."""

from collections.abc import Callable

from gatewise.graph import functions
from gatewise.graph.cell import cell
from gatewise.graph.library import activations
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol

# Each function with the defaults of its alpha and beta, as far as it takes them.
ACTIVATIONS: dict[str, tuple[Callable[..., Symbol], tuple[float, ...]]] = {
    "Relu": (functions.relu, ()),
    "Tanh": (functions.tanh, ()),
    "Sigmoid": (functions.sigmoid, ()),
    "Softplus": (functions.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "LeakyRelu": (activations.leaky_relu, (0.01,)),
    "Elu": (activations.elu, (1.0,)),
    "ThresholdedRelu": (lambda x, alpha: functions.where(x <= alpha, 0, x), (1.0,)),
    "HardSigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * functions.tanh(beta * x), (1.0, 1.0)),
}

# A name from the table, and the values of its alpha and beta.
Activation = tuple[str, tuple[float, ...]]


def _activated(activation: Activation, x: Symbol, clip: float | None) -> Symbol:
    name, values = activation
    return ACTIVATIONS[name][0](x if clip is None else functions.clip(x, -clip, clip), *values)


@cell
def onnx_rnn(
    p: Parameters, x: Symbol, h: Symbol, *, activations: tuple[Activation], clip: float | None
) -> Symbol:
    return _activated(activations[0], p.linear("ih", x) + p.linear("hh", h), clip)


@cell(keep="z")
def onnx_gru(
    p: Parameters,
    x: Symbol,
    h: Symbol,
    *,
    activations: tuple[Activation, ...],
    clip: float | None,
    linear_before_reset: bool,
) -> Symbol:
    (xz, xr, xn), (hz, hr, hn) = p.linear("ih", x, parts=3), p.linear("hh", h, parts=3)
    z, r = p.show(z=_activated(activations[0], xz + hz, clip), r=_activated(activations[0], xr + hr, clip))
    past = r * hn if linear_before_reset else p.linear("hh", r * h, parts=3).chunk(3)[2]
    n = p.show(n=_activated(activations[1], xn + past, clip))
    return (1 - z) * n + z * h


@cell(state=("h", "c"), write="i")
def onnx_lstm(
    p: Parameters,
    x: Symbol,
    h: Symbol,
    c: Symbol,
    *,
    activations: tuple[Activation, ...],
    clip: float | None,
    input_forget: bool,
    peepholes: bool,
) -> tuple[Symbol, ...]:
    def gate(name: str, value: Symbol, memory: Symbol) -> Symbol:
        seen = value + p.parameter(f"weight_c{name}") * memory if peepholes else value
        return _activated(activations[0], seen, clip)

    i, o, f, g = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
    i = gate("i", i, c)
    i, f, g = p.show(i=i, f=1 - i if input_forget else gate("f", f, c), g=_activated(activations[1], g, clip))
    c = f * c + i * g
    # As in ONNX Runtime, `clip` bounds what the gates see, and not the memory.
    return p.show(o=gate("o", o, c)) * _activated(activations[2], c, None), c
