"""Element-wise functions that networks use between their layers."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from gatewise.graph.functions import (
    atan,
    clip,
    concat,
    cos,
    erf,
    exp,
    floor,
    log,
    rounded,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from gatewise.graph.symbol import Symbol


def leaky_relu(x: Symbol, slope: Symbol | float) -> Symbol:
    return where(x > 0, x, x * slope)


def expm1(x: Symbol) -> Symbol:
    is_small = abs(x) < 1
    half = tanh(0.5 * where(is_small, x, 0))
    return where(is_small, 2 * half / (1 - half), exp(x) - 1)


def log1p(x: Symbol) -> Symbol:
    total = 1 + x
    # What rounding the sum has lost.
    rest = ((x - (total - 1)) / total).detach()
    return log(total) + where(abs(x) < 1, rest, 0)


def elu(x: Symbol, alpha: float) -> Symbol:
    return where(x > 0, x, alpha * (exp(where(x > 0, 0, x)) - 1))


def selu(x: Symbol, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Symbol:
    return scale * elu(x, alpha)


def hard_tanh(x: Symbol, low: float, high: float) -> Symbol:
    """Unlike `clip`, it has no gradient at the bounds."""
    return where(x <= low, low, where(x >= high, high, x))


def hard_sigmoid(x: Symbol, slope: float = 1 / 6, offset: float = 0.5) -> Symbol:
    return clip(slope * x + offset, 0, 1)


def softsign(x: Symbol) -> Symbol:
    return x / (1 + abs(x))


def mish(x: Symbol) -> Symbol:
    return x * tanh(softplus(x))


def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def sign(x: Symbol) -> Symbol:
    return 1.0 * (x > 0) - (x < 0)


def truncated(x: Symbol) -> Symbol:
    return where(x < 0, -floor(-x), floor(x))


def safe_sqrt(x: Symbol) -> Symbol:
    """With a gradient of 0 at 0, as torch's norms have."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def product(x: Symbol, axes: Sequence[int], keepdims: bool = False) -> Symbol:
    """Of all elements along some axes, by halves."""
    for axis in (axis % x.ndim for axis in axes):
        while x.shape[axis] > 1:
            first, second, *rest = x.split(x.shape[axis] // 2, axis)
            x = concat([first * second, *rest], axis)
    return x.sum(axes, keepdims)


def atan2(y: Symbol, x: Symbol) -> Symbol:
    # The quotient that is at most 1 keeps both the value and the gradient finite.
    is_steep = abs(y) > abs(x)
    below = where(is_steep, y, where(x == 0, 1, x))
    angle = atan(where(is_steep, -x, y) / below)
    return angle + where(y < 0, -1, 1) * where(is_steep, math.pi / 2, where(x < 0, math.pi, 0))


# The functions that torch and ONNX name alike, apart from letter case.
TRIGONOMETRY = {
    "tan": lambda x: sin(x) / cos(x),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: atan2(sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "asinh": lambda x: where(x < 0, -1, 1) * log1p(where(x < 0, -x, x) + x * x / (1 + sqrt(1 + x * x))),
    "acosh": lambda x: log(x + sqrt((x - 1) * (x + 1))),
    "atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
}


def log_gamma(x: Symbol) -> Symbol:
    """Stirling's series, ten further on where it is exact to rounding; by reflection below 0."""
    positive = where(x < 0, 1 - x, x)
    is_small = positive < 10
    rising = reduce(operator.mul, (where(is_small, positive + at, 1) for at in range(10)))
    z = where(is_small, positive + 10, positive)
    terms = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
    series = reduce(lambda total, term: total / (z * z) + term, terms, -691 / 360360 + 1 / (156 * z * z)) / z
    value = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + series - log(rising)
    return where(x < 0, log(math.pi / abs(sin(math.pi * where(x < 0, x - rounded(x), 0.5)))) - value, value)
