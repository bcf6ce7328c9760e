"""Sample paths as quantiles, and those as the rows that a forecaster writes."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from gatewise.data.series.absences import series_closures
from gatewise.data.series.series import Series
from gatewise.data.table.cells import column_of
from gatewise.data.table.table import Table, distinct_names
from gatewise.tasks.forecast.scores import MEDIAN, QUANTILES

_BATCHES_IN_A_TABLE = 32


def summarised(paths: np.ndarray, are_counts: bool) -> np.ndarray:
    """From (horizon, windows, paths), the nine quantiles and the mean: (10, horizon, windows)."""
    # Each quantile is where a further path would fall below it that often.
    count = paths.shape[2]
    places = (QUANTILES * (count + 1) - 1).clip(0, count - 1)
    places, ordered = places.round() if are_counts else places, np.sort(paths, axis=2)
    below, above = (ordered[..., own(places).astype(int)] for own in (np.floor, np.ceil))
    return np.concatenate(
        [np.moveaxis(below + (above - below) * (places % 1), 2, 0), paths.mean(axis=2)[None]]
    )


def forecast_tables(
    series: Series, horizon: int, batches: Iterator[tuple[np.ndarray, np.ndarray]]
) -> Iterator[Table]:
    """For each series and step: its id and time, the median as `prediction`, the mean and quantiles.

    `batches` are numbers of series, in order, with their summaries. A step at which a series is closed,
    while others are open, is left out.
    """
    layout, ids = series.layout, column_of(series.ids)
    steps = series.ends[:, None] + np.arange(horizon)
    times = series.frequency.shown((series.first_ticks[:, None] + steps * series.frequency.size).ravel())
    time = "date" if isinstance(layout["time"], list) else layout["time"] or "step"
    names = [layout["id"], time, "prediction", "mean", *(f"q{level:g}" for level in QUANTILES)]
    while block := list(islice(batches, _BATCHES_IN_A_TABLE)):
        rows, summary = (np.concatenate(own, axis=-1) for own in zip(*block, strict=True))
        is_open = np.ones((len(rows), horizon), bool)
        for row, own in zip(rows, is_open, strict=True):
            if (closed := series_closures(series, row)) is not None:
                own &= ~closed[steps[row] % len(closed)]
        places = (rows[:, None] * horizon + np.arange(horizon))[is_open]
        numbers = summary.swapaxes(1, 2)[[MEDIAN, -1, *range(len(QUANTILES))]][:, is_open]
        cells = [ids.gather(places // horizon), times.gather(places), *map(column_of, numbers)]
        skipped = layout["id"] is None
        yield Table(distinct_names(names[skipped:]), cells[skipped:], series.source, places)
