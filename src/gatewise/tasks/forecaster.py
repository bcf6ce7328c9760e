"""`gatewise.Forecaster`: one network for many series, whose sample paths give quantiles."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
import torch

from gatewise.data.ragged import Ragged
from gatewise.data.series.absences import series_closures
from gatewise.data.series.frequency import frequency_of
from gatewise.data.series.reading import read_series
from gatewise.data.series.seasons import find_season, suited_lags
from gatewise.data.series.series import MAX_STEPS, Series, continued
from gatewise.data.table.cells import BLOCK_ROWS, as_text, column_of
from gatewise.data.table.table import Table, concatenated, distinct_names
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.devices import seeded
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.forecast_network import ForecastNetwork
from gatewise.tasks.forecast_scores import (
    MEDIAN,
    MOST_WIDENING,
    QUANTILES,
    forecast_scores,
    least_widening,
    quantile_losses,
    scores_beside_baselines,
    widening_needed,
)
from gatewise.tasks.forecast_windows import Windows
from gatewise.tasks.objective import Objective, in_batches
from gatewise.tasks.settings import ForecasterSettings

log = logging.getLogger("gatewise")

_MOST_BATCHES_AN_EPOCH, _USUAL_STEPS = 250, 3000
_MOST_EPOCHS, _UNVALIDATED_EPOCHS = 80, 3
_VALIDATION_WINDOWS, _VALIDATION_PATHS = 400, 32
_FEWEST_SPARED_STEPS, _ENOUGH_SPARED_STEPS = 6, 200
_PATHS_IN_A_BATCH, _BATCHES_IN_A_TABLE = 4096, 32
_FEW_VALUES, _FEW_TO_CALIBRATE = 2000, 150
_MOST_CONTEXT, _MOST_REACH, _MOST_LAGS = 200, 2000, 100
# Whole numbers around this size or less are modelled as counts.
_LARGEST_USUAL_COUNT = 20
# A negative binomial's variance is at least its mean, which is far too much for steadier counts.
_LEAST_DISPERSION = 0.4
# A series that has had one value for this many steps, and never another, is taken to keep it.
_FEWEST_CONSTANT_STEPS = 10


@dataclass
class _WindowObjective(Objective):
    """An epoch draws windows evenly. Drawn more often, the few largest series would be learnt by heart."""

    calibrate: Callable[[Windows], None] = lambda _: None

    def finish(self) -> None:
        self.calibrate(self.validation)

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        count = len(self.training.rows)
        shape = _batches_an_epoch(count, self.batch_size), min(self.batch_size, count)
        return list(rng.choice(count, shape))


def _spared_steps(lengths: np.ndarray, horizon: int) -> np.ndarray:
    """For validation, at each series' end: whole horizons up to a tenth of it, or of little data a fifth."""
    horizons = (lengths // (10 * horizon)).clip(1, -(-_VALIDATION_WINDOWS // len(lengths)))
    spared = np.minimum(np.maximum(horizons * horizon, _ENOUGH_SPARED_STEPS // len(lengths)), lengths // 5)
    return spared * (spared.sum() >= _FEWEST_SPARED_STEPS)


def _batches_an_epoch(windows: int, batch_size: int) -> int:
    return int(np.clip(windows // batch_size // 4, 8, _MOST_BATCHES_AN_EPOCH))


def _dispersion(parts: list[np.ndarray], season: int) -> float:
    """The typical series' variance over its mean, leaving out what its last value or season explains."""

    def noise(part: np.ndarray) -> float:
        return min(
            [
                part.var(),
                *(np.var(part[lag:] - part[:-lag]) / 2 for lag in {1, season} if len(part) > 4 * lag),
            ]
        )

    ratios = [noise(part) / part.mean() for part in parts if part.any() and len(part) > 1]
    return float(np.median(ratios)) if ratios else 1.0


class Forecaster(Estimator):
    """model = Forecaster(horizon=24).fit("load.csv")     # or a frame, one array, or a list of arrays

    model.predict("load.csv")                  # a polars frame: the next 24 steps, with quantiles
    model.evaluate("load.csv", windows=7)      # a rolling backtest, beside the seasonal-naive scores
    """

    kind, settings_type = "forecaster", ForecasterSettings

    def evaluate(
        self,
        data: Any,
        targets: Any = None,
        *,
        history: Any = None,
        windows: int | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """Scores the last horizon of each series, or the last `windows`, each from what came before it.

        With `history`, `data` is its continuation, and all of it is scored, or its first `windows` horizons.
        """
        if windows is not None and not (isinstance(windows, Integral) and windows >= 1):
            raise InputError(f"windows must be a whole number from 1, not {windows!r}")
        self._refuse_targets(targets)
        self._note_inputs(history)
        with self._using(data, options) as chosen:
            held = self._backtest(data, history, windows, chosen)
            return scores_beside_baselines(held, self._summary(held, chosen.samples)[:-1])

    def sample_paths(self, data: Any, **options: Any) -> dict[str, np.ndarray]:
        """For each series' id, (samples, horizon) ways in which it may go on."""
        with self._using(data, options) as chosen:
            windows = self._ahead(self._read(data, chosen))
            paths = {
                row: own.T
                for rows, drawn in self._paths(windows, chosen.samples)
                for row, own in zip(rows, drawn.swapaxes(0, 1), strict=True)
            }
        return {name: paths[row] for row, name in enumerate(windows.series.ids)}

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        self._refuse_targets(targets)
        series = read_series(data, self._reading(self.settings), {})
        lengths = series.ends - series.beginnings
        if lengths.max() < 2:
            raise InputError(
                f"{series.source} has no series with more than one value, so nothing can be learnt"
            )
        histories = [
            own[:end]
            for own, end in zip(
                Ragged(series.filled, series.values.lengths).split(), series.ends, strict=True
            )
        ]
        season = self.settings.season or series.frequency.usual_season() or find_season(histories)
        self.settings = self.settings.filled(
            season=season, horizon=series.horizon or (season if season > 1 else 12)
        )
        horizon = self.settings.horizon
        spared = _spared_steps(lengths, horizon) * (valid is None)
        ends = series.ends - spared
        self._describe(series, ends)
        log.info("horizon %d, season %d, %s", horizon, season, self.settings.distribution)
        network = self._network = self._build()
        is_trained = series.values.steps < ends[series.values.rows]
        network.scaling.measure(series.covariates[is_trained][:, network.numeric])

        is_origin = (
            is_trained
            & (series.values.steps > series.beginnings[series.values.rows])
            & ~np.isnan(series.values.values)
        )
        if not is_origin.any():
            raise InputError(f"{series.source} has too few values to learn from")
        rows = series.values.rows[is_origin]
        training = Windows(series, rows, series.values.steps[is_origin], ends, self.schema)
        # Where few steps are spared, their windows overlap.
        hop = int(np.clip(spared.sum() // _VALIDATION_WINDOWS, 1, horizon))
        validation = (
            self._windows(series, ends, -(-spared // hop), hop)
            if valid is None
            else self._validation(series, self._read(valid[0], self.settings))
        )
        kept = np.sort(rng.permutation(len(validation.rows))[: 2 * _VALIDATION_WINDOWS])
        validation = replace(validation, rows=validation.rows[kept], origins=validation.origins[kept])
        batches = _batches_an_epoch(len(rows), self.settings.batch_size)
        # With nothing to stop it, longer training would learn so few values by heart.
        most = _MOST_EPOCHS if len(validation.rows) else _UNVALIDATED_EPOCHS
        self.settings = self.settings.filled(epochs=min(_USUAL_STEPS // batches, most))
        return _WindowObjective(
            network,
            training,
            validation,
            self.settings.batch_size,
            self._validation_scores,
            calibrate=self._calibrate,
        )

    def _describe(self, series: Series, ends: np.ndarray) -> None:
        """Fills in the schema from the steps before `ends`."""
        settings, length = self.settings, int(np.median(ends - series.beginnings))
        parts = [
            own[:end][~np.isnan(own[:end])] for own, end in zip(series.values.split(), ends, strict=True)
        ]
        spreads, values = np.array([part.std() for part in parts]), np.concatenate(parts)
        are_counts = values.min() >= 0 and not (values % 1).any()
        if settings.distribution == "negative-binomial" and not are_counts:
            raise InputError(
                f"a negative binomial is for counts, and {series.source} has negative values or decimals"
            )
        is_small = np.median([part.mean() for part in parts]) <= _LARGEST_USUAL_COUNT and values.max() < 1e5
        self.settings = settings.filled(
            distribution="negative-binomial"
            if are_counts and is_small and _dispersion(parts, settings.season) >= _LEAST_DISPERSION
            else "student-t"
        )
        is_counted = self.settings.distribution == "negative-binomial"
        context = int(np.clip(max(settings.horizon, 2 * settings.season), 16, _MOST_CONTEXT))
        self.schema = {
            "layout": series.layout,
            "horizon": settings.horizon,
            "season": settings.season,
            "context": context,
            # The steps before the origin that set a window's scale.
            "reach": max(context, min(7 * settings.season, length // 2, _MOST_REACH)),
            "lags": suited_lags(settings.season, length),
            "cycles": series.frequency.cycles(int(ends.max())),
            "counts": is_counted,
            # Counts and the effects of covariates have a direction.
            "mirrors": len(values) < _FEW_VALUES and not (is_counted or series.layout["covariates"]),
            "widening": 1.0,
            # Both are absent from the first files of format 1, whose forecasts stay as they were.
            "scales_by_variation": True,
            "constants": "all" if not spreads.any() else "nonzero",
            "never_negative": bool(values.min() >= 0),
            "direct": any(each["role"] == "past" for each in series.layout["covariates"]),
            "usual_spread": float(np.median(spreads[spreads > 0])) if spreads.any() else 1.0,
        }

    def _check_schema(self) -> None:
        schema, settings = self.schema, self.settings
        if (schema["horizon"], schema["season"]) != (settings.horizon, settings.season):
            raise ValueError("its schema and its settings differ in horizon or season")
        for name in ("horizon", "season"):
            check_within(name, schema[name], 1, MAX_STEPS)
        check_within("context", schema["context"], 1, _MOST_CONTEXT)
        check_within("reach", schema["reach"], 1, _MOST_REACH)
        check_within("number of lags", len(schema["lags"]), 1, _MOST_LAGS)
        for lag in schema["lags"]:
            check_within("lag", lag, 1, MAX_STEPS)
        check_within("step", frequency_of(schema["layout"]["frequency"]).size, 1, 2**62)

    def _build(self) -> ForecastNetwork:
        return ForecastNetwork(self.schema, self.settings)

    def _read(self, data: Any, chosen: Any, history: Series | None = None) -> Series:
        """A continuation is read on the grid of its `history`."""
        layout = self.schema["layout"] | ({"frequency": history.layout["frequency"]} if history else {})
        series = read_series(data, self._reading(chosen), layout)
        for start in range(0, len(series.values.values) * self.schema["counts"], BLOCK_ROWS):
            values = series.values.values[start : start + BLOCK_ROWS]
            if len(wrong := np.flatnonzero((values < 0) | (values % 1 > 0))):
                row = int(np.searchsorted(series.values.starts, start + wrong[0], "right")) - 1
                raise InputError(
                    f"{series.name(row)} has the value {values[wrong[0]]:g}, and this model forecasts "
                    "counts; for negative values or decimals, train with --distribution student-t"
                )
        return series

    def _backtest(
        self, data: Any, history: Any, count: int | None, chosen: Any, warn: bool = True
    ) -> Windows:
        before = None if history is None else self._read(history, chosen)
        return self._held_out(self._read(data, chosen, before), before, count, warn)

    def _windows(self, series: Series, firsts: np.ndarray, counts: np.ndarray, hop: int = 0) -> Windows:
        """For each series, `counts` horizons from the step `firsts`: end to end, or `hop` steps apart."""
        places = Ragged(np.zeros(counts.sum()), counts)
        origins = firsts[places.rows] + places.steps * (hop or self.schema["horizon"])
        return Windows(series, places.rows, origins, series.ends, self.schema)

    def _validation(self, training: Series, valid: Series) -> Windows:
        """Validation data continues the training data if it can, and otherwise holds series of its own."""
        try:
            return self._held_out(valid, training, None)
        except InputError:
            return self._held_out(valid, None, -(-_VALIDATION_WINDOWS // len(valid.ids)), warn=False)

    def _held_out(
        self, series: Series, history: Series | None, count: int | None, warn: bool = True
    ) -> Windows:
        horizon = self.schema["horizon"]
        if history is not None:
            series, firsts = continued(history, series, 0 if series.layout["absent"] == "zero" else np.nan)
            return self._windows(
                series, firsts, np.minimum(-((firsts - series.ends) // horizon), count or MAX_STEPS)
            )
        counts = np.minimum((series.ends - series.beginnings - 1) // horizon, min(count or 1, MAX_STEPS))
        problem = f"{series.name(int(counts.argmin()))} is too short for {count or 1} x {horizon} steps"
        if not counts.any():
            raise InputError(f"{problem}; give what came before it with --history")
        if warn and counts.min() < (count or 1):
            log.warning("%s; only the windows that fit are scored", problem)
        return self._windows(series, series.ends - counts * horizon, counts)

    def _ahead(self, series: Series) -> Windows:
        """The horizon after each series' last value."""
        horizon = self.schema["horizon"]
        steps = series.ends + np.arange(horizon)[:, None]
        for index, covariate in enumerate(series.layout["covariates"]):
            if covariate["role"] == "future":
                values = series.covariates[:, index].take(series.values.starts + steps, mode="clip")
                if (lacks := (np.isnan(values) | (steps >= series.values.lengths)).any(axis=0)).any():
                    raise InputError(
                        f"{series.name(int(lacks.argmax()))} needs {covariate['name']!r} for the "
                        f"{horizon} steps to forecast; add those rows with the target left empty"
                    )
        return self._windows(series, series.ends, np.ones_like(series.ends))

    def _examples(self, data: Any, targets: Any, chosen: Any) -> Windows:
        return self._held_out(self._read(data, chosen), None, None)

    def _paths(self, windows: Windows, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of windows and their paths, (horizon, windows, count), the same at each call."""
        for rows, batch in in_batches(windows, max(1, _PATHS_IN_A_BATCH // count)):
            with seeded(self.settings.seed + int(rows[0]), self.settings.device):
                paths = self.network.sample(batch, count)
            yield rows, self._with_constants(windows, rows, paths.numpy(force=True))

    def _with_constants(self, windows: Windows, rows: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """Among series that vary, one of only zeros is a rare event that has not happened yet."""
        kind = self.schema.get("constants")
        if kind and not any(each["role"] == "future" for each in self.schema["layout"]["covariates"]):
            constants = windows.constants(rows, _FEWEST_CONSTANT_STEPS)
            is_kept = ~np.isnan(constants) & ((constants != 0) | (kind == "all"))
            paths[:, is_kept] = constants[is_kept, None]
        return paths

    def _summary(self, windows: Windows, count: int) -> np.ndarray:
        """(10, horizon, windows): the nine quantiles, and the mean."""
        summary = np.zeros((len(QUANTILES) + 1, self.schema["horizon"], len(windows.rows)))
        for rows, paths in self._paths(windows, count):
            summary[..., rows] = self._summarised(paths)
        return summary

    def _summarised(self, paths: np.ndarray) -> np.ndarray:
        # Each quantile is where a further path would fall below it that often.
        count = paths.shape[2]
        places = (QUANTILES * (count + 1) - 1).clip(0, count - 1)
        places, ordered = places.round() if self.schema["counts"] else places, np.sort(paths, axis=2)
        below, above = (ordered[..., own(places).astype(int)] for own in (np.floor, np.ceil))
        return np.concatenate(
            [np.moveaxis(below + (above - below) * (places % 1), 2, 0), paths.mean(axis=2)[None]]
        )

    def _validation_scores(self, windows: Windows) -> dict[str, float]:
        """The loss is the quantile loss in each window's own scale."""
        truth, quantiles = windows.truth(), self._summary(windows, _VALIDATION_PATHS)[:-1]
        if np.isnan(truth).all():
            return {}
        spread = windows.scale(windows.rows, windows.origins)[1]
        losses = np.nan_to_num(quantile_losses(truth, quantiles)).mean(axis=0)
        loss = np.minimum(losses / spread, 10).mean()
        scores = forecast_scores(truth, quantiles, spread)
        return {"loss": float(loss)} | {
            name: scores[name]
            for name in ("rmse", "smape", "wql", "coverage_80")
            if np.isfinite(scores[name])
        }

    def _calibrate(self, windows: Windows) -> None:
        """A network is surer of itself than unseen steps bear out, above all after learning from few."""
        if self.schema["counts"]:
            return
        series, paths = windows.series, 2 * _VALIDATION_PATHS
        with torch.no_grad():
            widening = widening_needed(windows.truth(), self._summary(windows, paths)[:-1])
            if len(series.values.values) < _FEW_TO_CALIBRATE and not series.layout["covariates"]:
                # So few held-out steps cannot show that it does better than a simple forecast.
                ahead, filled = self._summary(self._ahead(series), paths)[:-1], series.values.filled_forward()
                own = [
                    least_widening(steps[first:end], self.schema["season"], ahead[..., row])
                    for row, (steps, first, end) in enumerate(
                        zip(filled.split(), series.beginnings, series.ends, strict=True)
                    )
                ]
                widening = float(np.clip(np.median(own), widening, MOST_WIDENING))
        self.network.widening = self.schema["widening"] = widening

    def _predictions(self, data: Any, chosen: Any) -> pl.DataFrame:
        table = concatenated(self._tables(data, chosen))
        cells = (as_text(column) if column.dtype.is_temporal() else column for column in table.columns)
        return pl.DataFrame(dict(zip(table.names, cells, strict=True)))

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        """For each series and step: its id and time, the median as `prediction`, the mean and quantiles.

        A step at which a series is always closed, while others are open, is left out.
        """
        series = self._read(data, chosen)
        horizon, layout, ids = self.schema["horizon"], series.layout, column_of(series.ids)
        steps = series.ends[:, None] + np.arange(horizon)
        times = series.frequency.shown((series.first_ticks[:, None] + steps * series.frequency.size).ravel())
        time = "date" if isinstance(layout["time"], list) else layout["time"] or "step"
        names = [layout["id"], time, "prediction", "mean", *(f"q{level:g}" for level in QUANTILES)]
        paths = self._paths(self._ahead(series), chosen.samples)
        batches = ((rows, self._summarised(own)) for rows, own in paths)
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
