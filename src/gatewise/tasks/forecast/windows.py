"""Windows of series for the forecaster. Axes: T steps (C of context, then H of horizon), B windows, K lags.

A window's origin is its first step to forecast. Nothing from the origin on enters its scaling, its past
covariates or its lags: for a lag inside the horizon, the same point of the last known season stands in.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatewise.data.series.series import Series
from gatewise.tasks.signal.network import MAX_SCALED


class ForecastBatch(NamedTuple):
    lags: Tensor  # (T, B, K), scaled
    known: Tensor  # (T, B, K), 1 where the lag is a real value and 0 where another stands in
    calendar: Tensor  # (T, B, features)
    covariates: Tensor  # (T, B, covariates)
    centre: Tensor  # (B,), in float64; a scaled value is (value - centre) / spread
    spread: Tensor  # (B,), likewise
    targets: Tensor  # (H, B), scaled; NaN where missing


@dataclass(frozen=True)
class Windows:
    series: Series
    #: For each window, its series and its origin there.
    rows: np.ndarray
    origins: np.ndarray
    #: For each series, the step from which its values are out of bounds.
    ends: np.ndarray
    schema: dict[str, Any]

    @property
    def lengths(self) -> np.ndarray:
        return np.full(len(self.rows), self.schema["context"] + self.schema["horizon"])

    def truth(self, windows: Any = slice(None)) -> np.ndarray:
        """(H, B)."""
        steps = self.origins[windows] + np.arange(self.schema["horizon"])[:, None]
        return self._at(self.series.values.values, self.rows[windows], steps)

    def naive(self, season: int) -> np.ndarray:
        """(H, B): the last season repeated, or the last value where the history is shorter than that."""
        steps = self.origins + np.arange(self.schema["horizon"])[:, None] % season - season
        repeated, last = (self._at(self.series.filled, self.rows, each) for each in (steps, self.origins - 1))
        return np.where(np.isnan(repeated), last, repeated)

    def batch(self, windows: np.ndarray) -> ForecastBatch:
        series, schema, rows, origins = self.series, self.schema, self.rows[windows], self.origins[windows]
        offsets = np.arange(-schema["context"], schema["horizon"])[:, None]
        centre, spread = self.scale(rows, origins)
        # Each distinct step that some lag needs is fetched once.
        needed, places = np.unique(offsets - np.array(schema["lags"]), return_inverse=True)
        is_hidden = needed >= 0
        steps = origins + np.where(is_hidden, needed % schema["season"] - schema["season"], needed)[:, None]
        scaled = np.nan_to_num((self._at(series.filled, rows, steps) - centre) / spread).clip(
            -MAX_SCALED, MAX_SCALED
        )
        known = ~np.isnan(self._at(series.values.values, rows, steps)) & ~is_hidden[:, None]
        lags, known = (each.astype(np.float32)[places].transpose(0, 2, 1) for each in (scaled, known))
        ticks = series.first_ticks[rows] + (origins + offsets) * series.frequency.size
        targets = ((self.truth(windows) - centre) / spread).clip(-1e6, 1e6).astype(np.float32)
        calendar = series.frequency.calendar(ticks, schema["cycles"])
        return ForecastBatch(
            *map(
                torch.as_tensor,
                (lags, known, calendar, self._covariates(rows, origins, offsets), centre, spread, targets),
            )
        )

    def constants(self, windows: np.ndarray, fewest: int) -> np.ndarray:
        """(B,): the one value of a history that has had it so many times and never another; else NaN."""
        rows, origins = self.rows[windows], self.origins[windows]
        recent = self._at(self.series.filled, rows, origins + np.arange(-fewest, 0)[:, None])
        constants = np.where((recent == recent[-1]).all(axis=0), recent[-1], np.nan)
        for index in np.flatnonzero(~np.isnan(constants)):
            history = self.series.history(rows[index])[: origins[index]]
            if not fewest <= np.sum(history == constants[index]) == np.sum(~np.isnan(history)):
                constants[index] = np.nan
        return constants

    def _at(self, values: np.ndarray, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """NaN out of bounds."""
        is_inside = (steps >= 0) & (steps < self.ends[rows])
        found = values.take(self.series.values.starts[rows] + steps, mode="clip")
        return np.where(is_inside, found, np.float64("nan"))

    def scale(self, rows: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the spread of the history before each origin."""
        recent = self._at(self.series.filled, rows, origins + np.arange(-self.schema["reach"], 0)[:, None])
        mean, count = np.nanmean(recent, axis=0), np.count_nonzero(~np.isnan(recent), axis=0)
        if self.schema["counts"]:
            return np.zeros_like(mean), np.abs(mean) + 0.25
        # A constant or very short history says little of how far the series may move.
        least = np.abs(mean) * np.maximum(1e-6, 1 / count**2)
        deviation = np.nanstd(recent, axis=0)
        if self.schema.get("scales_by_variation"):
            # Where a history varies this little, its level is an offset. A few steps may do so by chance.
            share = np.where(count >= 8, 1e-3, 1e-5)
            is_offset = (1e-14 * np.abs(mean) < deviation) & (deviation < share * np.abs(mean))
            least = np.where(is_offset, np.minimum(least, deviation * np.maximum(1, 64 / count**2)), least)
        spread = np.maximum(deviation, least)
        return mean, np.where(spread > 1e-30, spread, 1e-3 * self.schema["usual_spread"])

    def _covariates(self, rows: np.ndarray, origins: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """A known future is read at its step; the others as they last were before the step and the origin."""
        series = self.series
        is_future = np.array([each["role"] == "future" for each in series.layout["covariates"]], bool)
        steps = origins[:, None] + np.where(is_future, offsets, np.minimum(offsets - 1, -1))[:, None]
        places = series.values.starts[rows, None] + steps.clip(0, series.values.lengths[rows, None] - 1)
        return series.filled_covariates[places, np.arange(len(is_future))].astype(np.float32)
