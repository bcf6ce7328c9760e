"""The functions that a cell's equations may use."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from gatewise.graph import build
from gatewise.graph.symbol import FUNCTIONS, Symbol, as_symbol, elementwise

_Function = TypeVar("_Function", bound=Callable[..., Symbol])


def _listed(function: _Function) -> _Function:
    FUNCTIONS[function.__name__] = function
    return function


FUNCTIONS.update(abs=abs, sum=Symbol.sum, mean=Symbol.mean)


@_listed
def sigmoid(x: Symbol) -> Symbol:
    return elementwise("sigmoid", x)


@_listed
def tanh(x: Symbol) -> Symbol:
    return elementwise("tanh", x)


@_listed
def exp(x: Symbol) -> Symbol:
    return elementwise("exp", x)


@_listed
def log(x: Symbol) -> Symbol:
    return elementwise("log", x)


@_listed
def sqrt(x: Symbol) -> Symbol:
    return elementwise("sqrt", x)


@_listed
def softplus(x: Symbol) -> Symbol:
    return elementwise("softplus", x)


@_listed
def log_sigmoid(x: Symbol) -> Symbol:
    return -softplus(-x)


@_listed
def silu(x: Symbol) -> Symbol:
    return x * sigmoid(x)


@_listed
def relu(x: Symbol) -> Symbol:
    return where(x <= 0, 0, x)


@_listed
def where(condition: Symbol, chosen: Symbol | float, other: Symbol | float) -> Symbol:
    """`chosen` where the condition is not 0, else `other`. A NaN on the side not taken stays there."""
    return elementwise("where", condition, chosen, other)


@_listed
def maximum(a: Symbol | float, b: Symbol | float) -> Symbol:
    return elementwise("maximum", a, b)


@_listed
def minimum(a: Symbol | float, b: Symbol | float) -> Symbol:
    return -maximum(-a, -b)


@_listed
def clip(x: Symbol, low: Symbol | float, high: Symbol | float) -> Symbol:
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


@_listed
def concat(values: Sequence[Symbol]) -> Symbol:
    """Values joined along their last axis."""
    symbols = [as_symbol(value) for value in values]
    return Symbol(build.concat([symbol.node for symbol in symbols]), max(1, *(s.ndim for s in symbols)))


@_listed
def normalise(x: Symbol, eps: float = 1e-5) -> Symbol:
    """Zero mean and unit variance along the last axis."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * (1 / sqrt((centred * centred).mean(-1, keepdims=True) + eps))
