"""`gatewise.Forecaster`: one network for many series, whose sample paths give quantiles."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
import torch

from gatewise.data.ragged import Ragged
from gatewise.data.series.reading import read_series
from gatewise.data.series.seasons import find_season
from gatewise.data.series.series import MAX_STEPS, Series, continued
from gatewise.data.table.cells import as_text
from gatewise.data.table.table import Table, concatenated
from gatewise.errors import InputError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.forecast.network import ForecastNetwork
from gatewise.tasks.forecast.schema import check_counts, check_schema, describe
from gatewise.tasks.forecast.scores import (
    MOST_WIDENING,
    QUANTILES,
    forecast_scores,
    least_widening,
    quantile_losses,
    scores_beside_baselines,
    widening_needed,
)
from gatewise.tasks.forecast.tables import forecast_tables, summarised
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.settings import ForecasterSettings
from gatewise.training.devices import seeded
from gatewise.training.objective import Objective, in_batches

log = logging.getLogger("gatewise")

_MOST_BATCHES_AN_EPOCH, _USUAL_STEPS = 250, 3000
_MOST_EPOCHS, _UNVALIDATED_EPOCHS = 80, 3
_VALIDATION_WINDOWS, _VALIDATION_PATHS = 400, 32
_FEWEST_SPARED_STEPS, _ENOUGH_SPARED_STEPS = 6, 200
_PATHS_IN_A_BATCH = 4096
_FEW_TO_CALIBRATE = 150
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
        self.settings, self.schema = describe(series, ends, self.settings)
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

    def _check_schema(self) -> None:
        check_schema(self.schema, self.settings)

    def _build(self) -> ForecastNetwork:
        return ForecastNetwork(self.schema, self.settings)

    def _read(self, data: Any, chosen: Any, history: Series | None = None) -> Series:
        """A continuation is read on the grid of its `history`."""
        layout = self.schema["layout"] | ({"frequency": history.layout["frequency"]} if history else {})
        series = read_series(data, self._reading(chosen), layout)
        if self.schema["counts"]:
            check_counts(series)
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
            summary[..., rows] = summarised(paths, self.schema["counts"])
        return summary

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
        series = self._read(data, chosen)
        paths = self._paths(self._ahead(series), chosen.samples)
        batches = ((rows, summarised(own, self.schema["counts"])) for rows, own in paths)
        return forecast_tables(series, self.schema["horizon"], batches)
