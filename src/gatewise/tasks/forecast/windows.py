"""The places in series from which forecasts are made. Axes: H steps ahead, B windows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.series.series import Series


@dataclass(frozen=True)
class Windows:
    """A window is a series up to some step, its origin, and the horizon that begins there."""

    series: Series
    #: For each window, its series and its origin there.
    rows: np.ndarray
    origins: np.ndarray
    #: For each series, the step from which its values are out of bounds.
    ends: np.ndarray
    horizon: int

    @classmethod
    def spaced(
        cls, series: Series, firsts: np.ndarray, counts: np.ndarray, horizon: int, hop: int = 0
    ) -> Self:
        """For each series, `counts` windows from the step `firsts`: end to end, or `hop` steps apart."""
        places = Ragged(np.zeros(counts.sum()), counts)
        origins = firsts[places.rows] + places.steps * (hop or horizon)
        return cls(series, places.rows, origins, series.ends, horizon)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, windows: np.ndarray) -> Self:
        return replace(self, rows=self.rows[windows], origins=self.origins[windows])

    @property
    def history_lengths(self) -> np.ndarray:
        return self.origins - self.series.beginnings[self.rows]

    def at(self, offsets: np.ndarray, filled: bool = False) -> np.ndarray:
        """(*offsets.shape, B): the values so many steps from each origin, and NaN out of bounds.

        A gap is NaN too, or if `filled` takes the last value before it.
        """
        steps, values = self.origins + offsets[..., None], self.series.values
        found = (self.series.filled if filled else values.values).take(
            values.starts[self.rows] + steps, mode="clip"
        )
        return np.where((steps >= 0) & (steps < self.ends[self.rows]), found, np.float64("nan"))

    def ticks(self, offsets: np.ndarray) -> np.ndarray:
        """The times of those steps, in the frequency's ticks."""
        steps = self.origins + offsets[..., None]
        return self.series.first_ticks[self.rows] + steps * self.series.frequency.size

    def covariates(self, offsets: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(*offsets.shape, B, columns): those covariates as they last were at each of the steps."""
        values = self.series.values
        steps = (self.origins + offsets[..., None]).clip(0, values.lengths[self.rows] - 1)
        return self.series.filled_covariates[(values.starts[self.rows] + steps)[..., None], columns]

    def truth(self) -> np.ndarray:
        """(H, B)."""
        return self.at(np.arange(self.horizon))

    def naive(self, season: int) -> np.ndarray:
        """(H, B): the last season repeated, or the last value where the history is shorter than that."""
        repeated = self.at(np.arange(self.horizon) % season - season, filled=True)
        return np.where(np.isnan(repeated), self.at(np.array(-1), filled=True), repeated)

    def naive_errors(self, season: int) -> np.ndarray:
        """(B,): the mean error of the seasonal-naive forecast over all the history before each origin."""
        result = np.zeros(len(self))
        last, totals, counts = -1, result, result
        for window in np.argsort(self.rows, kind="stable"):
            if (row := self.rows[window]) != last:
                values = self.series.history(row)
                errors = np.abs(values[season:] - values[:-season])
                last, totals, counts = row, np.nancumsum(errors), np.cumsum(~np.isnan(errors))
            if (end := min(self.origins[window] - season, len(totals)) - 1) >= 0:
                result[window] = totals[end] / max(1, counts[end])
        return result

    def constants(self, fewest: int) -> np.ndarray:
        """(B,): the one value of a history that has had it so many times and never another; else NaN."""
        recent = self.at(np.arange(-fewest, 0), filled=True)
        constants = np.where((recent == recent[-1]).all(axis=0), recent[-1], np.nan)
        for index in np.flatnonzero(~np.isnan(constants)):
            history = self.series.history(self.rows[index])[: self.origins[index]]
            if not fewest <= np.sum(history == constants[index]) == np.sum(~np.isnan(history)):
                constants[index] = np.nan
        return constants
