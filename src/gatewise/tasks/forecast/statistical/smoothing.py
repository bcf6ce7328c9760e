"""The statistical forecast. Axes: B histories, T steps, G filters, H steps ahead."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gatewise.tasks.forecast.statistical.kalman import FILTERS, State, filtered, predicted
from gatewise.tasks.forecast.statistical.seasonality import moving_average, seasonally_adjusted

# No filter is the true model, so their likelihoods would be too sure.
_TEMPERATURE = 0.6
_VOLATILITY_STEPS, _RECENT_STEPS, _FEWEST_CHANGES = 13, 24, 3
# A spike is this many times the change that four steps in five stay under.
_SPIKE = 10
_IS_SIMPLE = (FILTERS.transient == 0) & (FILTERS.drift == 0)
_IS_SLOW = _IS_SIMPLE & (FILTERS.noise >= 0.75)
# Between these shares of zeros, demand turns intermittent. A closed day a week stays under them.
_MANY_ZEROS = 0.15, 0.4
# In fewer seasons than this, two large orders a season apart would pass for a pattern.
_INTERMITTENT_SEASONS = 8


class Smoothed(NamedTuple):
    """Each field is (B, H). Variances are NaN for a history of three values or fewer."""

    mean: np.ndarray
    variance: np.ndarray
    #: The share of the variance that is noise, which later steps do not share.
    noise: np.ndarray


def smoothed(history: np.ndarray, seasons: Sequence[int], horizon: int, is_amount: bool = False) -> Smoothed:
    """Forecasts (B, T) histories, which end together and are NaN where they have no value.

    If the values are amounts, many zeros show intermittent demand.
    """
    factors, terms, leverage = np.ones((3, len(history), 1)) * np.array([1, 0, 0])[:, None, None]
    # What a short history or a gap leaves undefined is NaN.
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        zeros = _mean(np.where(np.isnan(history), np.nan, history == 0))
        intermittence = is_amount * np.interp(zeros, _MANY_ZEROS, (0, 1))
        count = (~np.isnan(history)).sum(1, keepdims=True)
        for season in seasons:
            if history.shape[1] > season:
                strength = 1 - intermittence * (count < _INTERMITTENT_SEASONS * season)
                own = seasonally_adjusted(history, season, horizon, strength)
                history, factors, terms = own.adjusted, factors * own.factors, terms + factors * own.terms
                leverage = np.minimum(leverage + own.leverage, 0.7)
        history = history if is_amount else _without_spikes(history)
        mean, variance, noise = _without_seasons(history, horizon, intermittence)
        # The indices hid some of the past errors, and are themselves uncertain.
        uncertain = leverage * variance[:, :1]
        share = np.nan_to_num((noise + uncertain) / (variance + uncertain)).clip(0, 1)
        return Smoothed(mean * factors + terms, (variance + uncertain) / (1 - leverage) * factors**2, share)


def _mean(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=1, keepdims=True) / (~np.isnan(values)).sum(1, keepdims=True)


def _without_spikes(history: np.ndarray) -> np.ndarray:
    """A lone value far from both its neighbours, such as a typing error, would widen every later interval."""
    changes = np.diff(history, prepend=np.nan, append=np.nan)
    sizes = np.sort(np.abs(changes), axis=1)
    usual = np.take_along_axis(sizes, (0.8 * np.isfinite(sizes).sum(1, keepdims=True)).astype(int), axis=1)
    jumps = np.where(np.abs(changes) > _SPIKE * np.where(usual > 0, usual, np.inf), np.sign(changes), 0)
    return np.where(jumps[:, 1:] * jumps[:, :-1] < 0, np.nan, history)


def _without_seasons(
    history: np.ndarray, horizon: int, intermittence: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    known, steps = ~np.isnan(history), np.arange(history.shape[1])
    first = known.argmax(1)[:, None]
    has_begun, start = steps > first, np.take_along_axis(history, first, axis=1)
    # From each value to the one before it, across any gap.
    latest = np.take_along_axis(history, np.maximum.accumulate(steps * known, axis=1), axis=1)
    changes = history - np.pad(latest, ((0, 0), (1, 0)), constant_values=np.nan)[:, :-1]
    count = (known & has_begun).sum(1, keepdims=True)
    size = np.nan_to_num(_mean(np.abs(changes)))
    unit = np.where(size > 0, size, 1)
    # An error counts for less in a stretch where the series moves more.
    volatility = 0.2 + 0.8 * np.nan_to_num(
        moving_average(np.abs(changes) / unit, _VOLATILITY_STEPS)[0], nan=1
    )
    volatility **= 1 - intermittence
    values = (history - start) / unit
    state = filtered(np.nan_to_num(values), (known & has_begun) / volatility**2, has_begun)

    log_likelihood = -count / 2 * np.log(state.squares + 1e-12) - state.log_variances / 2
    weights = _softmax(_TEMPERATURE * log_likelihood + FILTERS.log_prior)
    # One sale after a long lull would pass for a new level, so such a series is smoothed slowly.
    weights += intermittence * (_IS_SLOW / _IS_SLOW.sum() - weights)
    recent = _mean(np.where(has_begun, volatility**2, np.nan)[:, -_RECENT_STEPS:])
    units = recent * state.squares / np.maximum(count - 2, 1)
    mean, variance, noise = predicted(state, weights, units, horizon)

    # Theta's half of the long-run slope does best where the changes leave a drift in doubt.
    evidence = np.abs(_mean(changes)) / np.sqrt(_mean((changes - _mean(changes)) ** 2) / count)
    share = np.nan_to_num((1 - intermittence) / (1 + (1 + evidence) ** 2))
    mean += share * (_theta(values, state, log_likelihood, horizon) - mean)
    is_short = count < _FEWEST_CHANGES
    mean = np.where(is_short, latest[:, -1:], start + unit * mean)
    return mean, np.where(is_short, np.nan, variance * size**2), noise * size**2


def _theta(values: np.ndarray, state: State, log_likelihood: np.ndarray, horizon: int) -> np.ndarray:
    """Simple exponential smoothing, with half the slope of a line through the values (Hyndman and Billah)."""
    steps = np.arange(values.shape[1]) + 0 * values
    steps -= _mean(steps)
    slope = np.nan_to_num(_mean(steps * values) / _mean(steps**2))
    weights, count = _softmax(log_likelihood[:, _IS_SIMPLE]), (~np.isnan(values)).sum(1, keepdims=True)
    delays = 1 / np.maximum(1 - FILTERS.noise[_IS_SIMPLE], 2 / count)
    level = (weights * (state.level[:, _IS_SIMPLE] + slope / 2 * delays)).sum(1, keepdims=True)
    return level + slope / 2 * np.arange(horizon)


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
