"""Element-wise operations on vectors.

The transcendental ones are accurate to a few units in the last place, saturate exactly and pass NaN on.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from gatewise.backends.cpu.codegen.builder import I64, Value
from gatewise.graph.ops import Op

_LN2 = math.log(2)
_LN2_REST = float(Decimal(2).ln() - Decimal(_LN2))
# The first two are short, so that their multiples are exact also without a fused multiply-add.
_PI_PARTS = (float(np.float32(math.pi)), math.pi - float(np.float32(math.pi)), math.sin(math.pi))


def _info(x: Value) -> np.finfo:
    return np.finfo(np.float32 if x.code.config.itemsize == 4 else np.float64)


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
    whole = exponent.converted("sitofp", x.code.real)
    finite = (x < math.inf).select(_fma(whole, _LN2, _log1p(mantissa - 1)), x)
    return (x <= 0).select(x.equals(0).select(x.like(-math.inf), math.nan), finite)


def softplus(x: Value) -> Value:
    return x.at_least(0) + _log1p(exp(-x.code.intrinsic("fabs", x)))


def _nearest(x: Value) -> tuple[Value, Value]:
    """The nearest whole number to `x`, in float64, and a sum whose lowest bit is that number's."""
    shifted = x + 1.5 * 2.0**52
    return shifted - 1.5 * 2.0**52, shifted


def round_to_even(x: Value) -> Value:
    large, size = 2.0 ** _info(x).nmant, x.code.intrinsic("fabs", x)
    return (size < large).select(x.code.intrinsic("copysign", size + large - large, x), x)


@cache
def _fitted(function: Callable[[float], float], high: float, degree: int) -> list[float]:
    """`function` from 0 to `high`, in powers of a variable that goes from -1 to 1."""
    series = Chebyshev.interpolate(lambda u: np.vectorize(function)((u + 1) * high / 2), degree)
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def _approximation(
    x: Value, function: Callable[[float], float], high: float, degrees: tuple[int, int]
) -> Value:
    return _polynomial(_fma(x, 2 / high, -1), _fitted(function, high, degrees[_info(x).bits == 64]))


@cache
def _sine_series(bits: int) -> list[float]:
    """(sin(r) - r) / r**3, in powers of r**2, for |r| <= 1.6."""
    series = [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(16)]
    return _economised(series, 0, 2.56, 4 if bits == 32 else 8)


@cache
def _atan_series(bits: int) -> list[float]:
    """(atan(r) - r) / r**3, in powers of r**2, for |r| <= tan(pi / 8)."""
    return _economised([(-1) ** (k + 1) / (2 * k + 3) for k in range(26)], 0, 0.172, 4 if bits == 32 else 11)


def _odd(r: Value, series: Sequence[float]) -> Value:
    return _fma(r * r * r, _polynomial(r * r, series), r)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2).

    Half turns are taken off in float64, so that a large x loses nothing.
    """
    wide = x if _info(x).bits == 64 else x.converted("fpext", ir.DoubleType())
    turns, shifted = _nearest(wide * (1 / math.pi) + quarter_turns / 2)
    rest = wide
    for part in _PI_PARTS:
        rest = _fma(turns - quarter_turns / 2, -part, rest)
    odd = shifted.cast(ir.VectorType(I64, x.width)) << 63
    rest = x.code.wrap(x.code.builder.xor(rest.cast(odd.ir.type).ir, odd.ir)).cast(wide.ir.type)
    rest = (rest if wide is x else rest.converted("fptrunc", x.code.real)).at_most(1.6).at_least(-1.6)
    return _odd(rest, _sine_series(_info(x).bits))


def atan(x: Value) -> Value:
    """From the nearest multiple of pi / 4."""
    size = x.code.intrinsic("fabs", x)
    is_far, is_large = size > math.sqrt(2) - 1, size > math.sqrt(2) + 1
    above, below, start = (
        is_large.select(large, is_far.select(far, near))
        for large, far, near in (
            (x.like(-1), size - 1, size),
            (size, size + 1, x.like(1)),
            (x.like(math.pi / 2), x.like(math.pi / 4), x.like(0)),
        )
    )
    return x.code.intrinsic("copysign", start + _odd(above / below, _atan_series(_info(x).bits)), x)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(u: float) -> float:
    """At x from 1 to 6, as u goes from 5 / 6 to 0."""
    x = 1 / (u + 1 / 6)
    return math.erfc(x) * math.exp(x * x)


def erf(x: Value) -> Value:
    size = x.code.intrinsic("fabs", x)
    far = size.at_least(1).at_most(6)
    tail = exp(-(far * far)) * _approximation(1 / far - 1 / 6, _scaled_erfc, 5 / 6, (7, 20))
    near = x * _approximation(x * x, _erf_ratio, 1, (6, 12))
    return (size < 1).select(near, x.code.intrinsic("copysign", 1 - tail, x))


def _number(condition: Value, model: Value) -> Value:
    return condition.select(model.like(1), 0)


OPERATIONS: dict[Op, Callable[..., Value]] = {
    Op.COPY: lambda a: a,
    Op.DETACH: lambda a: a,
    Op.NEG: lambda a: -a,
    Op.EXP: exp,
    Op.LOG: log,
    Op.SQRT: lambda a: a.code.intrinsic("sqrt", a),
    Op.TANH: tanh,
    Op.SIGMOID: sigmoid,
    Op.SOFTPLUS: softplus,
    Op.ERF: erf,
    Op.SIN: lambda a: _sine(a, 0),
    Op.COS: lambda a: _sine(a, 1),
    Op.ATAN: atan,
    Op.ROUND: round_to_even,
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: lambda a, b: a / b,
    Op.MAXIMUM: lambda a, b: b.equals(b).select(a.at_least(b), b),
    Op.LESS: lambda a, b: _number(a < b, a),
    Op.LESS_EQUAL: lambda a, b: _number(a <= b, a),
    Op.EQUAL: lambda a, b: _number(a.equals(b), a),
    Op.WHERE: lambda test, a, b: test.equals(0).select(b, a),
}
