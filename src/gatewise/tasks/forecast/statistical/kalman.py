"""Exponential smoothing in its state-space form: a bank of Kalman filters, run as one recurrent cell.

Each filter sees a series as noise round a level that wanders, plus a steady drift, plus a transient that
fades: a damped slope, or a swing round the level. The filters differ in how much of each they expect. None is
fitted: they all run, and their likelihoods weigh them. Axes: B histories, T steps, G filters, H steps ahead.
"""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gatewise.graph.cell import cell
from gatewise.graph.functions import log, where
from gatewise.graph.parameters import Parameters
from gatewise.graph.symbol import Symbol
from gatewise.runtime.model import Model, Port
from gatewise.runtime.stream import ModelStream


class Filters(NamedTuple):
    """Each field is (G,). Variances are in a unit that each series sets."""

    noise: np.ndarray
    wander: np.ndarray
    #: The transient's variance, the share of it that lasts a step, and 1 if it is a slope.
    transient: np.ndarray
    damping: np.ndarray
    is_slope: np.ndarray
    #: The variance of the drift before any value is seen.
    drift: np.ndarray
    log_prior: np.ndarray


_SMOOTHING = (1, 0.8, 0.6, 0.4, 0.25, 0.12, 0.05, 0)
# Each row ends in its log prior, which was fitted on the training parts of the M1, M3 and Tourism sets.
_TRANSIENTS = (
    (0, 0, 0, 0.5),
    (0.1, 0.85, 1, -0.3),
    (0.5, 0.5, 1, 0),
    (1, 0.85, 1, 0.4),
    (5, 0.9, 1, -1),
    (0.01, 0.97, 1, -0.5),
    (2, 0.6, 0, 0.8),
    (6, 0.9, 0, 0.4),
)
_DRIFTS = ((0, 0), (0.03, 0), (20, 1.7))
FILTERS = Filters(
    *np.array(
        [
            (1 - alpha, alpha**2, *transient, drift, prior + drift_prior)
            for alpha, (*transient, prior), (drift, drift_prior) in product(_SMOOTHING, _TRANSIENTS, _DRIFTS)
        ]
    ).T
)


class State(NamedTuple):
    """Each field is (B, G): the estimates, their covariances, and the two sums of the likelihood."""

    level: np.ndarray
    drift: np.ndarray
    transient: np.ndarray
    ll: np.ndarray
    ld: np.ndarray
    lt: np.ndarray
    dd: np.ndarray
    dt: np.ndarray
    tt: np.ndarray
    squares: np.ndarray
    log_variances: np.ndarray


_PARAMETERS = Filters._fields[:5]


@cell(state=State._fields)
def kalman_step(p: Parameters, x: Symbol, *state: Symbol) -> tuple[Symbol, ...]:
    value, weight, has_begun = x[0], x[1], x[2]
    level, drift, transient, ll, ld, lt, dd, dt, tt, squares, log_variances = state
    noise, wander, spread, damping, is_slope = map(p.parameter, _PARAMETERS)
    is_swing, is_known = 1 - is_slope, weight > 0

    level, transient = level + drift + is_slope * transient, damping * transient
    moved = lt + dt + is_slope * tt
    ll, ld = ll + 2 * ld + dd + is_slope * (lt + dt + moved) + wander, ld + dd + is_slope * dt
    lt, dt, tt = damping * moved, damping * dt, damping * damping * (tt - spread) + spread

    # Each estimate's covariance with the value.
    lv, dv, tv = ll + is_swing * lt, ld + is_swing * dt, lt + is_swing * tt
    variance, error = lv + is_swing * tv + noise, value - level - is_swing * transient
    precision = is_known / variance
    kl, kd, kt = precision * lv, precision * dv, precision * tv
    estimates = level + kl * error, drift + kd * error, transient + kt * error
    covariances = ll - kl * lv, ld - kl * dv, lt - kl * tv, dd - kd * dv, dt - kd * tv, tt - kt * tv
    return (
        value,
        *(where(has_begun > 0, new, old) for new, old in zip(estimates + covariances, state, strict=False)),
        squares + weight * precision * error * error,
        log_variances + is_known * log(variance),
    )


@cache
def _model() -> Model:
    step = kalman_step.trace(3, len(FILTERS.noise)).step
    weights = {name: getattr(FILTERS, name).astype(np.float32) for name in _PARAMETERS}
    return Model(replace(step, outputs=step.outputs[:1]), weights, (Port("x", (3,)),), (Port("y", (1,)),))


def filtered(values: np.ndarray, weights: np.ndarray, has_begun: np.ndarray) -> State:
    """The state after (B, T) `values`, whose errors count by their `weights`; 0 marks a missing one.

    The filters start from a value of 0 that was seen at the last step before `has_begun`.
    """
    swing, zeros = (1 - FILTERS.is_slope) * FILTERS.transient, np.zeros_like(FILTERS.noise)
    start = State(*[zeros] * len(State._fields))._replace(
        ll=FILTERS.noise + swing, lt=-swing, dd=FILTERS.drift, tt=FILTERS.transient
    )
    stream = ModelStream(_model(), len(values))
    stream.state = np.tile(np.concatenate(start, dtype=np.float32), (len(values), 1))
    stream.run(np.stack([values.T, weights.T, has_begun.T], axis=2, dtype=np.float32))
    return State(*stream.state.reshape(len(values), len(start), -1).swapaxes(0, 1).astype(np.float64))


def predicted(state: State, weights: np.ndarray, units: np.ndarray, horizon: int) -> tuple[np.ndarray, ...]:
    """The mean and variance, (B, H), of the filters' mixture; and the variance, (B, 1), that is mere noise.

    `weights`, (B, G), sum to 1, and `units` are each filter's unit of variance.
    """
    ahead = np.arange(horizon + 1.0)[:, None]
    fading = FILTERS.damping**ahead
    # What a transient of 1 adds to the value so many steps later.
    effects = np.where(FILTERS.is_slope, (1 - fading) / (1 - FILTERS.damping), fading)
    shocks = FILTERS.transient * (1 - FILTERS.damping**2) * (effects[:-1] ** 2).cumsum(0)
    ahead, effects = ahead[1:] + 0 * effects[1:], effects[1:]
    loadings, estimates = (np.ones_like(ahead), ahead, effects), state[:3]
    mean = sum(
        (weights * estimate) @ loading.T for estimate, loading in zip(estimates, loadings, strict=True)
    )
    squares = (weights * units) @ (FILTERS.noise + ahead * FILTERS.wander + shocks).T
    pairs = [(i, j) for i in range(3) for j in range(i, 3)]
    for (i, j), covariance in zip(pairs, state[3:9], strict=True):
        moment = weights * (units * covariance + estimates[i] * estimates[j])
        squares += (1 + (i != j)) * moment @ (loadings[i] * loadings[j]).T
    return np.asarray(mean), np.maximum(squares - mean**2, 0), (weights * units) @ FILTERS.noise[:, None]
