"""ONNX's operators that compute, and have no state."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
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
    **{name: getattr(activations, name.lower()) for name in ("Gelu", "Mish", "Sign")},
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


def _convolved(
    site: Site, x: Node, weight: Node, bias: Symbol | None = None, *, transposed: bool = False
) -> Symbol:
    function = convolution.transposed_convolution if transposed else convolution.convolution
    y = Symbol(
        function(
            x, weight, *_window(site, weight.shape[2:], transposed=transposed), site.settings.get("group", 1)
        )
    )
    return y if bias is None else y + _by_channel(bias, y)


def _convolution(site: Site, *, transposed: bool = False) -> Symbol:
    return _convolved(
        site, site.node(0), site.node(1), site[2] if site.has(2) else None, transposed=transposed
    )


def _by_channel(values: Symbol, x: Symbol) -> Symbol:
    return Symbol(per_channel(values.node, x.ndim - 2))


def _pool(op: Op, site: Site) -> Symbol:
    taps, settings = site.settings["kernel_shape"], site.settings
    options = {
        "ceil_mode": bool(settings.get("ceil_mode")),
        "counts_padding": bool(settings.get("count_include_pad")),
    }
    padding, strides, dilations = _window(site, taps)
    return Symbol(convolution.pool(op, site.node(0), taps, padding, strides, dilations, **options))


def _layer_norm(site: Site, *, centres: bool = True) -> Symbol:
    x, eps = site[0], site.settings.get("epsilon", 1e-5)
    axes = range(site.settings.get("axis", -1) % x.ndim, x.ndim)
    scaled = (normalise(x, eps, axes) if centres else x * (1 / sqrt((x * x).mean(axes, True) + eps))) * site[
        1
    ]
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
    return x * _by_channel(scale, x) + _by_channel(shift - mean * scale, x)


def _lp_normalisation(site: Site) -> Symbol:
    norm = _REDUCTIONS[f"L{site.settings.get('p', 2)}"](site[0], site.settings.get("axis", -1), True)
    return where(norm == 0, 0, site[0] / norm)


def _cast(site: Site) -> Symbol:
    like = (
        site.inputs[1] if site.has(1) else np.empty(0, helper.tensor_dtype_to_np_dtype(site.settings["to"]))
    )
    kind = like.kind if isinstance(like, Symbol) else kind_of(like.dtype)
    site.assembly.is_approximate |= kind is Kind.FLOAT and getattr(like, "itemsize", 4) < 4
    return _as_kind(site[0], kind)


def _dropout(site: Site) -> Symbol:
    if site.has(2) and site.constant(2):
        raise UnsupportedError("it is in training mode")
    return site[0]


def _along(site: Site, index: int, rank: int, axis: int) -> Symbol | float:
    """A scale or a zero point, which has one value, or one for each entry of an axis."""
    if not site.has(index):
        return 0.0
    own = site[index]
    return (
        own.reshape(-1, *[1] * (rank - 1 - axis % rank))
        if own.ndim == 1 and own.node.size > 1
        else own.reshape(())
        if own.node.size == 1
        else own
    )


def _centred(site: Site, index: int, zero: int, axis: int) -> Symbol:
    return 1.0 * site[index] - _along(site, zero, site[index].ndim, axis)


def _quantised(site: Site, x: Symbol, scale: int, axis: int = 1) -> Symbol:
    """`scale` is the position of that input, which the zero point follows."""
    limits = np.iinfo(
        site.constant(scale + 1).dtype
        if site.has(scale + 1)
        else helper.tensor_dtype_to_np_dtype(site.settings.get("output_dtype") or 2)
    )
    levels = rounded(x / _along(site, scale, x.ndim, axis)) + _along(site, scale + 1, x.ndim, axis)
    return Symbol(clip(levels, float(limits.min), float(limits.max)).node, kind=Kind.INTEGER)


def _dequantised(site: Site, index: int, axis: int) -> Symbol:
    """The input at `index`, which its scale and its zero point follow."""
    return _centred(site, index, index + 2, axis) * _along(site, index + 1, site[index].ndim, axis)


def _dynamic_quantise(site: Site) -> list[Symbol]:
    x = site[0]
    if site.has_trial_axes:
        # One scale for all frames and rows would mix them. Not rounding at all is nearer to the truth.
        site.assembly.is_approximate = True
        return [x, Symbol(views.constant(1)), Symbol(views.constant(0))]
    low, high = -functions.maximum(amax(-x), 0), functions.maximum(amax(x), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = rounded(clip(-low / scale, 0, 255))
    return [clip(rounded(x / scale) + zero, 0, 255), scale, zero]


def _quantised_convolution(site: Site) -> Symbol:
    scale = site[1] * site[4]
    y = _convolved(
        site, _centred(site, 0, 2, 1).node, _centred(site, 3, 5, 0).node, site[8] if site.has(8) else None
    )
    return _quantised(site, y * _by_channel(scale, y), 6)


def _product(a: Symbol, b: Symbol) -> Symbol:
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
    "CumSum": _cumsum,
    "MatMul": lambda site: _product(site[0], site[1]),
    "Gemm": _gemm,
    "Einsum": lambda site: functions.einsum(site.settings["equation"], *site.symbols),
    "Conv": _convolution,
    "ConvTranspose": partial(_convolution, transposed=True),
    "MaxPool": partial(_pool, Op.MAX),
    "AveragePool": partial(_pool, Op.SUM),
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
    "QuantizeLinear": lambda site: _quantised(site, site[0], 1, site.settings.get("axis", 1)),
    "DequantizeLinear": lambda site: _dequantised(site, 0, site.settings.get("axis", 1)),
    "DynamicQuantizeLinear": _dynamic_quantise,
    "MatMulInteger": lambda site: _product(_centred(site, 0, 2, -2), _centred(site, 1, 3, -1)),
    "ConvInteger": lambda site: _convolved(site, _centred(site, 0, 2, 1).node, _centred(site, 1, 3, 0).node),
    "QLinearMatMul": lambda site: _quantised(
        site, _product(_dequantised(site, 0, -2), _dequantised(site, 3, -1)), 6, -1
    ),
    "QLinearConv": _quantised_convolution,
}
