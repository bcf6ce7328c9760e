"""Steps for which a table has no row. In a record of sales they may mean that nothing was sold."""

from dataclasses import replace

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.series.closures import own_closures
from gatewise.data.series.series import MAX_STEPS, Series
from gatewise.errors import InputError

_MANY = 0.1
_FEWEST_GAPS = 3


def with_absences_settled(series: Series, is_absent: np.ndarray, choice: str | None) -> Series:
    """`is_absent` marks steps. A series' own closures are no absences."""
    if choice == "unknown" or (choice is None and np.mean(is_absent) <= _MANY):
        return series
    values, is_absent = series.values, is_absent.copy()
    closures = {}
    for row in np.flatnonzero(np.logical_or.reduceat(is_absent, values.starts)).tolist():
        own = is_absent[values.starts[row] :][: values.lengths[row]]
        own[: series.beginnings[row]] = False
        if (closed := series_closures(series, row)) is not None:
            own &= ~np.resize(closed, len(own))
            closures[row] = closed
    if choice == "zero":
        return _with_zeros(series, is_absent, closures)
    absent, known = np.count_nonzero(is_absent), np.count_nonzero(~np.isnan(values.values))
    gaps = np.count_nonzero(is_absent[1:] & ~is_absent[:-1])
    # A record that writes its zeros down, or often goes below zero, shows that a gap is something else.
    is_like_sales = (
        np.count_nonzero(values.values == 0) < _MANY * absent and np.mean(values.values < 0) < 0.05
    )
    if absent > _MANY * (absent + known) and gaps >= _FEWEST_GAPS and is_like_sales:
        raise InputError(
            f"{series.source} has no value for {absent / (absent + known):.0%} of its steps of "
            f"{series.frequency}; give --absent zero if nothing was sold or counted then, "
            "or --absent unknown if nothing was recorded"
        )
    return series


def series_closures(series: Series, row: int) -> np.ndarray | None:
    """A mask over a week of steps from the series' first, if it is closed at some of them."""
    is_known = ~np.isnan(series.history(row))
    return None if is_known.all() else own_closures(series.frequency, series.first_ticks[row], is_known)


def _with_zeros(series: Series, is_absent: np.ndarray, closures: dict[int, np.ndarray]) -> Series:
    """What did not sell lately has zeros too, up to the table's last value."""
    old, size = series.values, series.frequency.size
    lengths = old.lengths
    if series.frequency.unit != "row":
        last = (series.first_ticks + (series.ends - 1) * size).max()
        lengths = np.maximum(lengths, (last - series.first_ticks) // size + 1)
        is_absent &= series.first_ticks[old.rows] + old.steps * size <= last
    if lengths.sum(dtype=np.float64) > MAX_STEPS:
        raise InputError(f"with its zeros, {series.source} passes the limit of {MAX_STEPS:,} steps")
    values = Ragged(np.zeros(lengths.sum()), lengths)
    for row, closed in closures.items():
        values.values[values.starts[row] :][: lengths[row]][np.resize(closed, lengths[row])] = np.nan
    places = values.starts[old.rows] + old.steps
    values.values[places] = np.where(is_absent, 0, old.values)
    covariates = np.full((len(values.values), series.covariates.shape[1]), np.nan)
    covariates[places] = series.covariates
    return replace(series, values=values, covariates=covariates)
