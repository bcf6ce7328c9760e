"""torch's operators on complex values, which the graph holds as two real ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gatewise.capture.torch.rules import RULES, current
from gatewise.compat import pytree
from gatewise.graph import views
from gatewise.graph.functions import cos, exp, log, sin, where
from gatewise.graph.library import fourier
from gatewise.graph.library.activations import atan2, safe_sqrt
from gatewise.graph.node import Node
from gatewise.graph.symbol import Symbol, as_symbol


def _parts(value: Any) -> tuple[Symbol, Symbol]:
    own = as_symbol(value)
    return Symbol(own.node), Symbol(own.imaginary or views.constant(0, own.shape))


def _joined(real: Symbol, imaginary: Symbol) -> Symbol:
    shape = views.broadcast_shape([real.shape, imaginary.shape])
    return Symbol(real.broadcast_to(shape).node, imaginary=imaginary.broadcast_to(shape).node)


def _linear(name: str, *data: int) -> Callable[..., Symbol]:
    """An operator that treats both parts of these arguments alike."""

    def rule(*args: Any, **keywords: Any) -> Symbol:
        def side(which: int) -> Symbol:
            own = [
                pytree.tree_map(lambda v: _parts(v)[which], arg) if at in data else arg
                for at, arg in enumerate(args)
            ]
            return as_symbol(RULES[name](*own, **keywords))

        return _joined(side(0), side(1))

    return rule


def _bilinear(function: Callable[[Symbol, Symbol], Symbol], a: Any, b: Any) -> Symbol:
    (ar, ai), (br, bi) = _parts(a), _parts(b)
    if as_symbol(a).imaginary is None:
        return _joined(function(ar, br), function(ar, bi))
    if as_symbol(b).imaginary is None:
        return _joined(function(ar, br), function(ai, br))
    return _joined(function(ar, br) - function(ai, bi), function(ar, bi) + function(ai, br))


def _multiply(a: Any, b: Any) -> Symbol:
    return _bilinear(RULES["mul"], a, b)


def _reciprocal(z: Any) -> Symbol:
    real, imaginary = _parts(z)
    if as_symbol(z).imaginary is None:
        return 1 / real
    square = real * real + imaginary * imaginary
    return _joined(real / square, -imaginary / square)


def _exp(z: Symbol) -> Symbol:
    real, imaginary = _parts(z)
    return _joined(exp(real) * cos(imaginary), exp(real) * sin(imaginary))


def _size(z: Symbol) -> Symbol:
    real, imaginary = _parts(z)
    return safe_sqrt(real * real + imaginary * imaginary)


def _log(z: Any) -> Symbol:
    return _joined(log(_size(z)), atan2(*_parts(z)[::-1]))


def _power(z: Any, exponent: Any) -> Symbol:
    return (
        _multiply(z, z)
        if isinstance(exponent, int | float) and exponent == 2
        else _exp(_multiply(_log(z), exponent))
    )


def _einsum(equation: str, operands: list[Symbol], path: Any = None) -> Symbol:
    """One complex operand at a time."""
    at = next((at for at, operand in enumerate(operands) if operand.imaginary), None)
    if at is None:
        return RULES["einsum"](equation, operands)
    real, imaginary = (
        _einsum(equation, [*operands[:at], part, *operands[at + 1 :]]) for part in _parts(operands[at])
    )
    (a, b), (c, d) = _parts(real), _parts(imaginary)
    return _joined(a - d, b + c)


def _linear_layer(x: Symbol, weight: Symbol, bias: Any = None) -> Symbol:
    return _RULES["add"](_bilinear(RULES["linear"], x, weight), 0 if bias is None else bias)


def _conjugate(z: Symbol) -> Symbol:
    return _joined(_parts(z)[0], -_parts(z)[1])


def _fourier(x: Symbol, axis: int, length: int, scaling: int, *, inverse: bool, one_sided: bool) -> Symbol:
    def store(matrix: Any) -> Node:
        return current.tracer.constant(torch.from_numpy(matrix))

    parts = views.move_axis(views.stack([x.node, *filter(None, [x.imaginary])], -1), axis, -2)
    y = fourier.transform(parts, length, store, inverse=inverse, one_sided=one_sided)
    scaled = views.move_axis((Symbol(y) / length ** (scaling / 2)).node, -2, axis)
    real, *imaginary = (views.select(scaled, -1, at) for at in range(y.shape[-1]))
    return Symbol(real, imaginary=next(iter(imaginary), None))


def _complex_fourier(x: Symbol, axes: Sequence[int], scaling: int, forward: bool) -> Symbol:
    for axis in axes:
        x = _fourier(x, axis, x.shape[axis], scaling, inverse=not forward, one_sided=False)
    return x


def _fourier_of_real(x: Symbol, axes: Sequence[int], scaling: int, one_sided: bool) -> Symbol:
    last = _fourier(x, axes[-1], x.shape[axes[-1]], scaling, inverse=False, one_sided=one_sided)
    return _complex_fourier(last, axes[:-1], scaling, True)


def _fourier_to_real(x: Symbol, axes: Sequence[int], scaling: int, length: int) -> Symbol:
    x = _complex_fourier(x, axes[:-1], scaling, False)
    return _fourier(x, axes[-1], length, scaling, inverse=True, one_sided=True)


FOURIER: dict[str, Callable[..., Symbol]] = {
    "_fft_r2c": _fourier_of_real,
    "_fft_c2c": _complex_fourier,
    "_fft_c2r": _fourier_to_real,
}
_FIRST = (
    "neg",
    "sum",
    "mean",
    "cumsum",
    "cat",
    "stack",
    "flip",
    "roll",
    "repeat",
    "index",
    "index_select",
    "gather",
)
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _linear(name, 0) for name in (*_FIRST, "tril", "triu", "diag_embed", "embedding")},
    **{name: _linear(name, 0, 1) for name in ("add", "sub", "rsub")},
    **{
        name: RULES[name]
        for name in (
            "clone",
            "_to_copy",
            "copy",
            "zero",
            "zeros_like",
            "new_zeros",
            "ones_like",
            "empty_like",
            "new_empty",
            "fill",
        )
    },
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda a, b: _bilinear(RULES["matmul"], a, b)),
    **dict.fromkeys(("conj_physical", "_conj_physical"), _conjugate),
    **FOURIER,
    "constant_pad_nd": _linear("constant_pad_nd", 0, 2),
    "where": _linear("where", 1, 2),
    "masked_fill": _linear("masked_fill", 0, 2),
    "mul": _multiply,
    "div": lambda a, b: _multiply(a, _reciprocal(b)),
    "reciprocal": _reciprocal,
    "linear": _linear_layer,
    "einsum": _einsum,
    "exp": _exp,
    "log": _log,
    "pow": _power,
    "sqrt": lambda z: _power(z, 0.5),
    "abs": _size,
    "angle": lambda z: atan2(*_parts(z)[::-1]),
    "sgn": lambda z: _multiply(z, 1 / where(_size(z) == 0, 1, _size(z))),
}
rule_for = _RULES.get
