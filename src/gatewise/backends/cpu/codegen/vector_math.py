"""Element-wise operations on vectors.

The transcendental ones are accurate to a few units in the last place, saturate exactly and pass NaN on.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from gatewise.backends.cpu.codegen.builder import Value

_LN2 = math.log(2)
_LN2_REST = float(Decimal(2).ln() - Decimal(_LN2))


def _info(x: Value) -> np.finfo:
    return np.finfo(np.float32 if x.code.format.itemsize == 4 else np.float64)


def _economised(series: Sequence[float], low: float, high: float, degree: int) -> list[float]:
    """A long power series cut to `degree`, with the error spread evenly over the interval."""
    short = Polynomial(series).convert(kind=Chebyshev, domain=[low, high]).cutdeg(degree)
    return [float(coefficient.real) for coefficient in short.convert(kind=Polynomial).coef]


@cache
def _expm1_series(bits: int) -> list[float]:
    """(exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2."""
    return _economised([1 / math.factorial(k + 2) for k in range(20)], -0.35, 0.35, 4 if bits == 32 else 10)


@cache
def _atanh_series(bits: int) -> list[float]:
    """2 atanh(s) / s, in powers of s**2, for |s| <= 1/3."""
    return _economised([2 / (2 * k + 1) for k in range(24)], 0, 1 / 9, 4 if bits == 32 else 10)


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.code.intrinsic("fmuladd", a, b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(result, x, coefficient)
    return result


def _reduced(x: Value, factor: float, low: float, high: float) -> tuple[Value, Value]:
    """An exponent field n and a small r with exp(factor * x) = 2**(n - bias) * exp(factor * r).

    The result is held between 2**low and 2**high. Only the low bits of n count.
    """
    info, unit = _info(x), _LN2 / factor
    x = x.at_least(min(low * unit, high * unit)).at_most(max(low * unit, high * unit))
    # Adding this rounds to a whole number and leaves it, biased as an exponent, in the low bits.
    shift = 1.5 * 2.0**info.nmant + info.maxexp - 1
    shifted = _fma(x, 1 / unit, shift)
    whole = shifted - shift
    r = _fma(whole, -unit, x)
    return shifted.bits(), _fma(whole, -_LN2_REST / factor, r) if info.bits == 64 else r


def _power_of_two(exponent: Value) -> Value:
    return (exponent << _info(exponent).nmant).bits()


def exp(x: Value) -> Value:
    info = _info(x)
    exponent, r = _reduced(x, 1, 2 - info.maxexp, info.maxexp + 0.25)
    # The scale is halved, so that the largest floats are reached and larger ones overflow.
    series = [2, 2, *(2 * coefficient for coefficient in _expm1_series(info.bits))]
    return _power_of_two(exponent - 1) * _polynomial(r, series)


def _pade(r: Value, factor: float) -> tuple[Value, Value]:
    """e and o with exp(factor * r) = (e + r o) / (e - r o).

    The activations divide anyway, and a quotient has half the chain of dependent operations of a polynomial.
    """
    degree, square = 3 if _info(r).bits == 32 else 6, r * r
    series = [math.comb(degree, k) / math.perm(2 * degree, k) * factor**k for k in range(degree + 1)]
    return _polynomial(square, series[::2]), _polynomial(square, series[1::2])


def sigmoid(x: Value) -> Value:
    top = _info(x).maxexp
    # At the bounds the scale is 0 or infinite, and the result exactly 1 or 0.
    exponent, r = _reduced(x, -1, 1 - top, top)
    even, odd = _pade(r, -1)
    below = _fma(-r, odd, even)
    return below / _fma(_power_of_two(exponent), _fma(r, odd, even), below)


def tanh(x: Value) -> Value:
    exponent, r = _reduced(x, 2, -60, 60)
    even, odd = _pade(r, 2)
    scale, odd = _power_of_two(exponent), r * odd
    # Near 0 the scale is 1, and nothing cancels.
    less, more = scale - 1, scale + 1
    return _fma(more, odd, less * even) / _fma(less, odd, more * even)


def _log1p(u: Value) -> Value:
    """For u from -1/2 to 1."""
    s = u / (u + 2)
    return s * _polynomial(s * s, _atanh_series(_info(u).bits))


def log(x: Value) -> Value:
    info = _info(x)
    exponent = (x.bits() - x.like(math.sqrt(0.5)).bits()) >> info.nmant
    mantissa = (x.bits() - (exponent << info.nmant)).bits()
    whole = x.code.wrap(x.code.builder.sitofp(exponent.ir, x.ir.type))
    finite = (x < math.inf).select(_fma(whole, _LN2, _log1p(mantissa - 1)), x)
    return (x <= 0).select(x.equals(0).select(x.like(-math.inf), math.nan), finite)


def softplus(x: Value) -> Value:
    return x.at_least(0) + _log1p(exp(-x.code.intrinsic("fabs", x)))


def _number(condition: Value, model: Value) -> Value:
    return condition.select(model.like(1), 0)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "broadcast": lambda a: a,
    "sqrt": lambda a: a.code.intrinsic("sqrt", a),
    "maximum": lambda a, b: b.equals(b).select(a.at_least(b), b),
    "less": lambda a, b: _number(a < b, a),
    "less_equal": lambda a, b: _number(a <= b, a),
    "equal": lambda a, b: _number(a.equals(b), a),
    "where": lambda test, a, b: test.equals(0).select(b, a),
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "softplus": softplus,
}
