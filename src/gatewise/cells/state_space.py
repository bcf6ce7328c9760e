"""Diagonal state spaces: Mamba, whose rates depend on the input, and the LRU, whose rates do not."""

import math
from typing import Any

import numpy as np

from gatewise.graph.cell import State, cell
from gatewise.graph.functions import concat, cos, exp, sigmoid, silu, sin, softplus, sqrt
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol


def step_bias(u: Any) -> Any:
    """Biases whose softplus, the initial step, is log-uniform from 0.001 to 0.1."""
    return np.log(np.expm1(1e-3 * 100**u))


def log_rates(u: Any) -> Any:
    """The n-th state of every channel starts out decaying at rate n."""
    return np.log(np.ones_like(u).cumsum(-1))


def _selective_scan(p: Parameters, u: Symbol, h: Symbol, rank: int) -> tuple[Symbol, Symbol]:
    """The step dt, what is written (B) and what is read (C) all depend on the input."""
    size = h.shape[1]
    selected = p.linear("x", u, size=rank + 2 * size, bias=False)
    dt = p.linear("dt", selected[:rank], bias=False, init=(-(rank**-0.5), rank**-0.5))
    dt = softplus(dt + p.parameter("bias_dt", init=step_bias))
    dt, b, c = p.show(dt=dt, B=selected[rank : rank + size], C=selected[rank + size :])
    h = exp(dt[:, None] * -exp(p.parameter("A_log", h.shape, log_rates))) * h + (dt * u)[:, None] * b
    return (h * c).sum(-1) + p.parameter("D", init=1.0) * u, h


_STATE = State(("hidden_size", "state_size"))


@cell(state={"h": _STATE})
def mamba(
    p: Parameters, x: Symbol, h: Symbol, *, state_size: int = 16, dt_rank: int | None = None
) -> tuple[Symbol, ...]:
    """Gu and Dao (2023), Mamba: the recurrence, on `hidden_size` channels projected from the input."""
    return _selective_scan(p, p.linear("ih", x), h, dt_rank or -(-p.hidden_size // 16))


@cell(state={"h": _STATE, "window": State(lambda sizes: max(1, sizes["taps"] - 1) * sizes["hidden_size"])})
def mamba_block(
    p: Parameters, x: Symbol, h: Symbol, window: Symbol, *, state_size: int, dt_rank: int, taps: int
) -> tuple[Symbol, ...]:
    """The whole block. `window` holds the inputs that the causal convolution still needs, oldest first."""
    u, gate = p.linear("in", x, parts=2)
    recent = [*window.chunk(max(1, taps - 1)), u]
    weights = p.parameter("conv_weight", taps * p.hidden_size).chunk(taps)
    convolved = sum(
        (w * value for w, value in zip(weights, recent[-taps:], strict=True)), p.parameter("conv_bias")
    )
    y, h = _selective_scan(p, silu(convolved), h, dt_rank)
    return p.linear("out", y * silu(gate), size=p.input_size), h, concat(recent[1:])


@cell(state=("real", "imaginary"))
def lru(
    p: Parameters,
    x: Symbol,
    real: Symbol,
    imaginary: Symbol,
    *,
    r_min: float = 0.5,
    r_max: float = 0.999,
    max_phase: float = math.pi,
    glu: bool = True,
) -> tuple[Symbol, ...]:
    """Orvieto et al. (2023), Resurrecting recurrent neural networks: the linear recurrent unit, then a GLU.

    The eigenvalues start spread evenly over a ring. The input's scale follows their size as they are learnt.
    """
    if not (0 <= r_min <= r_max < 1 and r_max > 0 and max_phase > 0):
        raise ValueError("lru needs 0 <= r_min <= r_max, 0 < r_max < 1 and max_phase > 0")
    nu_log = p.parameter("nu_log", init=lambda u: np.log(-0.5 * np.log(r_max**2 - u * (r_max**2 - r_min**2))))
    phase = exp(p.parameter("theta_log", init=lambda u: np.log(max_phase * (1 - u))))
    radius = exp(-exp(nu_log))
    a, b = radius * cos(phase), radius * sin(phase)
    # Where the radius rounds to 1, the root's gradient would be infinite.
    gamma = sqrt(1 - radius * radius + 1e-12)
    into_real, into_imaginary, skip = p.linear("ih", x, parts=3)
    real, imaginary = (
        a * real - b * imaginary + gamma * into_real,
        b * real + a * imaginary + gamma * into_imaginary,
    )
    y = p.linear("out", concat([real, imaginary]), bias=False) + skip
    if glu:
        y, gate = p.linear("glu", y, parts=2)
        y = y * p.show(gate=sigmoid(gate))
    return y, real, imaginary
