"""Forecasts as the rows that a forecaster writes. Axes: H steps ahead, B windows."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from gatewise.data.series.absences import series_closures
from gatewise.data.table.cells import as_text, column_of
from gatewise.data.table.table import Table, distinct_names
from gatewise.tasks.forecast.distributions import MEDIAN, QUANTILES
from gatewise.tasks.forecast.windows import Windows


def forecast_columns(quantiles: np.ndarray, mean: np.ndarray, mean_first: bool) -> dict[str, np.ndarray]:
    points = [("prediction", quantiles[MEDIAN]), ("mean", mean)]
    levels = {f"q{level:g}": own for level, own in zip(QUANTILES, quantiles, strict=True)}
    return dict(points[::-1] if mean_first else points) | levels


def forecast_table(windows: Windows, numbers: Mapping[str, np.ndarray], is_backtest: bool = False) -> Table:
    """A row for each window and step: its series and time, and then the `numbers`, each (H, B).

    A step at which a series is closed, while others are open, is left out.
    """
    series, layout, ahead = windows.series, windows.series.layout, np.arange(windows.horizon)
    is_open = np.ones((len(windows), windows.horizon), bool)
    for row in np.unique(windows.rows):
        if (closed := series_closures(series, row)) is not None:
            own = windows.rows == row
            is_open[own] = ~closed[(windows.origins[own, None] + ahead) % len(closed)]
    owners, steps = np.nonzero(is_open)
    ids, targets = zip(*map(series.id_and_target, windows.rows), strict=True)
    cells = [(layout["id"], column_of(ids).gather(owners))] if layout["id"] is not None else []
    if "targets" in layout:
        cells.append(("target", column_of(targets).gather(owners)))
    if is_backtest:
        cells.append(("origin", series.frequency.shown(windows.ticks(np.array(-1))).gather(owners)))
    time = "date" if isinstance(layout["time"], list) else layout["time"] or "step"
    cells.append((time, series.frequency.shown(windows.ticks(ahead).T[is_open])))
    if is_backtest:
        cells.append(("steps_ahead", column_of(steps + 1)))
    cells += [(name, column_of(own.T[is_open]).fill_nan(None)) for name, own in numbers.items()]
    names, columns = zip(*cells, strict=True)
    return Table(distinct_names(names), list(columns), series.source, range(len(owners)))


def as_frame(table: Table) -> pl.DataFrame:
    cells = (as_text(column) if column.dtype.is_temporal() else column for column in table.columns)
    return pl.DataFrame(dict(zip(table.names, cells, strict=True)))
