"""Functions that networks use between their layers, in terms of a cell's operations."""

import math

from gatewise.graph.functions import clip, exp, log, maximum, minimum, softplus, tanh, where
from gatewise.graph.node import Node, make
from gatewise.graph.symbol import Symbol


def cut(node: Node, start: int, stop: int) -> Node:
    """A slice that stays above its argument. Sunk below, slices of slices could double a graph each time."""
    if stop - start == node.width:
        return node
    if node.op == "slice":
        return cut(node.args[0], node.attr + start, node.attr + stop)
    return make("slice", (node,), (1, stop - start), start)


def clamp(x: Symbol, min: Symbol | float | None = None, max: Symbol | float | None = None) -> Symbol:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def leaky_relu(x: Symbol, slope: Symbol | float) -> Symbol:
    return where(x < 0, x * slope, x)


def elu(x: Symbol, alpha: float) -> Symbol:
    return where(x < 0, alpha * (exp(x) - 1), x)


def selu(x: Symbol, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Symbol:
    return scale * elu(x, alpha)


def hard_sigmoid(x: Symbol, slope: float = 1 / 6, offset: float = 0.5) -> Symbol:
    return clip(slope * x + offset, 0, 1)


def softsign(x: Symbol) -> Symbol:
    return x / (1 + abs(x))


def mish(x: Symbol) -> Symbol:
    return x * tanh(softplus(x))


def erf(x: Symbol) -> Symbol:
    """Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    rest = series * exp(-x * x)
    return where(x < 0, rest - 1, 1 - rest)


def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _less_largest(x: Symbol) -> Symbol:
    largest = x.node
    while (size := largest.width) > 1:
        # The halves of an odd size overlap, which does not matter to a maximum.
        half = (size + 1) // 2
        largest = maximum(Symbol(cut(largest, 0, half)), Symbol(cut(largest, size - half, size))).node
    return x - Symbol(largest)


def softmax(x: Symbol) -> Symbol:
    powers = exp(_less_largest(x))
    return powers * (1 / powers.sum())


def log_softmax(x: Symbol) -> Symbol:
    shifted = _less_largest(x)
    return shifted - log(exp(shifted).sum())
