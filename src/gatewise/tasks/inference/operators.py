"""The operations of a recorded network, in NumPy. Where ONNX has one, it has that name and meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gatewise.tasks.inference import kernels

Array = np.ndarray


def _constant(values: list[str], shape: list[int], dtype: str) -> Array:
    """The values are text, because JSON has no infinity."""
    parse = float if dtype.startswith("float") else int
    return np.array([parse(value) for value in values], dtype).reshape(shape)


def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    product = x.reshape(-1, x.shape[-1]) @ weight.T
    if bias is not None:
        product += bias
    return product.reshape(*x.shape[:-1], len(weight))


def _softmax(x: Array, axis: int) -> Array:
    weights = x - x.max(axis, keepdims=True)
    np.exp(weights, out=weights)
    weights *= 1 / weights.sum(axis, keepdims=True)
    return weights


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted


def _slice(x: Array, start: Array | None, stop: Array | None, axis: int, step: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def _gather(x: Array, index: Array, axis: int) -> Array:
    if np.ndim(index) and x.flags.c_contiguous:
        return x.take(index, axis)
    # A single index gives a view.
    return x[(slice(None),) * axis + (index if np.ndim(index) else int(index),)]


def _bag_sum(table: Array, members: Array, starts: Array) -> Array:
    """For each bag of row numbers, the sum of those rows. Bag `i` has the members from `starts[i]` on."""
    lengths = np.diff(starts, append=len(members))
    # With the longest bags first, those that have one more member are a run from the start.
    order = np.argsort(-lengths, kind="stable")
    firsts, sums = starts[order], np.zeros((len(starts), table.shape[1]), table.dtype)
    for step, count in enumerate(np.searchsorted(-lengths[order], -np.arange(lengths.max(initial=0)))):
        sums[:count] += table.take(members[firsts[:count] + step], 0)
    return sums.take(np.argsort(order), 0)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, keepdims: function(x, tuple(axes), keepdims=bool(keepdims))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "Cast": lambda x, to: np.asarray(x, to, "C"),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "FloorDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "Pow": lambda a, b: a**b,
    "Min": lambda a, b: np.minimum(a, b),
    "Max": lambda a, b: np.maximum(a, b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Equal": lambda a, b: a == b,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Not": lambda x: ~x,
    "Where": np.where,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
    "IsNaN": np.isnan,
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Cos": np.cos,
    "Asinh": np.arcsinh,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "Gelu": kernels.gelu,
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis, keepdims=bool(keepdims)),
    "CumSum": lambda x, axis: x.cumsum(axis),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Size": lambda x, axis: np.int64(x.shape[axis]),
    "Range": lambda start, stop, step: np.arange(start, stop, step, dtype=np.int64),
    "Reshape": lambda x, *sizes: x.reshape(sizes),
    "Expand": lambda x, *sizes: np.broadcast_to(x, sizes),
    "Unsqueeze": np.expand_dims,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": np.take_along_axis,
    "MatMul": lambda a, b: a @ b,
    "Linear": _linear,
    "BagSum": _bag_sum,
    "Recurrence": kernels.recurrence,
    "Item": lambda results, number: results[number],
}
