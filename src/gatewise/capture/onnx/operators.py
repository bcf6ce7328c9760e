"""What ONNX's operators without a state do to tracked tensors."""

import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from gatewise.capture.tracker import Tracked, Tracker
from gatewise.cells.onnx import ACTIVATIONS
from gatewise.graph import activations, functions
from gatewise.graph.symbol import FUNCTIONS, Symbol
from gatewise.runtime.model import UnsupportedError


def _power(x: Symbol, exponent: Symbol) -> Symbol:
    if exponent.node.op != "constant":
        raise UnsupportedError("an exponent has to be one constant")
    return x**exponent.node.attr


def _with_defaults(function: Callable[..., Symbol], defaults: tuple[float, ...]) -> Callable[..., Symbol]:
    names = list(zip(("alpha", "beta"), defaults, strict=False))
    return lambda x, **given: function(x, *(given.get(name, default) for name, default in names))


# They take the node's inputs in order, and its attributes by name.
ELEMENTWISE: dict[str, Callable[..., Symbol]] = {
    **{name: _with_defaults(*entry) for name, entry in ACTIVATIONS.items()},
    **{name: FUNCTIONS[name.lower()] for name in ("Exp", "Log", "Sqrt", "Abs", "Where")},
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Neg")},
    **{name: getattr(activations, name.lower()) for name in ("Erf", "Gelu", "Mish")},
    "Div": operator.truediv,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": operator.eq,
    "Max": lambda *values: reduce(functions.maximum, values),
    "Min": lambda *values: reduce(functions.minimum, values),
    "Sum": lambda *values: reduce(operator.add, values),
    "Reciprocal": lambda x: 1 / x,
    "Pow": _power,
    "PRelu": activations.leaky_relu,
    "Selu": lambda x, **given: activations.selu(
        x, **{key.replace("gamma", "scale"): v for key, v in given.items()}
    ),
    "HardSwish": lambda x: x * activations.hard_sigmoid(x),
}


def _constants(*values: Any) -> None:
    if any(isinstance(value, Tracked) for value in values):
        raise UnsupportedError("its weights depend on the input")


def _matmul(tracker: Tracker, name: str, x: Tracked, matrix: np.ndarray) -> Tracked:
    _constants(matrix)
    if matrix.ndim != 2:
        raise UnsupportedError("its weights are not a matrix")
    return tracker.linear(name, x, matrix.T, None)


def _gemm(
    tracker: Tracker,
    name: str,
    a: Tracked,
    b: np.ndarray,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tracked:
    _constants(b)
    product = _matmul(tracker, name, Tracked(a.labels.T) if transA else a, alpha * (b.T if transB else b))
    return (
        product
        if c is None
        else tracker.map(f"{name}bias", lambda y, c: y + (c if beta == 1 else beta * c), product, c)
    )


def _conv(
    tracker: Tracker, name: str, x: Tracked, weight: np.ndarray, bias: Any = None, **settings: Any
) -> Tracked:
    _constants(weight, bias)
    if weight.ndim != 3 or settings.get("strides", [1]) != [1]:
        raise UnsupportedError("a convolution has to run over time alone, with a stride of 1")
    if settings.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID") and weight.shape[2] > 1:
        raise UnsupportedError("it is not causal: auto_pad pads both ends")
    (dilation,), padding = settings.get("dilations", [1]), settings.get("pads", [0, 0])
    return tracker.convolve(name, x, weight, bias, padding, dilation, settings.get("group", 1))


def _layer_norm(
    tracker: Tracker,
    name: str,
    x: Tracked,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tracked:
    if axis not in (-1, x.labels.ndim - 1):
        raise UnsupportedError("it normalises over more than the last axis")
    return tracker.affine(name, tracker.along(partial(functions.normalise, eps=epsilon), x), scale, bias)


def _batch_norm(tracker: Tracker, name: str, x: Tracked, *arrays: np.ndarray, **settings: Any) -> Tracked:
    _constants(*arrays)
    if settings.get("training_mode"):
        raise UnsupportedError("it is in training mode")
    gain, shift, mean, variance = arrays
    return tracker.batch_norm(name, x, gain, shift, mean, variance, settings.get("epsilon", 1e-5))


def _reduce(
    function: Callable[[Symbol], Symbol],
    tracker: Tracker,
    name: str,
    x: Tracked,
    axes: Any = None,
    keepdims: int = 1,
    **_: Any,
) -> Tracked:
    if axes is None or len(axes) != 1:
        raise UnsupportedError("it has to reduce exactly one axis")
    return tracker.reduce(function, x, int(axes[0]), bool(keepdims))


def _cast(tracker: Tracker, name: str, x: Tracked, *, to: int, **_: Any) -> Tracked:
    if to == TensorProto.BOOL:
        return tracker.map(name, lambda value: value != 0, x)
    if to not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        raise UnsupportedError(f"a stream computes in float32, not {TensorProto.DataType.Name(to)}")
    return x


def _dropout(
    tracker: Tracker, name: str, x: Tracked, ratio: Any = None, training: Any = False, **_: Any
) -> Tracked:
    if training:
        raise UnsupportedError("it is in training mode")
    return x


_OTHERS: dict[str, Callable[..., Tracked]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "ReduceSum": partial(_reduce, Symbol.sum),
    "ReduceMean": partial(_reduce, Symbol.mean),
    "Cast": _cast,
    "Dropout": _dropout,
}
_ALONG_AN_AXIS = {"Softmax": activations.softmax, "LogSoftmax": activations.log_softmax}


def apply(
    tracker: Tracker, name: str, op: str, inputs: list[Any], settings: Mapping[str, Any], version: int
) -> Tracked:
    """New weights go under `name`."""
    if op == "Clip":
        # Older opsets have the bounds as attributes.
        bounds = [bound if bound is None else float(bound) for bound in inputs[1:]]
        return tracker.map(name, lambda x: activations.clamp(x, *bounds, **settings), inputs[0])
    if op in ELEMENTWISE:
        return tracker.map(name, partial(ELEMENTWISE[op], **settings), *inputs)
    if op in _ALONG_AN_AXIS:
        axis = settings.get("axis", -1 if version >= 13 else 1)
        if version < 13 and axis not in (-1, inputs[0].labels.ndim - 1):
            raise UnsupportedError("it works over more than one axis")
        return tracker.along(_ALONG_AN_AXIS[op], inputs[0], axis)
    if op in _OTHERS:
        return _OTHERS[op](tracker, f"{name}.", *inputs, **settings)
    raise UnsupportedError("a stream has no such operation")
