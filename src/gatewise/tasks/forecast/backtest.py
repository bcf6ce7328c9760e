"""Forecasts of steps whose values are known: which windows those are, and the result of each."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from gatewise.data.series.series import MAX_STEPS, Series, continued
from gatewise.data.table.cells import as_text
from gatewise.data.table.table import Table
from gatewise.errors import InputError
from gatewise.tasks.forecast.distributions import MEDIAN, Distribution
from gatewise.tasks.forecast.features import ForecastExamples
from gatewise.tasks.forecast.scores import Scored
from gatewise.tasks.forecast.tables import as_frame, forecast_columns, forecast_table
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.results import Results

log = logging.getLogger("gatewise")


def held_out(
    series: Series, history: Series | None, horizon: int, count: int | None, warn: bool = True
) -> Windows:
    """The last `count` horizons of each series, or with the `history` that it continues, the first."""
    if history is not None:
        series, firsts = continued(history, series, 0 if series.layout["absent"] == "zero" else np.nan)
        counts = np.minimum(-((firsts - series.ends) // horizon), min(count or MAX_STEPS, MAX_STEPS))
        return Windows.spaced(series, firsts, counts, horizon)
    counts = np.minimum((series.ends - series.beginnings - 1) // horizon, min(count or 1, MAX_STEPS))
    problem = f"{series.name(int(counts.argmin()))} is too short for {count or 1} x {horizon} steps"
    if not counts.any():
        raise InputError(f"{problem}; give what came before it with --history")
    if warn and counts.min() < (count or 1):
        log.warning("%s; only the windows that fit are scored", problem)
    return Windows.spaced(series, series.ends - counts * horizon, counts, horizon)


def summarised(windows: Windows, forecast: Distribution) -> np.ndarray:
    """(11, H, B): the quantiles, the mean, and the share of the forecast that is below the truth."""
    return np.concatenate([forecast.quantiles, [forecast.mean, forecast.share_below(windows.truth())]])


def scored(windows: Windows, summary: np.ndarray, season: int, mase_season: int) -> Scored:
    baselines = np.stack([windows.naive(season), windows.naive(1)])
    return Scored(
        windows.truth(), summary[:-2], summary[-2], baselines, windows.naive_errors(mase_season)[None]
    )


@dataclass(frozen=True, eq=False)
class Backtest(Results):
    """A forecaster's results. An example is one window, and its error is its MASE.

    `actual` and `predicted`, the median, are (windows, horizon), like the arrays below.

    Example:
        backtest = model.results("load.csv", windows=30)
        unusual = backtest.frame().filter(pl.col("percentile") > 99)
    """

    #: Where each forecast starts, in which series.
    windows: Windows = field(repr=False)
    #: (windows, horizon, 9), at 0.1 to 0.9.
    quantiles: np.ndarray = field(repr=False)
    mean: np.ndarray = field(repr=False)
    #: Of each actual value in its forecast, from 0 to 100.
    percentiles: np.ndarray = field(repr=False)
    seasonal_naive: np.ndarray = field(repr=False)
    _scored: Scored = field(repr=False)

    def frame(self) -> pl.DataFrame:
        """The rows that `gatewise evaluate -o` writes: one for each series, origin and step.

        Example:
            model.results("load.csv", windows=30).frame().write_parquet("backtest.parquet")
        """
        return as_frame(self.table())

    def by_step(self) -> pl.DataFrame:
        """The scores at each step ahead, beside the baselines'.

        Example:
            model.results("load.csv", windows=30).by_step().select("steps_ahead", "mase", "coverage_80")
        """
        steps = range(self.windows.horizon)
        return pl.DataFrame(
            [{"steps_ahead": 1 + own} | self._scored.of_step(own).beside_baselines() for own in steps]
        )


def backtest_of(
    examples: ForecastExamples, summaries: Iterable[np.ndarray], mase_season: int, by_step: bool
) -> Backtest:
    windows, summary = examples.windows, np.concatenate(list(summaries), axis=2)
    series, whole = windows.series, scored(windows, summary, examples.schema["season"], mase_season)
    scores, targets = whole.beside_baselines(), series.layout.get("targets", ())
    groups = {
        f"target_{name}": whole.of_windows(windows.rows % len(targets) == number)
        for number, name in enumerate(targets)
    } | {f"step_{1 + step}": whole.of_step(step) for step in range(windows.horizon * by_step)}
    scores |= {f"{group}_{name}": v for group, own in groups.items() for name, v in own.scores().items()}
    percentiles = np.where(np.isnan(whole.truth), np.nan, 100 * summary[-1])
    errors = np.ma.masked_invalid(np.abs(whole.truth - whole.quantiles[MEDIAN])).mean(0)
    starts = as_text(series.frequency.shown(windows.ticks(np.array(0))))

    def table() -> Table:
        forecast = forecast_columns(whole.quantiles, whole.mean, mean_first=False)
        numbers = {"actual": whole.truth, "percentile": percentiles, **forecast}
        return forecast_table(windows, numbers | {"seasonal_naive": whole.baselines[0]}, is_backtest=True)

    return Backtest(
        scores=scores,
        examples=examples,
        inputs=[(series.ids[row], start) for row, start in zip(windows.rows, starts, strict=True)],
        actual=list(whole.truth.T),
        predicted=list(whole.quantiles[MEDIAN].T),
        errors=np.ma.divide(errors, whole.naive_errors[0]).filled(np.nan),
        table=table,
        windows=windows,
        quantiles=whole.quantiles.T,
        mean=whole.mean.T,
        percentiles=percentiles.T,
        seasonal_naive=whole.baselines[0].T,
        _scored=whole,
    )
