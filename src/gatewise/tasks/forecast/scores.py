"""Scores of forecasts, as the M4 competition and GluonTS define them. Axes: H steps, B windows."""

import numpy as np

from gatewise.tasks.forecast.windows import Windows

QUANTILES = np.arange(1, 10) / 10
MEDIAN = 4
MOST_WIDENING = 4
_FEWEST_ORIGINS = 5


def quantile_losses(truth: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """(H, B): twice the mean pinball loss, which for a single value is its absolute error."""
    misses, levels = truth - quantiles, QUANTILES[:, None, None]
    return 2 * np.maximum(levels * misses, (levels - 1) * misses).mean(axis=0)


def forecast_scores(truth: np.ndarray, quantiles: np.ndarray, naive_errors: np.ndarray) -> dict[str, float]:
    """`quantiles` is (9, H, B), and its median is the point forecast. Missing truths count for nothing.

    A score that these data leave undefined, such as `wql` where every value is 0, is NaN.
    """
    known = ~np.isnan(truth)
    errors, sizes = np.abs(quantiles[MEDIAN] - truth), np.abs(quantiles[MEDIAN]) + np.abs(truth)
    is_scalable = known & (naive_errors > 0)
    scaled = (errors / np.where(naive_errors > 0, naive_errors, 1))[is_scalable]
    total = np.abs(truth[known]).sum()
    return {
        "rmse": float(np.sqrt(np.square(errors[known]).mean())),
        "mae": float(errors[known].mean()),
        "smape": float(200 * (errors / np.where(sizes > 0, sizes, 1))[known].mean()),
        "mase": float(scaled.mean()) if len(scaled) else np.nan,
        "wql": float(quantile_losses(truth, quantiles)[known].sum() / total) if total else np.nan,
        "coverage_80": float(((quantiles[0] <= truth) & (truth <= quantiles[-1]))[known].mean()),
    }


def widening_needed(truth: np.ndarray, quantiles: np.ndarray) -> float:
    """By how much the 80% intervals must grow around their medians to hold that share of the truths."""
    misses, reaches = truth - quantiles[MEDIAN], quantiles[[0, -1]] - quantiles[MEDIAN]
    reach = np.where(misses < 0, *reaches)
    is_usable = ~np.isnan(truth) & (reach != 0)
    ratios = misses[is_usable] / reach[is_usable]
    return float(np.quantile(ratios, 0.8).clip(1, MOST_WIDENING)) if len(ratios) else 1.0


def least_widening(history: np.ndarray, season: int, quantiles: np.ndarray) -> float:
    """By how much one forecast's 80% intervals, (9, H), must grow to match the best simple forecast's.

    Those are the mean, each step's seasonal mean, a line, the last value and the last season, each made
    at every step of the history from the steps before it.
    """
    origins, ahead = np.arange(max(3, season), len(history)), np.arange(quantiles.shape[1])[:, None]
    if len(origins) < _FEWEST_ORIGINS or not (reach := np.mean(quantiles[-1] - quantiles[0]) / 2):
        return 1.0
    history, steps = history - history[0], np.arange(len(history))
    mean = np.cumsum(history)[origins - 1] / origins
    moment = np.cumsum(steps * history)[origins - 1] / origins - mean * (origins - 1) / 2
    line = mean + 12 * moment / (origins**2 - 1) * (ahead + (origins + 1) / 2)
    same_step = origins + ahead % season - season
    seasonal_means = np.array([history[step % season : step + 1 : season].mean() for step in steps])
    forecasts = mean, seasonal_means[same_step], line, history[origins - 1], history[same_step]
    truth = np.append(history, np.full(len(ahead), np.nan))[origins + ahead]
    return float(min(np.nanquantile(np.abs(truth - own), 0.8) for own in forecasts) / reach)


def scores_beside_baselines(windows: Windows, quantiles: np.ndarray) -> dict[str, float]:
    season, truth = windows.schema["season"], windows.truth()
    naive_errors = _past_naive_errors(windows, season)
    scores = forecast_scores(truth, quantiles, naive_errors)
    for baseline, period in (("seasonal_naive", season), ("last_value", 1)):
        own = forecast_scores(truth, np.broadcast_to(windows.naive(period), quantiles.shape), naive_errors)
        scores |= {f"{baseline}_{name}": value for name, value in own.items() if name != "coverage_80"}
    return scores


def _past_naive_errors(windows: Windows, season: int) -> np.ndarray:
    """(B,): the mean error of the seasonal-naive forecast over all the history before each origin."""
    result = np.zeros(len(windows.rows))
    last, totals, counts = -1, result, result
    for window in np.argsort(windows.rows, kind="stable"):
        if (row := windows.rows[window]) != last:
            values = windows.series.history(row)
            errors = np.abs(values[season:] - values[:-season])
            last, totals, counts = row, np.nancumsum(errors), np.cumsum(~np.isnan(errors))
        if (end := windows.origins[window] - season - 1) >= 0:
            result[window] = totals[end] / max(1, counts[end])
    return result
