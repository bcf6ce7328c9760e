"""The functions that a cell's equations may use without torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.ops import Op
from gatewise.graph.symbol import FUNCTIONS, Kind, Symbol, as_symbol, elementwise

_Function = TypeVar("_Function", bound=Callable[..., Symbol])


def _listed(function: _Function) -> _Function:
    FUNCTIONS[function.__name__] = function
    return function


def _primitive(op: Op, meaning: str) -> Callable[[Any], Symbol]:
    def function(x: Any) -> Symbol:
        return elementwise(op, x)

    function.__name__ = function.__qualname__ = op.value
    function.__doc__ = f"{meaning} of each element of `x`.\n\nExample:\n    y = {op.value}(x)"
    return _listed(function)


sigmoid, tanh = (
    _primitive(Op.SIGMOID, "The logistic function, 1 / (1 + exp(-x)),"),
    _primitive(Op.TANH, "The hyperbolic tangent"),
)
exp, log = _primitive(Op.EXP, "The exponential"), _primitive(Op.LOG, "The natural logarithm")
sqrt, softplus = (
    _primitive(Op.SQRT, "The square root"),
    _primitive(Op.SOFTPLUS, "The softplus, log(1 + exp(x)),"),
)
sin, cos = _primitive(Op.SIN, "The sine"), _primitive(Op.COS, "The cosine")
atan, erf = _primitive(Op.ATAN, "The inverse tangent"), _primitive(Op.ERF, "The error function")
rounded = _primitive(Op.ROUND, "The nearest whole number, or for a half the even one,")
FUNCTIONS.update(abs=abs, arctan=atan, rint=rounded)


@_listed
def log_sigmoid(x: Symbol) -> Symbol:
    """The logarithm of the sigmoid of `x`, without overflow.

    Example:
        log_f = log_sigmoid(p.linear("f", x))
    """
    return -softplus(-x)


@_listed
def silu(x: Symbol) -> Symbol:
    """The sigmoid linear unit: `x` times its sigmoid.

    Example:
        y = h * silu(p.linear("gate", x))
    """
    return x * sigmoid(x)


@_listed
def relu(x: Symbol) -> Symbol:
    """The rectifier: `x` where it is positive, else 0.

    Example:
        h = relu(p.linear("ih", x) + p.linear("hh", h))
    """
    return where(x <= 0, 0, x)


@_listed
def where(condition: Symbol, chosen: Symbol | float, other: Symbol | float) -> Symbol:
    """`chosen` where `condition` is not 0, else `other`. A NaN on the side not taken stays there.

    Example:
        v = where(v > 1, 0, v)
    """
    return elementwise(Op.WHERE, condition, chosen, other)


@_listed
def maximum(a: Symbol | float, b: Symbol | float) -> Symbol:
    """The larger of each pair of elements of `a` and `b`. A tie splits the gradient.

    Example:
        peak = maximum(0.9 * peak, x)
    """
    return elementwise(Op.MAXIMUM, a, b)


@_listed
def minimum(a: Symbol | float, b: Symbol | float) -> Symbol:
    """The smaller of each pair of elements of `a` and `b`. A tie splits the gradient.

    Example:
        h = minimum(h + x, 1)
    """
    return -maximum(-a, -b)


@_listed
def clip(x: Symbol, low: Symbol | float | None = None, high: Symbol | float | None = None) -> Symbol:
    """`x` held between `low` and `high`, of which either may be left out.

    Example:
        c = clip(c, -3, 3)
    """
    raised = x if low is None else where(x < low, low, x)
    return raised if high is None else where(raised > high, high, raised)


@_listed
def floor(x: Symbol) -> Symbol:
    """The largest whole number that is not above `x`.

    Example:
        phase = phase - floor(phase)
    """
    nearest = rounded(x)
    return nearest - (nearest > x)


@_listed
def floor_divide(a: Symbol | float, b: Symbol | float) -> Symbol:
    """Python's a // b."""
    x, y = as_symbol(a), as_symbol(b)
    quotient = floor(x / y)
    # The division may have rounded up to a whole number.
    result = quotient - ((x - quotient * y) * y < 0)
    result.kind = max(x.kind, y.kind)
    return result


@_listed
def remainder(a: Symbol | float, b: Symbol | float) -> Symbol:
    """Python's a % b."""
    return a - floor_divide(a, b) * b


@_listed
def concat(values: Sequence[Symbol], axis: int = -1) -> Symbol:
    """The `values` joined along an `axis`. A number counts as a vector of one.

    Example:
        h = tanh(p.linear("both", concat([x, h])))
    """
    symbols = [as_symbol(value) for value in values]
    rank = max(1, *(symbol.ndim for symbol in symbols))
    parts = [views.reshape(s.node, (1,) * (rank - s.ndim) + s.shape) for s in symbols]
    return Symbol(views.concat(parts, axis), kind=max(symbol.kind for symbol in symbols))


@_listed
def normalise(x: Symbol, eps: float = 1e-5, axis: int | Sequence[int] = -1) -> Symbol:
    """`x` with zero mean and unit variance along an `axis`. `eps` is added to the variance.

    Example:
        h = tanh(normalise(p.linear("hh", h)))
    """
    centred = x - x.mean(axis, keepdims=True)
    return centred * (1 / sqrt((centred * centred).mean(axis, keepdims=True) + eps))


@_listed
def amax(x: Symbol, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
    """The largest element of `x` along an `axis`, several, or all. With `keepdims` they stay, with size 1.

    Example:
        h = h / amax(abs(h))
    """
    return x.reduced(Op.MAX, axis, keepdims)


def positions(shape: Sequence[int], axis: int) -> Symbol:
    """0, 1, 2 and so on along one axis of `shape`."""
    axis %= len(shape)
    return Symbol(views.spread(build.table(np.arange(shape[axis])), [axis], tuple(shape)), kind=Kind.INTEGER)


@_listed
def argmax(x: Symbol, axis: int = -1, keepdims: bool = False) -> Symbol:
    """The index of the first largest element of `x` along an `axis`, which stays with `keepdims`. NaN counts
    as the largest.

    Example:
        choice = argmax(p.linear("scores", h))
    """
    x = x.detach()
    is_largest = (x == amax(x, axis, True)) | (x != x)
    return -amax(where(is_largest, -positions(x.shape, axis), -x.shape[axis]), axis, keepdims)


def _less_largest(x: Symbol, axis: int | Sequence[int]) -> Symbol:
    largest = amax(x.detach(), axis, True)
    return x - where(abs(largest) == math.inf, 0, largest)


@_listed
def softmax(x: Symbol, axis: int | Sequence[int] = -1) -> Symbol:
    """The exponentials of `x`, scaled to add up to 1 along an `axis`.

    Example:
        read = softmax(memory @ query) @ memory
    """
    powers = exp(_less_largest(x, axis))
    return powers * (1 / powers.sum(axis, True))


@_listed
def log_softmax(x: Symbol, axis: int | Sequence[int] = -1) -> Symbol:
    """The logarithm of the softmax of `x` along an `axis`, without overflow.

    Example:
        log_chances = log_softmax(p.linear("scores", h))
    """
    shifted = _less_largest(x, axis)
    return shifted - log(exp(shifted).sum(axis, True))


@_listed
def logsumexp(x: Symbol, axis: int | Sequence[int] = -1, keepdims: bool = False) -> Symbol:
    """The logarithm of the summed exponentials of `x` along an `axis`, which stays with `keepdims`.

    Example:
        alpha = x + logsumexp(alpha[:, None] + transitions, axis=0)
    """
    largest = amax(x.detach(), axis, keepdims)
    return log(exp(_less_largest(x, axis)).sum(axis, keepdims)) + where(abs(largest) == math.inf, 0, largest)


@_listed
def cumsum(x: Symbol, axis: int = -1) -> Symbol:
    """The running sum of `x` along an `axis`.

    Example:
        master_forget = cumsum(softmax(p.linear("f", x)))
    """
    return x.moved(lambda node: build.cumsum(node, axis))


@_listed
def einsum(equation: str, *operands: Symbol) -> Symbol:
    """The sums of products that an `equation` spells, as in NumPy. `operands` are contracted from left to
    right.

    Example:
        y = einsum("hk,hkv->hv", query, memory)
    """
    terms, arrow, result = equation.replace(" ", "").partition("->")
    nodes = [as_symbol(operand).node for operand in operands]

    def labels(term: str, rank: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]

    listed = [labels(term, node.rank) for term, node in zip(terms.split(","), nodes, strict=True)]
    spread = sorted({label for own in listed for label in own if isinstance(label, int)})
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    wanted = labels(result, len(result) - 3 + len(spread))
    if len(nodes) == 1:
        nodes, listed = [*nodes, views.constant(1)], [*listed, []]
    node, own = nodes[0], listed[0]
    for at in range(1, len(nodes)):
        later = {label for other in (wanted, *listed[at + 1 :]) for label in other}
        kept = wanted if at == len(nodes) - 1 else [a for a in dict.fromkeys(own + listed[at]) if a in later]
        node, own = build.contract(node, own, nodes[at], listed[at], kept), kept
    return Symbol(node)
