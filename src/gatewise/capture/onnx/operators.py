"""ONNX's operators that compute, and have no state."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from onnx import helper

from gatewise.capture.onnx.site import Site, kind_of
from gatewise.cells.onnx import ACTIVATIONS
from gatewise.graph import build, functions, views
from gatewise.graph.functions import amax, argmax, clip, floor, normalise, rounded, sqrt, where
from gatewise.graph.library import activations, convolution
from gatewise.graph.library.convolution import per_channel
from gatewise.graph.library.indexing import argsort, picked
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.symbol import FUNCTIONS, Kind, Symbol
from gatewise.runtime.model import UnsupportedError


def _with_defaults(function: Callable[..., Symbol], defaults: tuple[float, ...]) -> Callable[..., Symbol]:
    names = list(zip(("alpha", "beta"), defaults, strict=False))
    return lambda x, **given: function(x, *(given.get(name, default) for name, default in names))


def _as_kind(x: Symbol, kind: Kind) -> Symbol:
    if kind < x.kind:
        x = x != 0 if kind is Kind.BOOL else activations.truncated(x)
    return Symbol(x.node, kind=kind)


def _divide(a: Symbol, b: Symbol) -> Symbol:
    return _as_kind(a / b, max(a.kind, Kind.INTEGER))


# They take the node's inputs in order, and its attributes by name.
_ELEMENTWISE: dict[str, Callable[..., Symbol]] = {
    **{name: _with_defaults(*entry) for name, entry in ACTIVATIONS.items()},
    **{
        name: FUNCTIONS[name.lower()]
        for name in ("Exp", "Log", "Sqrt", "Abs", "Where", "Erf", "Sin", "Cos", "Atan", "Floor")
    },
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "Neg", "Pow")},
    **{name: getattr(activations, name.lower()) for name in ("Gelu", "Mish", "Sign", "Expm1", "Log1p")},
    **{name.capitalize(): function for name, function in activations.TRIGONOMETRY.items()},
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: a - activations.truncated(a / b) * b if fmod else a % b,
    "Round": rounded,
    "Ceil": lambda x: -floor(-x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": operator.eq,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.ne,
    "Not": operator.invert,
    "IsNaN": lambda x: x != x,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        (x == -np.inf) & detect_negative | (x == np.inf) & detect_positive
    ),
    "Max": lambda *values: reduce(functions.maximum, values),
    "Min": lambda *values: reduce(functions.minimum, values),
    "Sum": lambda *values: reduce(operator.add, values),
    "Mean": lambda *values: reduce(operator.add, values) / len(values),
    "Reciprocal": lambda x: 1 / x,
    "PRelu": activations.leaky_relu,
    "Selu": lambda x, **given: activations.selu(
        x, **{key.replace("gamma", "scale"): v for key, v in given.items()}
    ),
    "Celu": lambda x, alpha=1.0: where(x > 0, x, alpha * activations.expm1(x / alpha)),
    "HardSwish": lambda x: x * activations.hard_sigmoid(x),
    "Swish": lambda x, alpha=1.0: x * functions.sigmoid(alpha * x),
}
# (the value, the axes, whether they stay) -> the result
_REDUCTIONS: dict[str, Callable[..., Symbol]] = {
    "Sum": Symbol.sum,
    "Mean": Symbol.mean,
    "Max": amax,
    "Min": lambda x, *how: -amax(-x, *how),
    "SumSquare": lambda x, *how: (x * x).sum(*how),
    "L1": lambda x, *how: abs(x).sum(*how),
    "L2": lambda x, *how: sqrt((x * x).sum(*how)),
    "LogSum": lambda x, *how: functions.log(x.sum(*how)),
    "LogSumExp": functions.logsumexp,
    "Prod": activations.product,
}


def _reduce(function: Callable[..., Symbol], site: Site) -> Symbol:
    x, axes = site[0], np.ravel(site.setting("axes", 1, [])).tolist()
    whole = [] if site.settings.get("noop_with_empty_axes") else list(range(x.ndim))
    return _as_kind(function(x, axes or whole, bool(site.settings.get("keepdims", 1))), x.kind)


def _arg_extreme(sign: int, site: Site) -> Symbol:
    x, axis, keeps = site[0] * sign, site.settings.get("axis", 0), bool(site.settings.get("keepdims", 1))
    if site.settings.get("select_last_index"):
        return x.shape[axis] - 1 - argmax(x.moved(lambda node: views.flip(node, axis)), axis, keeps)
    return argmax(x, axis, keeps)


def _top_k(site: Site) -> list[Symbol]:
    x, axis = site[0], site.settings.get("axis", -1)
    order = argsort(
        x, axis, int(np.ravel(site.setting("k", 1))[0]), descending=bool(site.settings.get("largest", 1))
    )
    return [picked(x, order, axis), order]


def _softmax(function: Callable[..., Symbol], site: Site) -> Symbol:
    x = site[0]
    if site.version >= 13:
        return function(x, site.settings.get("axis", -1))
    return function(x, range(site.settings.get("axis", 1) % x.ndim, x.ndim))


def _cumsum(site: Site) -> Symbol:
    x, axis = site[0], int(site.constant(1).item())
    turned = (
        (lambda a: a.moved(lambda node: views.flip(node, axis)))
        if site.settings.get("reverse")
        else lambda a: a
    )
    total = turned(functions.cumsum(turned(x), axis))
    return total - x if site.settings.get("exclusive") else total


def _gemm(site: Site) -> Symbol:
    a, b = (site[at].T if site.settings.get(key) else site[at] for at, key in enumerate(("transA", "transB")))
    product = Symbol(build.matmul(a.node, b.node)) * site.settings.get("alpha", 1)
    return product + site[2] * site.settings.get("beta", 1) if site.has(2) else product


def _window(
    site: Site, taps: Sequence[int], *, transposed: bool = False
) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """The padding, strides and dilations of a convolution or a pool."""
    settings, rank = site.settings, len(taps)
    strides, dilations = (settings.get(key, [1] * rank) for key in ("strides", "dilations"))
    amounts, mode, sizes = (
        settings.get("pads", [0] * 2 * rank),
        settings.get("auto_pad", "NOTSET"),
        site[0].shape[2:],
    )
    padding = list(zip(amounts[:rank], amounts[rank:], strict=True))
    extra = settings.get("output_padding", [0] * rank)
    if mode.startswith("SAME") or "output_shape" in settings:
        wanted = settings.get(
            "output_shape", [size * step for size, step in zip(sizes, strides, strict=True)]
        )[-rank:]
        for at, (size, tap, step, gap) in enumerate(zip(sizes, taps, strides, dilations, strict=True)):
            reach = (tap - 1) * gap + 1
            total = max(0, (-(-size // step) - 1) * step + reach - size)
            total = (size - 1) * step + extra[at] + reach - wanted[at] if transposed else total
            padding[at] = (total // 2, total - total // 2)[:: 1 if mode == "SAME_UPPER" else -1]  # type: ignore[assignment]
    return (
        [(before, after - more) for (before, after), more in zip(padding, extra, strict=True)],
        strides,
        dilations,
    )


def convolved(
    site: Site, x: Node, weight: Node, bias: Symbol | None = None, *, transposed: bool = False
) -> Symbol:
    function = convolution.transposed_convolution if transposed else convolution.convolution
    y = Symbol(
        function(
            x, weight, *_window(site, weight.shape[2:], transposed=transposed), site.settings.get("group", 1)
        )
    )
    return y if bias is None else y + by_channel(bias, y)


def _convolution(site: Site, *, transposed: bool = False) -> Symbol:
    return convolved(
        site, site.node(0), site.node(1), site[2] if site.has(2) else None, transposed=transposed
    )


def by_channel(values: Symbol, x: Symbol) -> Symbol:
    return Symbol(per_channel(values.node, x.ndim - 2))


def _pool(op: Op, site: Site) -> Symbol:
    taps, settings = site.settings["kernel_shape"], site.settings
    options = {
        "ceil_mode": bool(settings.get("ceil_mode")),
        "counts_padding": bool(settings.get("count_include_pad")),
    }
    padding, strides, dilations = _window(site, taps)
    return Symbol(convolution.pool(op, site.node(0), taps, padding, strides, dilations, **options))


def _lp_pool(site: Site, *, is_global: bool = False) -> Symbol:
    order = site.settings.get("p", 2)
    powers = abs(site[0]) ** order
    if is_global:
        return powers.sum(range(2, powers.ndim), True) ** (1 / order)
    taps = site.settings["kernel_shape"]
    if site.settings.get("ceil_mode"):
        raise UnsupportedError("it cannot have ceil_mode")
    return (Symbol(convolution.pool(Op.SUM, powers.node, taps, *_window(site, taps))) * prod(taps)) ** (
        1 / order
    )


def _local_response_norm(site: Site) -> Symbol:
    x, settings, size = site[0], site.settings, site.settings["size"]
    squares = views.move_axis((x * x).node, 1, -1)
    means = convolution.pool(Op.SUM, squares, [size], [((size - 1) // 2, size // 2)], [1], [1])
    divisor = settings.get("bias", 1) + settings.get("alpha", 1e-4) * Symbol(views.move_axis(means, -1, 1))
    return x / divisor ** settings.get("beta", 0.75)


def _hard_maximum(x: Symbol, axis: int | range) -> Symbol:
    if isinstance(axis, range):
        return _hard_maximum(x.reshape(*x.shape[: axis.start], -1), -1).reshape(x.shape)
    return 1.0 * (functions.positions(x.shape, axis) == argmax(x, axis, True))


def _one_hot(site: Site) -> Symbol:
    depth, (off, on), index = (
        int(site.constant(1).item()),
        site.constant(2).tolist(),
        _as_kind(site[0], Kind.INTEGER),
    )
    hot = where(index < 0, index + depth, index)[..., None] == functions.positions([depth], 0)
    moved = views.move_axis(where(hot, on, off).node, -1, site.settings.get("axis", -1))
    return Symbol(moved, kind=kind_of(site.constant(2).dtype))


def _layer_norm(site: Site, *, centres: bool = True) -> Symbol:
    x, eps = site[0], site.settings.get("epsilon", 1e-5)
    axes = range(site.settings.get("axis", -1) % x.ndim, x.ndim)
    normal = normalise(x, eps, axes) if centres else x * (1 / sqrt((x * x).mean(axes, True) + eps))
    scaled = normal * site[1]
    return scaled + site[2] if site.has(2) else scaled


def _group_norm(site: Site) -> Symbol:
    x = site[0]
    groups = site.settings.get("num_groups", x.shape[1])
    grouped = normalise(
        x.reshape(x.shape[0], groups, -1, *x.shape[2:]),
        site.settings.get("epsilon", 1e-5),
        range(2, x.ndim + 1),
    )
    # Before version 21, the gain and the shift had a value for each group.
    gain, shift = (site[at].reshape(groups, -1, *[1] * (x.ndim - 2)) for at in (1, 2))
    return (grouped * gain + shift).reshape(x.shape)


def _batch_norm(site: Site) -> Symbol:
    if site.settings.get("training_mode"):
        raise UnsupportedError("it is in training mode")
    x, (gain, shift, mean, variance) = site[0], site.symbols[1:]
    scale = gain / sqrt(variance + site.settings.get("epsilon", 1e-5))
    return x * by_channel(scale, x) + by_channel(shift - mean * scale, x)


def _lp_normalisation(site: Site) -> Symbol:
    norm = _REDUCTIONS[f"L{site.settings.get('p', 2)}"](site[0], site.settings.get("axis", -1), True)
    return where(norm == 0, 0, site[0] / norm)


def _cast(site: Site) -> Symbol:
    like = (
        site.inputs[1] if site.has(1) else np.empty(0, helper.tensor_dtype_to_np_dtype(site.settings["to"]))
    )
    if isinstance(like, Symbol):
        return _as_kind(site[0], like.kind)
    site.assembly.is_approximate |= kind_of(like.dtype) is Kind.FLOAT and like.itemsize < 4
    return _as_kind(site[0], kind_of(like.dtype))


def _dropout(site: Site) -> Symbol:
    if site.has(2) and site.constant(2):
        raise UnsupportedError("it is in training mode")
    return site[0]


def product(a: Symbol, b: Symbol) -> Symbol:
    return Symbol(build.matmul(a.node, b.node), kind=max(a.kind, b.kind))


RULES: dict[str, Callable[[Site], Any]] = {
    **{name: lambda site, f=f: f(*site.symbols, **site.settings) for name, f in _ELEMENTWISE.items()},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "Clip": lambda site: clip(
        site[0],
        *(site[at] if site.has(at) else site.settings.get(key) for at, key in ((1, "min"), (2, "max"))),
    ),
    "ArgMax": partial(_arg_extreme, 1),
    "ArgMin": partial(_arg_extreme, -1),
    "TopK": _top_k,
    "Softmax": partial(_softmax, functions.softmax),
    "LogSoftmax": partial(_softmax, functions.log_softmax),
    "Hardmax": partial(_softmax, _hard_maximum),
    "OneHot": _one_hot,
    "CumSum": _cumsum,
    "MatMul": lambda site: product(site[0], site[1]),
    "Gemm": _gemm,
    "Einsum": lambda site: functions.einsum(site.settings["equation"], *site.symbols),
    "Conv": _convolution,
    "ConvTranspose": partial(_convolution, transposed=True),
    "MaxPool": partial(_pool, Op.MAX),
    "AveragePool": partial(_pool, Op.SUM),
    "LpPool": _lp_pool,
    "GlobalLpPool": partial(_lp_pool, is_global=True),
    "LRN": _local_response_norm,
    "GlobalAveragePool": lambda site: site[0].mean(range(2, site[0].ndim), True),
    "GlobalMaxPool": lambda site: amax(site[0], range(2, site[0].ndim), True),
    "LayerNormalization": _layer_norm,
    **dict.fromkeys(
        ("RMSNormalization", "SimplifiedLayerNormalization"), partial(_layer_norm, centres=False)
    ),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _group_norm),
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_normalisation,
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
}
