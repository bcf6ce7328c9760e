"""torch's operators as functions of symbols, by name. Any other is split up by torch until these serve.

Views need no rule. Each function takes its operator's arguments, and gives a result for each of its tensors.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gatewise.compat import pytree
from gatewise.graph import build, functions, views
from gatewise.graph.functions import (
    amax,
    argmax,
    clip,
    exp,
    floor,
    log,
    maximum,
    minimum,
    positions,
    sqrt,
    where,
)
from gatewise.graph.library import activations, linear_algebra
from gatewise.graph.library.activations import safe_sqrt
from gatewise.graph.library.convolution import pad
from gatewise.graph.library.indexing import argsort, picked, scattered
from gatewise.graph.library.rearranging import combined_at, rearranged
from gatewise.graph.node import Node
from gatewise.graph.strides import Strided
from gatewise.graph.symbol import FUNCTIONS, Kind, Symbol, as_symbol


class Known(Symbol):
    """A tensor that does not depend on the inputs, so that a rule may look at its values."""

    def __init__(self, node: Node, kind: Kind, tensor: Tensor) -> None:
        super().__init__(node, kind=kind)
        self.tensor = tensor


class _Current(threading.local):
    """The tracer that is running a rule, and what the operator itself has given."""

    tracer: Any = None
    result: Any = None


current = _Current()


@contextmanager
def running(tracer: Any, result: Any) -> Iterator[None]:
    before, current.tracer, current.result = (current.tracer, current.result), tracer, result
    try:
        yield
    finally:
        current.tracer, current.result = before


def _axes(x: Symbol, dim: Any) -> list[int]:
    if not x.ndim:
        return []
    return list(range(x.ndim)) if dim is None or dim == [] else [dim] if isinstance(dim, int) else list(dim)


def _reduction(function: Callable[..., Symbol]) -> Callable[..., Symbol]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdim)


def _arg_extreme(sign: int, x: Symbol, dim: int | None = None, keepdim: bool = False) -> Symbol:
    return argmax(sign * x.reshape(-1), 0) if dim is None or not x.ndim else argmax(sign * x, dim, keepdim)


def _extreme(sign: int, x: Symbol, dim: Any = None, keepdim: bool = False) -> Any:
    """Along one axis, only the first of equal elements gets a gradient."""
    if isinstance(dim, Symbol):
        return (maximum if sign > 0 else minimum)(x, dim)
    if dim is None:
        return sign * amax(sign * x)
    index = argmax(sign * x, dim, True)
    return picked(x, index, dim) if current.tracer.is_differentiable else sign * amax(sign * x, dim), index


def _variance(
    x: Symbol, dim: Any = None, unbiased: Any = True, keepdim: bool = False, *, correction: Any = None
) -> Symbol:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    centred = x - x.mean(_axes(x, dim), True)
    total = (centred * centred).sum(_axes(x, dim), keepdim)
    return total / (x.node.size // total.node.size - (unbiased if correction is None else correction))


def _norm(x: Symbol, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Symbol:
    axes, order = _axes(x, dim), 2 if order is None else order
    if abs(order) == math.inf:
        return math.copysign(1, order) * amax(math.copysign(1, order) * abs(x), axes, keepdim)
    if order == 0:
        return (x != 0).sum(axes, keepdim)
    return (
        safe_sqrt((x * x).sum(axes, keepdim))
        if order == 2
        else (abs(x) ** order).sum(axes, keepdim) ** (1 / order)
    )


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode == "floor":
        return functions.floor_divide(a, b)
    return activations.truncated(as_symbol(a) / b) if rounding_mode else as_symbol(a) / b


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    smooth = functions.softplus(x * beta) / beta
    return (
        smooth
        if threshold >= 20 and current.result.dtype is not torch.float64
        else where(x * beta > threshold, x, smooth)
    )


def _log_add_exp(a: Symbol, b: Symbol) -> Symbol:
    is_infinite = (a == b) & (abs(a) == math.inf)
    return maximum(a, b) + functions.softplus(-abs(where(is_infinite, 0, a - b)))


def _running(combine: Callable[[Symbol, Symbol], Symbol], neutral: float, x: Symbol, dim: int) -> Symbol:
    """By doubling the distance, which takes few operations and no division."""
    for shift in (1 << power for power in range((x.shape[dim] - 1).bit_length())):
        padding = [(shift, -shift), *[(0, 0)] * (x.ndim - 1 - dim % x.ndim)]
        x = combine(x, Symbol(pad(x.node, padding, neutral)))
    return x


def _running_extreme(sign: int, x: Symbol, dim: int) -> tuple[Symbol, Symbol]:
    """Of equal elements, the last counts."""
    is_record = sign * x == _running(maximum, -math.inf, sign * x.detach(), dim)
    index = _running(maximum, 0, where(is_record, positions(x.shape, dim), 0), dim)
    return picked(x, index, dim), index


def _ranked(x: Symbol, rank: int, dim: int = -1, keepdim: bool = False) -> tuple[Symbol, Symbol]:
    index = argsort(x, dim, rank, descending=False).split([rank - 1, 1], dim)[1]
    return picked(x, index, dim), index


def _median(x: Symbol, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        raise ValueError("it needs an axis")
    value, index = _ranked(x, (x.shape[dim] + 1) // 2, dim)
    return where((x != x).sum([dim], True) > 0, math.nan, value), index


def _search(
    ordered: Symbol, values: Symbol, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Symbol:
    if sorter is not None:
        raise ValueError("gatewise has it without a sorter")
    ordered, values = ordered[..., None, :], as_symbol(values)[..., None]
    return (ordered <= values if right or side == "right" else ordered < values).sum(-1)


def _sort(x: Symbol, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[Symbol, Symbol]:
    return _top(x, x.shape[dim], dim, descending)


def _top(
    x: Symbol, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Symbol, Symbol]:
    order = argsort(x, dim, count, descending=largest)
    return picked(x, order, dim), order


def _moves(name: str, *data: int) -> Callable[..., Symbol]:
    """For an operator that only moves the elements of these arguments. torch runs it on their positions."""

    def rule(*args: Any, **keywords: Any) -> Symbol:
        def real(value: Symbol) -> Tensor:
            if not isinstance(value, Known):
                raise ValueError("its indices have to be constants")
            return value.tensor.cpu()

        def on_labels(*labels: Any) -> list[Any]:
            own = dict(zip(data, (torch.from_numpy(array).double() for array in labels), strict=True))
            given = [
                own[at] if at in own else pytree.tree_map_only(Symbol, real, arg)
                for at, arg in enumerate(args)
            ]
            return [getattr(torch.ops.aten, name)(*given, **keywords).numpy()]

        return Symbol(rearranged(on_labels, [args[at].node for at in data])[0], kind=args[0].kind)

    return rule


def _wrapped(index: Symbol, size: int) -> Symbol:
    return where(index < 0, index + size, index)


def _take(x: Symbol, dim: int, index: Symbol) -> Symbol:
    return x.moved(lambda node: build.gather(node, index.node, dim))


def _counts_up(index: Symbol, size: int) -> bool:
    return index.kind is Kind.INTEGER and index.node.size == size and current.tracer.is_range(index)


def _index(x: Symbol, indices: Sequence[Symbol | None]) -> Symbol:
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if all(isinstance(index, Known) for index in used.values()):
        return _moves("index", 0)(x, indices)
    if any(index.kind is Kind.BOOL for index in used.values()):
        raise ValueError("a mask as an index gives a size that depends on the values; use torch.where")
    if len(used) == 1:
        ((axis, index),) = used.items()
        return _take(x, axis, _wrapped(index, x.shape[axis]))
    # As in x[arange(batch), chosen]: an index that counts up runs along its own axis.
    shape, whole = views.broadcast_shape([index.shape for index in used.values()]), Strided.dense(x.shape)
    strides, chosen = [0] * len(shape), {}
    for axis, index in used.items():
        if max(index.shape, default=0) == x.shape[axis] and _counts_up(index, x.shape[axis]):
            strides[len(shape) - index.ndim + index.shape.index(x.shape[axis])] += whole.strides[axis]
        else:
            chosen[axis] = _wrapped(index, x.shape[axis])
    rest = [axis for axis in range(x.ndim) if axis not in used]
    axes = [*zip(shape, strides, strict=True), *(whole.axes[axis] for axis in (*rest, *chosen))]
    result = x.moved(lambda node: views.view(node, Strided.of(axes)))
    for index in reversed(chosen.values()):
        spread = index.broadcast_to(shape).reshape(*shape, *[1] * (result.ndim - len(shape)))
        result = picked(result, spread.broadcast_to((*result.shape[:-1], 1)), -1)[..., 0]
    first = min(used) if max(used) - min(used) < len(used) else 0
    own = range(len(shape), result.ndim)
    return result.moved(lambda node: views.permute(node, [*own[:first], *range(len(shape)), *own[first:]]))


def _index_put(
    x: Symbol, indices: Sequence[Symbol | None], values: Symbol, accumulate: bool = False, *_: Any
) -> Symbol:
    (first, *others) = indices
    if first is not None and first.kind is Kind.BOOL and not others and values.node.size == 1:
        mask = first.reshape(*first.shape, *[1] * (x.ndim - first.ndim))
        return where(mask, values.reshape(()) + (x if accumulate else 0), x)
    if (
        len(indices) == 2
        and first is not None
        and others[0] is not None
        and others[0].shape == x.shape[:1]
        and _counts_up(first, x.shape[0])
    ):
        shape = (x.shape[0], 1, *x.shape[2:])
        index = _wrapped(others[0], x.shape[1]).reshape(-1, *[1] * (x.ndim - 1)).broadcast_to(shape)
        return scattered(
            x, index, values.broadcast_to((x.shape[0], *x.shape[2:])).reshape(shape), 1, adding=accumulate
        )
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(used) == 1 and not isinstance(index := used[max(used)], Known) and index.kind is Kind.INTEGER:
        before, after = x.shape[: max(used)], x.shape[max(used) + 1 :]
        own = values.broadcast_to((*before, *index.shape, *after)).reshape(*before, -1, *after)
        index = _wrapped(index, x.shape[len(before)]).reshape(-1, *[1] * len(after))
        return scattered(x, index.broadcast_to(own.shape), own, len(before), adding=accumulate)
    if accumulate and all(isinstance(index, Known) for index in used.values()):
        known = [index.tensor.cpu() if isinstance(index, Known) else None for index in indices]
        places = torch.ops.aten.index(torch.arange(x.node.size).reshape(x.shape), known).numpy()
        return Symbol(combined_at(x.node, places, values.broadcast_to(places.shape).node, operator.add))
    return _moves("index_put", 0, 2)(x, indices, values)


def _scatter(x: Symbol, dim: int, index: Symbol, values: Any, *, reduce: str | None = None) -> Symbol:
    if reduce not in (None, "add"):
        raise ValueError("a scatter can only replace or add")
    return scattered(x, index, as_symbol(values), dim, adding=bool(reduce))


def _triangle(sign: int, x: Symbol, diagonal: int = 0) -> Symbol:
    return where(sign * (positions(x.shape, -1) - positions(x.shape, -2) - diagonal) >= 0, x, 0)


def _diag_embed(x: Symbol, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Symbol:
    if (offset, dim1, dim2) != (0, -2, -1):
        return _moves("diag_embed", 0)(x, offset, dim1, dim2)
    return where(linear_algebra.identity(x.shape[-1]), x[..., None, :], 0)


def _roll(x: Symbol, shifts: Sequence[int], dims: Sequence[int] = ()) -> Symbol:
    if not dims:
        return _roll(x.reshape(-1), shifts, [0])
    for shift, dim in zip(shifts, dims, strict=True):
        x = functions.concat(
            x.split([-shift % x.shape[dim], x.shape[dim] - -shift % x.shape[dim]], dim)[::-1], dim
        )
    return x


def _repeat(x: Symbol, repeats: Sequence[int]) -> Symbol:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    woven = x.reshape([n for size in sizes for n in (1, size)])
    return woven.broadcast_to([n for pair in zip(repeats, sizes, strict=True) for n in pair])


def _concatenate(values: Sequence[Symbol], dim: int = 0) -> Symbol:
    return functions.concat([value for value in values if value.shape != (0,)] or values, dim)


def _pad(x: Symbol, amounts: Sequence[int], value: float = 0) -> Symbol:
    return x.moved(lambda node: pad(node, list(zip(amounts[::2], amounts[1::2], strict=True))[::-1], value))


def _product(a: Symbol, b: Symbol) -> Symbol:
    return Symbol(build.matmul(a.node, b.node))


def _added_product(start: Symbol, a: Symbol, b: Symbol, *, beta: float = 1, alpha: float = 1) -> Symbol:
    return _product(a, b) * alpha + start * beta if beta else _product(a, b) * alpha


def _solve(a: Symbol, b: Symbol, *, left: bool = True, **_: Any) -> Symbol:
    if left and b.shape in (a.shape[-1:], a.shape[:-1]):
        return linear_algebra.solve(a, b[..., None])[..., 0]
    return linear_algebra.solve(a, b) if left else _product(b, linear_algebra.inverse(a))


def _solve_triangular(
    a: Symbol, b: Symbol, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Symbol:
    sign = 1 if upper else -1
    triangle = (
        _triangle(sign, a, sign) + linear_algebra.identity(a.shape[-1])
        if unitriangular
        else _triangle(sign, a)
    )
    return linear_algebra.solve(triangle, b) if left else _product(b, linear_algebra.inverse(triangle))


def _cholesky(a: Symbol, *, upper: bool = False, **_: Any) -> Symbol:
    turned = linear_algebra.transposed if upper else lambda x: x
    return turned(linear_algebra.cholesky(turned(a)))


def _cholesky_solve(b: Symbol, factor: Symbol, upper: bool = False) -> Symbol:
    inverse = linear_algebra.inverse(_triangle(-1, linear_algebra.transposed(factor) if upper else factor))
    return _product(linear_algebra.transposed(inverse), _product(inverse, b))


def _log_determinant(a: Symbol) -> tuple[Symbol, Symbol]:
    factors = linear_algebra.determinant_factors(a)
    return reduce(operator.mul, map(activations.sign, factors)), reduce(
        operator.add, (log(abs(f)) for f in factors)
    )


def _one_hot(index: Symbol, classes: int = -1) -> Symbol:
    if classes < 0:
        raise ValueError("it needs num_classes")
    return index[..., None] == positions([classes], 0)


def _bitwise(function: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def rule(*values: Any) -> Symbol:
        if any(as_symbol(value).kind is not Kind.BOOL for value in values):
            raise ValueError("gatewise has it for booleans only")
        return function(*values)

    return rule


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **_: args[value] if isinstance(value, int) and value < 0 else value


_LOGICAL: dict[str, Callable[..., Symbol]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "xor": lambda a, b: (a != 0) != (b != 0),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: FUNCTIONS[name]
        for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "sin", "cos", "atan", "erf", "floor")
    },
    **{
        name: FUNCTIONS[name]
        for name in ("relu", "silu", "abs", "maximum", "minimum", "remainder", "floor_divide")
    },
    **{name: getattr(activations, name) for name in ("expm1", "log1p", "mish", "sign", "atan2", "gelu")},
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow", "lt", "le", "gt", "ge", "eq", "ne")},
    **activations.TRIGONOMETRY,
    **{f"logical_{name}": function for name, function in _LOGICAL.items()},
    **{f"bitwise_{name}": _bitwise(function) for name, function in _LOGICAL.items()},
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy", "conj_physical", "_conj_physical"), lambda x: x),
    **dict.fromkeys(
        ("zero", "zeros_like", "new_zeros", "empty_like", "new_empty", "new_empty_strided"), _constant(0.0)
    ),
    **dict.fromkeys(("ones_like", "new_ones"), _constant(1.0)),
    **dict.fromkeys(("fill", "full_like", "new_full"), _constant(-1)),
    "copy": lambda x, source, *_: source,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "fmod": lambda a, b: a - activations.truncated(a / b) * b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "erfc": lambda x: 1 - functions.erf(x),
    "logit": lambda x, eps=None: log((own := x if eps is None else clip(x, eps, 1 - eps)) / (1 - own)),
    "logaddexp": _log_add_exp,
    "xlogy": lambda a, b: a * log(where(a == 0, 1, b)),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "sgn": activations.sign,
    "round": lambda x, decimals=0: functions.rounded(x * 10**decimals) / 10**decimals,
    "ceil": lambda x: -floor(-x),
    "trunc": activations.truncated,
    "frac": lambda x: x - activations.truncated(x),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, x > 0),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "lgamma": activations.log_gamma,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "where": lambda test, a, b: where(test, a, b),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": clip,
    "clamp_min": clip,
    "clamp_max": lambda x, high: clip(x, None, high),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "softplus": _softplus,
    "log_sigmoid": functions.log_sigmoid,
    "log_sigmoid_forward": functions.log_sigmoid,
    "leaky_relu": lambda x, slope=0.01: activations.leaky_relu(x, slope),
    "_prelu_kernel": activations.leaky_relu,
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        scale * where(x > 0, x, activations.elu(x * input_scale, alpha))
    ),
    "celu": lambda x, alpha=1.0: where(x > 0, x, activations.elu(x / alpha, alpha)),
    "hardtanh": lambda x, low=-1, high=1: activations.hard_tanh(x, low, high),
    "hardsigmoid": lambda x: activations.hard_tanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * activations.hard_tanh(x + 3, 0, 6) / 6,
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardshrink": lambda x, size=0.5: where(abs(x) <= size, 0, x),
    "softshrink": lambda x, size=0.5: x - clip(x, -size, size),
    "complex": lambda real, imaginary: Symbol(
        real.broadcast_to(current.result.shape).node, imaginary=imaginary.node
    ),
    "polar": lambda size, angle: Symbol(
        (size * functions.cos(angle)).node, imaginary=(size * functions.sin(angle)).node
    ),
    "angle": lambda x: where(x < 0, math.pi, 0),
}
RULES: dict[str, Callable[..., Any]] = {
    **_ELEMENTWISE,
    "sum": _reduction(Symbol.sum),
    "mean": _reduction(Symbol.mean),
    "amax": _reduction(amax),
    "amin": _reduction(lambda x, *how: -amax(-x, *how)),
    "prod": _reduction(activations.product),
    "logsumexp": _reduction(functions.logsumexp),
    "any": _reduction(lambda x, *how: (x != 0).sum(*how) > 0),
    "all": _reduction(lambda x, *how: (x == 0).sum(*how) == 0),
    "max": partial(_extreme, 1),
    "min": partial(_extreme, -1),
    "argmax": partial(_arg_extreme, 1),
    "argmin": partial(_arg_extreme, -1),
    "var": _variance,
    "std": lambda *args, **keywords: safe_sqrt(_variance(*args, **keywords)),
    "var_mean": lambda x, dim=None, *args, **keywords: (
        _variance(x, dim, *args, **keywords),
        x.mean(_axes(x, None if isinstance(dim, bool) else dim)),
    ),
    "linalg_vector_norm": _norm,
    "norm": _norm,
    **dict.fromkeys(("_softmax", "_safe_softmax"), lambda x, dim, *_: functions.softmax(x, dim)),
    "_log_softmax": lambda x, dim, *_: functions.log_softmax(x, dim),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * functions.sigmoid(x.chunk(2, dim)[1]),
    "cumsum": functions.cumsum,
    "cumprod": partial(_running, operator.mul, 1),
    "logcumsumexp": partial(_running, _log_add_exp, -math.inf),
    "cummax": partial(_running_extreme, 1),
    "cummin": partial(_running_extreme, -1),
    "kthvalue": _ranked,
    "median": _median,
    "searchsorted": _search,
    "_cdist_forward": lambda a, b, order, *_: _norm(a[..., None, :] - b[..., None, :, :], order, -1),
    "sort": _sort,
    "topk": _top,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added_product),
    "linear": lambda x, weight, bias=None: Symbol(
        build.linear(x.node, weight.node, bias.node if bias is not None else None)
    ),
    "einsum": lambda equation, operands, path=None: functions.einsum(equation, *operands),
    "bilinear": lambda a, b, weight, bias=None: (
        functions.einsum("...i,oij,...j->...o", a, weight, b) + (0 if bias is None else bias)
    ),
    "linalg_cross": lambda a, b, dim=-1: _roll(
        a * _roll(b, [-1], [dim]) - _roll(a, [-1], [dim]) * b, [-1], [dim]
    ),
    "trace": lambda x: functions.einsum("ii", x),
    "linalg_inv_ex": lambda a, **_: (linear_algebra.inverse(a), 0),
    "linalg_solve": _solve,
    "linalg_solve_ex": lambda *args, **keywords: (_solve(*args, **keywords), 0),
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": lambda a, **keywords: (_cholesky(a, **keywords), 0),
    "cholesky_solve": _cholesky_solve,
    "linalg_det": lambda a: reduce(operator.mul, linear_algebra.determinant_factors(a)),
    "linalg_slogdet": _log_determinant,
    "cat": _concatenate,
    "stack": lambda values, dim=0: Symbol(
        views.stack([value.node for value in values], dim), kind=max(v.kind for v in values)
    ),
    "constant_pad_nd": _pad,
    "flip": lambda x, dims: x.moved(lambda node: reduce(views.flip, dims, node)),
    "roll": _roll,
    "repeat": _repeat,
    "tril": partial(_triangle, -1),
    "triu": partial(_triangle, 1),
    "diag_embed": _diag_embed,
    "embedding": lambda weight, index, padding=-1, *_: _take(
        weight if padding < 0 else where(positions(weight.shape, 0) == padding, weight.detach(), weight),
        0,
        index,
    ),
    "index_select": lambda x, dim, index: (
        _moves("index_select", 0)(x, dim, index) if isinstance(index, Known) else _take(x, dim, index)
    ),
    "index": _index,
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "gather": lambda x, dim, index, **_: (
        _moves("gather", 0)(x, dim, index) if isinstance(index, Known) else picked(x, index, dim)
    ),
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "one_hot": _one_hot,
    **{name: _moves(name, 0, 1) for name in ("slice_scatter", "select_scatter", "diagonal_scatter")},
    **{f"reflection_pad{rank}d": _moves(f"reflection_pad{rank}d", 0) for rank in (1, 2, 3)},
    **{name: _moves(name, 0) for name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col")},
    **{f"upsample_nearest{rank}d": _moves(f"upsample_nearest{rank}d", 0) for rank in (1, 2, 3)},
}
