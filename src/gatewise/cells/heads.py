"""Cells whose state is a matrix for each head, laid out as (heads, keys, values).

The short convolution or token shift that a paper puts before its cell is left out, as is the last projection.
"""

import math
from typing import Any

import numpy as np

from gatewise.cells.state_space import step_bias
from gatewise.graph.cell import Size, State, cell
from gatewise.graph.functions import exp, log_sigmoid, maximum, normalise, sigmoid, silu, softplus, sqrt, tanh
from gatewise.graph.parameters import Parameters, check_heads
from gatewise.graph.symbol import Symbol

_LEAST_HEAD_SIZE = 32


def _heads(sizes: dict[str, Any]) -> int:
    """By default as many as leave each head `_LEAST_HEAD_SIZE` units."""
    units, heads = sizes["hidden_size"], sizes["heads"]
    if heads is None:
        return max((n for n in range(1, units // _LEAST_HEAD_SIZE + 1) if units % n == 0), default=1)
    check_heads(heads, units)
    return heads


def _head_size(sizes: dict[str, Any]) -> int:
    return sizes["hidden_size"] // _heads(sizes)


def _matrices(keys: Size = _head_size) -> State:
    return State((_heads, keys, _head_size))


def _outer(key: Symbol, value: Symbol) -> Symbol:
    return key[..., None] * value[:, None, :]


def _read(state: Symbol, query: Symbol) -> Symbol:
    return (state * query[..., None]).sum(1)


def _unit(x: Symbol, eps: float) -> Symbol:
    return x / sqrt((x * x).sum(-1, True) + eps)


def _rms_norm(x: Symbol, eps: float) -> Symbol:
    return x / sqrt((x * x).mean(-1, True) + eps)


def _step_and_decay(p: Parameters, x: Symbol, heads: int) -> tuple[Symbol, Symbol]:
    """Mamba-2's time step for each head, and the share of the state that outlasts it."""
    dt = softplus(p.linear("dt", x, size=heads, bias=False) + p.parameter("bias_dt", heads, step_bias))
    return dt, exp(-dt * exp(p.parameter("A_log", heads, lambda u: np.log(1 + 15 * u))))


@cell(state={"C": _matrices(), "n": State((_heads, _head_size)), "m": State(_heads)}, keep="forget")
def mlstm(
    p: Parameters, x: Symbol, C: Symbol, n: Symbol, m: Symbol, *, heads: int | None = None, norm: bool = True
) -> tuple[Symbol, ...]:
    """Beck et al. (2024), xLSTM. A matrix memory C, with a normaliser n and a stabiliser m as in `slstm`."""
    heads, size = n.shape
    q, k, v, o = (part.reshape(heads, size) for part in p.linear("ih", x, parts=4))
    i, f = p.linear("i", x, size=heads), p.linear("f", x, size=heads, bias=False)
    f = f + p.parameter("bias_f", heads, (3, 6)) if p.bias else f
    p.show(forget=sigmoid(f))
    past = log_sigmoid(f) + m
    m = maximum(past, i)
    i, f, o = p.show(i=exp(i - m), f=exp(past - m), o=sigmoid(o).reshape(-1))
    q, k = q * size**-0.5, i[:, None] * k
    C, n = f[:, None, None] * C + _outer(k, v), f[:, None] * n + k
    # Below -40 nothing is read anyway, and the exponential would soon overflow.
    scale = maximum(abs((n * q).sum(-1)), exp(-maximum(m, -40))) + 1e-6
    y = _read(C, q) / scale[:, None]
    y = normalise(y, 1e-6).reshape(-1) * p.parameter("gain", init=1.0) if norm else y.reshape(-1)
    return o * y, C, n, m


@cell(state={"S": _matrices("state_size")})
def mamba2(
    p: Parameters, x: Symbol, S: Symbol, *, heads: int | None = None, state_size: int = 32
) -> tuple[Symbol, ...]:
    """Dao and Gu (2024), Transformers are SSMs. A head decays at one rate, and all heads share B and C."""
    heads, _, size = S.shape
    gate, u = p.linear("ih", x, parts=2)
    b, c = silu(p.linear("bc", x, parts=2, size=state_size))
    dt, decay = _step_and_decay(p, x, heads)
    p.show(dt=dt, decay=decay, B=b, C=c)
    u = silu(u).reshape(heads, size)
    S = decay[:, None, None] * S + _outer(b, dt[:, None] * u)
    y = _read(S, c) + p.parameter("D", heads, 1.0)[:, None] * u
    return _rms_norm(y.reshape(-1) * silu(gate), 1e-5) * p.parameter("gain", init=1.0), S


@cell(state={"S": _matrices()})
def gated_deltanet(p: Parameters, x: Symbol, S: Symbol, *, heads: int | None = None) -> tuple[Symbol, ...]:
    """Yang, Kautz and Hatamizadeh (2025), Gated delta networks.

    A key's value moves a share beta towards v.
    """
    heads, _, size = S.shape
    q, k, v, gate = (part.reshape(heads, size) for part in silu(p.linear("ih", x, parts=4)))
    q, k = _unit(q, 1e-6) * size**-0.5, _unit(k, 1e-6)
    decay, beta = p.show(decay=_step_and_decay(p, x, heads)[1], beta=sigmoid(p.linear("beta", x, size=heads)))
    S = decay[:, None, None] * S
    S = S + _outer(k, beta[:, None] * (v - _read(S, k)))
    return (_rms_norm(_read(S, q), 1e-6) * p.parameter("gain", size, 1.0) * gate).reshape(-1), S


@cell(state={"S": _matrices()})
def rwkv7(
    p: Parameters, x: Symbol, S: Symbol, *, heads: int | None = None, rank: int = 32
) -> tuple[Symbol, ...]:
    """Peng et al. (2025), RWKV-7 "Goose". A delta rule with a decay w and a rate a for each key channel."""
    heads, _, size = S.shape
    r, k, v = p.linear("ih", x, parts=3)
    w, a, g = p.linear("low", x, parts=3, size=rank, bias=False)
    w = p.linear("w", tanh(w), bias=False) + p.parameter("bias_w", init=(-5.5, 0.5))
    w, a = exp(-math.exp(-0.5) * sigmoid(w)), sigmoid(p.linear("a", a))
    w, a, g = p.show(w=w, a=a, g=p.linear("g", sigmoid(g), bias=False))
    removed, k = k * p.parameter("k_k", init=0.71), k * (1 + (a - 1) * p.parameter("k_a", init=1.0))
    r, k, v, w, a, removed = (own.reshape(heads, size) for own in (r, k, v, w, a, removed))
    removed = _unit(removed, 1e-24)
    S = w[..., None] * S - _outer(a * removed, _read(S, removed)) + _outer(k, v)
    y = normalise(_read(S, r), 64e-5).reshape(-1) * p.parameter("gain", init=1.0)
    y = y + p.parameter("shift", init=0.0) if p.bias else y
    bonus = (r * k * p.parameter("r_k", (heads, size), -0.04)).sum(-1, True) * v
    return (y + bonus.reshape(-1)) * g, S
