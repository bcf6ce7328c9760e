"""Seasonal adjustment by classical decomposition. Axes: B histories, T steps, H steps ahead.

Histories end together, and are NaN before they begin and in their gaps.
"""

from typing import NamedTuple

import numpy as np

# How much a season counts against the one after it, and the log of each choice's prior weight.
_DECAYS = {0.97: 0.0, 0.8: 1.5, 0.3: -1.0}
# Errors round a moving average are not independent, so their likelihood would be too sure.
_TEMPERATURE = 0.2
# How strongly each frequency's shrinkage is drawn to that of the whole pattern.
_POOLING = 4.0
_LEAST_FACTOR = 0.05


class Adjustment(NamedTuple):
    """A value is `adjusted * factor + term`."""

    adjusted: np.ndarray  # (B, T)
    factors: np.ndarray  # (B, H), for the steps ahead
    terms: np.ndarray  # (B, H)
    #: (B, 1): the share of each value's noise that its own seasonal index has absorbed.
    leverage: np.ndarray


def moving_average(values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The centred mean of the known values, and their share of the `width`."""
    known = ~np.isnan(values)
    padded = np.pad([np.where(known, values, 0), known], ((0, 0), (0, 0), (width // 2 + 1, width // 2)))
    totals = padded.cumsum(2)
    sums = totals[..., width:] - totals[..., :-width]
    total, count = sums if width % 2 else (sums[..., 1:] + sums[..., :-1]) / 2
    return total / count, count / width


def _trend(values: np.ndarray, season: int) -> np.ndarray:
    """The moving average over a season, continued in a line where it would run past a history's ends."""
    steps, known = np.arange(values.shape[1]), ~np.isnan(values)
    # A step that is always missing, such as a closed day, must not tilt the average, so gaps stay out of it.
    average = moving_average(values, season)[0]
    last = np.full((len(values), 1), steps[-1] - season // 2)
    first = np.minimum(known.argmax(1)[:, None] + season // 2, last)

    def at(places: np.ndarray) -> np.ndarray:
        return np.take_along_axis(average, places, axis=1)

    early, late = (
        at(np.minimum(last, first + season)) - at(first),
        at(last) - at(np.maximum(first, last - season)),
    )
    inside = steps.clip(first, last)
    return at(inside) + (steps - inside) * np.nan_to_num(np.where(steps > last, late, early)) / season


def _indices(deviations: np.ndarray, known: np.ndarray, decay: float) -> tuple[np.ndarray, ...]:
    """From (B, seasons, steps): seasonal indices, the same without each value's own part, and leverage.

    Each frequency is shrunk to the share that the other seasons predict, so that noise gives no pattern.
    """
    rounds, season = np.arange(deviations.shape[1]), deviations.shape[2]
    kernel = decay ** np.abs(rounds[:, None] - rounds).clip(max=200)
    totals, weights = kernel @ deviations, kernel @ known
    others = (totals - deviations) / (weights - known + 1e-6)
    has_others = known * (weights - known > 1e-6)
    actual, predicted = (np.fft.rfft(has_others * own)[..., 1:] for own in (deviations, others))
    agreement, power = (actual * predicted.conj()).real.sum(1), (np.abs(predicted) ** 2).sum(1)
    whole = np.nan_to_num(agreement.sum(1) / power.sum(1)).clip(0, 1)[:, None]
    seasons = has_others.sum((1, 2))[:, None] / season
    doubt = _POOLING * (np.abs(actual - predicted) ** 2).sum(1) / seasons
    shares = np.nan_to_num((agreement + whole * doubt) / (power + doubt)).clip(0, 1)
    gains = np.pad(shares, ((0, 0), (1, 0)))[:, None]
    fitted, held_out = (
        np.fft.irfft(np.fft.rfft(own) * gains, season).reshape(len(own), -1)
        for own in (totals / (weights + 1e-6), others)
    )
    leverage = (known / (weights + 1e-6)).sum((1, 2)) / known.sum((1, 2))
    return fitted, held_out, shares.mean(1) * np.nan_to_num(leverage)


def seasonally_adjusted(history: np.ndarray, season: int, horizon: int, strength: np.ndarray) -> Adjustment:
    """Averages additive and multiplicative indices of several memories, by how well each predicts.

    `strength`, (B, 1), is the share of them to use.
    """
    values = np.pad(history, ((0, 0), (-history.shape[1] % season, 0)), constant_values=np.nan)
    trend = _trend(values, season)
    known = np.isfinite(values - trend)
    is_positive = ((values > 0) & (trend > 0) | ~known).all(1, keepdims=True)
    size = np.where(is_positive & known, trend, 1)
    by_season = known.reshape(len(values), -1, season).astype(np.float64)
    fits, leverages, log_weights = [], [], []
    for unit in (1, size):
        deviations = np.where(known, values - trend, 0) / unit
        for decay, prior in _DECAYS.items():
            fitted, held_out, leverage = _indices(deviations.reshape(by_season.shape), by_season, decay)
            squares = (known * ((deviations - held_out) * unit) ** 2 / size).sum(1)
            log_weights.append(prior - _TEMPERATURE * known.sum(1) / 2 * np.log(squares + 1e-300))
            fits.append(fitted)
            leverages.append(leverage)
    weights = np.exp(log_weights - np.max(log_weights, axis=0))
    weights *= strength[:, 0] / weights.sum(0)
    additive, relative = (weights[..., None] * fits).reshape(2, len(_DECAYS), *values.shape).sum(1)
    factors = (1 + relative * is_positive).clip(_LEAST_FACTOR)
    terms = additive + relative * ~is_positive
    ahead = np.arange(horizon) % season - season
    return Adjustment(
        ((values - terms) / factors)[:, -history.shape[1] :],
        factors[:, ahead],
        terms[:, ahead],
        (weights * leverages).sum(0)[:, None],
    )
