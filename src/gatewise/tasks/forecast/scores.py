"""Scores of forecasts. Axes: H steps ahead, B windows.

sMAPE is the M4 competition's, and the weighted quantile loss is GluonTS's. MASE has their formula, but they
scale daily and weekly data by a season of 1, and a forecaster scales by its own unless `mase_season` is
given.
"""

from typing import NamedTuple, Self

import numpy as np

from gatewise.tasks.forecast.distributions import MEDIAN, QUANTILES

BASELINES = ("seasonal_naive", "last_value")


def quantile_losses(truth: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """(H, B): twice the mean pinball loss, which for a single value is its absolute error."""
    misses, levels = truth - quantiles, QUANTILES[:, None, None]
    return 2 * np.maximum(levels * misses, (levels - 1) * misses).mean(axis=0)


class Scored(NamedTuple):
    """Forecasts with all that scores them. Missing truths count for nothing."""

    truth: np.ndarray  # (H, B)
    quantiles: np.ndarray  # (9, H, B)
    mean: np.ndarray  # (H, B)
    baselines: np.ndarray  # (2, H, B), as in `BASELINES`
    #: (1, B): what MASE divides by.
    naive_errors: np.ndarray

    def of_step(self, step: int) -> Self:
        truth, quantiles, mean, baselines = (own[..., step : step + 1, :] for own in self[:4])
        return self._replace(truth=truth, quantiles=quantiles, mean=mean, baselines=baselines)

    def of_windows(self, windows: np.ndarray) -> Self:
        return type(self)(*(own[..., windows] for own in self))

    def scores(self) -> dict[str, float]:
        """`rmse` is the mean's, and the other errors the median's.

        One that these data leave undefined, such as `wql` where every value is 0, is NaN.
        """
        truth, median, known = self.truth, self.quantiles[MEDIAN], ~np.isnan(self.truth)
        errors, sizes = np.abs(median - truth), np.abs(median) + np.abs(truth)
        is_scalable, total = self.naive_errors > 0, np.abs(truth[known]).sum()
        return {
            "rmse": _mean(np.square(self.mean - truth)[known]) ** 0.5,
            "mae": _mean(errors[known]),
            "smape": 200 * _mean((errors / np.where(sizes > 0, sizes, 1))[known]),
            "mase": _mean((errors / np.where(is_scalable, self.naive_errors, 1))[known & is_scalable]),
            "wql": float(quantile_losses(truth, self.quantiles)[known].sum() / total) if total else np.nan,
            "coverage_80": _mean(((self.quantiles[0] <= truth) & (truth <= self.quantiles[-1]))[known]),
        }

    def beside_baselines(self) -> dict[str, float]:
        scores = self.scores()
        for baseline, values in zip(BASELINES, self.baselines, strict=True):
            own = self._replace(quantiles=np.broadcast_to(values, self.quantiles.shape), mean=values)
            scores |= {f"{baseline}_{name}": v for name, v in own.scores().items() if name != "coverage_80"}
        return scores


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else np.nan
