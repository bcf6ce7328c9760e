"""`gatewise.Forecaster`: quantiles of the future of one series or many."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from gatewise.data.series.covariates import ROLES, with_new_categories
from gatewise.data.series.reading import read_series
from gatewise.data.series.seasons import find_season
from gatewise.data.series.series import Series
from gatewise.data.table.table import Table, concatenated
from gatewise.errors import InputError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.forecast.backtest import Backtest, backtest_of, held_out, summarised
from gatewise.tasks.forecast.blending import prior_blend
from gatewise.tasks.forecast.decoding import Result, forecasts
from gatewise.tasks.forecast.distributions import Distribution
from gatewise.tasks.forecast.features import ForecastExamples
from gatewise.tasks.forecast.schema import ForecastSchema, check_amounts, check_schema, describe, is_format_1
from gatewise.tasks.forecast.tables import as_frame, forecast_columns, forecast_table
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.settings import ForecasterSettings

if TYPE_CHECKING:
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")

# After the held-out steps have done their work, the network learns from them too, for this share of its run.
_FINAL_SHARE = 0.3
# Where the medians add up to less than this share of the means, a plan should not be made from them.
_SKEWED = 0.8


class Forecaster(Estimator[ForecasterSettings, ForecastSchema]):
    """Forecasts series as quantiles. `options` are those of `gatewise train forecast`.

    It blends a recurrent network, which learns from all the series, with exponential smoothing of each.

    Example:
        model = Forecaster(horizon=24).fit("load.csv")  # or a frame, one array, or a list of arrays
        model.predict("load.csv")                       # a polars frame: the next 24 steps, with quantiles
        model.evaluate("load.csv", windows=7)           # a rolling backtest, beside seasonal naive's scores
    """

    kind, settings_type, main_score = "forecaster", ForecasterSettings, "-wql"

    def evaluate(self, data: Any, targets: Any = None, **options: Any) -> dict[str, float]:
        """The scores of a backtest on `data`. It takes `targets` and `options` as `results` does.

        Example:
            model.evaluate("later.csv", history="sales.csv")["mase"]
        """
        return self.results(data, targets, **options).scores

    def results(
        self,
        data: Any,
        targets: Any = None,
        *,
        history: Any = None,
        windows: int | None = None,
        by_step: bool = False,
        **options: Any,
    ) -> Backtest:
        """A backtest: forecasts of steps whose values are known, each from what came before it.

        Args:
            data: Series, whose last horizon is held out.
            targets: Must be left out; the answers are in `data`.
            history: The series that `data` continues. All of `data` is then scored.
            windows: The number of horizons to score: the last, or with `history` the first.
            by_step: Whether the scores include those of each step ahead, such as `step_1_mase`.
            options: How to read the data; also `samples` and `mase_season`.

        Example:
            rows = model.results("load.csv", windows=30).frame()
        """
        if windows is not None and not (isinstance(windows, Integral) and windows >= 1):
            raise InputError(f"windows must be a whole number from 1, not {windows!r}")
        self._refuse_targets(targets)
        self._note_inputs(history)
        with self._using(data, options) as chosen:
            before = None if history is None else self._read(history, chosen)
            held = held_out(self._read(data, chosen, before), before, self.schema["horizon"], windows)
            summaries, season = self._forecasts(held, chosen, summarised), self.schema["season"]
            return backtest_of(
                ForecastExamples(held, self.schema), summaries, chosen.mase_season or season, by_step
            )

    def sample_paths(self, data: Any, **options: Any) -> dict[str, np.ndarray]:
        """For each id in `data`, (samples, horizon) ways in which it may go on. `options` are `predict`'s.

        With several targets, a key is "id/target", or without ids the target's name.

        Example:
            totals = model.sample_paths("sales.csv", samples=1000)["north"].sum(axis=1)
        """
        with self._using(data, options) as chosen:
            windows = self._ahead(self._read(data, chosen))
            batches = self._forecasts(windows, chosen, lambda _, forecast: forecast.paths.transpose(1, 2, 0))
            return dict(zip(windows.series.ids, (own for batch in batches for own in batch), strict=True))

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> "Objective":
        from gatewise.tasks.forecast import training

        self._refuse_targets(targets)
        series = (
            self._new_series(data) if self._earlier is None else self._further_series(data, self._earlier)
        )
        lengths, horizon = series.ends - series.beginnings, self.schema["horizon"]
        if lengths.max() < 2:
            raise InputError(
                f"{series.source} has no series with more than one value, so nothing can be learnt"
            )
        check_amounts(series, self.schema)
        values, has_covariates = (
            np.count_nonzero(~np.isnan(series.values.values)),
            bool(series.layout["covariates"]),
        )
        if not is_format_1(self.schema):
            self.schema["blend"] = prior_blend(int(values), has_covariates or self._earlier is not None)
        epochs, batches = training.planned_epochs(int(values), has_covariates)
        self.settings = self.settings.filled(epochs=epochs)

        spared = training.spared_steps(lengths, horizon) * (valid is None)
        ends = series.ends - spared
        network = self._network = self._build()
        network.measure(series.covariates[series.values.steps < ends[series.values.rows]])
        held = (
            training.spared_windows(series, spared, horizon)
            if valid is None
            else self._given(series, valid[0])
        )
        held = held.take(np.sort(rng.permutation(len(held))[: 2 * training.VALIDATION_WINDOWS]))
        return training.ForecastObjective(
            network,
            ForecastExamples(Windows(series, np.arange(len(ends)), ends, ends, horizon), self.schema),
            ForecastExamples(held, self.schema) if len(held) else None,
            self.settings.batch_size,
            None if is_format_1(self.schema) else lambda own: training.network_scores(self._runner, own),
            runner=lambda: self._runner,
            batches_an_epoch=batches,
        )

    def _new_series(self, data: Any) -> Series:
        series = read_series(data, self._reading(self.settings), {})
        season = self.settings.season or series.frequency.usual_season() or find_season(series.histories())
        horizon = self.settings.horizon or series.horizon or (season if season > 1 else 12)
        self.schema = describe(series, self.settings, horizon, season)
        self.settings = self.settings.filled(
            season=season, horizon=horizon, distribution=self.schema["family"]
        )
        seasons = " and ".join(map(str, dict.fromkeys([season, *self.schema["seasons"]])))
        log.info("horizon %d, season %s, %s", horizon, seasons, self.settings.distribution)
        return series

    def _further_series(self, data: Any, earlier: "Forecaster") -> Series:
        """They are read as the earlier model's were, but may bring new categories."""
        layout = earlier.schema["layout"]
        for name in ("horizon", "season", *ROLES):
            if (asked := getattr(self.settings, name)) not in (None, had := getattr(earlier.settings, name)):
                raise InputError(f"{name} cannot become {asked}: the model to start from has {had}")
        self.settings = self.settings.filled(
            **vars(earlier.settings) | {"epochs": None, "precision": None, "max_time": None}
        )
        options = self._reading(self.settings)
        if any(each["categories"] for each in layout["covariates"]):
            found = read_series(data, options, {}).layout["covariates"]
            layout = layout | {"covariates": with_new_categories(layout["covariates"], found)}
        series = read_series(data, options, layout)
        self.schema = earlier.schema.copy()
        self.schema["layout"] = layout
        self.schema.pop("validation", None)
        return series

    def _given(self, training: Series, valid: Any) -> Windows:
        """Validation data continues the training data if it can, and otherwise holds series of its own."""
        from gatewise.tasks.forecast.training import VALIDATION_WINDOWS

        series, horizon = self._read(valid, self.settings), self.schema["horizon"]
        try:
            return held_out(series, training, horizon, None)
        except InputError:
            return held_out(series, None, horizon, -(-VALIDATION_WINDOWS // len(series.ids)), warn=False)

    def _after_training(self, objective: Any, started: float) -> None:
        self._learn_held_out_steps(objective, started)
        if self.history.stop != "interrupted":
            self._comparison = objective.comparison

    def _learn_held_out_steps(self, objective: Any, started: float) -> None:
        from gatewise.training.trainer import Trainer

        learnt, best = objective.training.windows, self.history.best
        if best is None or not self.history.is_finished or (learnt.ends == learnt.series.ends).all():
            return
        whole = ForecastExamples(
            replace(learnt, origins=learnt.series.ends, ends=learnt.series.ends), self.schema
        )
        steps = max(1, round(_FINAL_SHARE * best.steps))
        final = replace(
            objective, training=whole, validation=None, batches_an_epoch=steps, recency=2.0, is_final=True
        )
        settings = replace(self.settings, epochs=1, learning_rate=max(self.settings.learning_rate / 2, 1e-12))
        if not (history := Trainer(final, settings).run(started)).is_finished:
            self.history.stop = history.stop
        if blend := self.schema.get("blend"):
            # The network's own intervals now allow for some of the errors that called for the widening.
            blend["widening"] = [factor ** (1 - blend["network"] / 2) for factor in blend["widening"]]

    def _against_guessing(self, examples: Any) -> Comparison | None:
        """The network has learnt the held-out steps since, so this is the comparison from before."""
        return vars(self).pop("_comparison")

    def _check_schema(self) -> None:
        check_schema(self.schema, self.settings)

    def _build(self) -> Any:
        from gatewise.tasks.forecast.format1.network import AutoregressiveNetwork
        from gatewise.tasks.forecast.network import ForecastNetwork

        return (AutoregressiveNetwork if is_format_1(self.schema) else ForecastNetwork)(
            self.schema, self.settings
        )

    def _read(self, data: Any, chosen: ForecasterSettings, history: Series | None = None) -> Series:
        """A continuation is read on the grid of its `history`."""
        layout = self.schema["layout"] | ({"frequency": history.layout["frequency"]} if history else {})
        series = read_series(data, self._reading(chosen), layout)
        check_amounts(series, self.schema)
        return series

    def _ahead(self, series: Series) -> Windows:
        """The horizon after each series' last value."""
        horizon = self.schema["horizon"]
        for index, covariate in enumerate(series.layout["covariates"]):
            if covariate["role"] == "future":
                steps = series.ends + np.arange(horizon)[:, None]
                values = series.covariates[:, index].take(series.values.starts + steps, mode="clip")
                if (lacks := (np.isnan(values) | (steps >= series.values.lengths)).any(axis=0)).any():
                    raise InputError(
                        f"{series.name(int(lacks.argmax()))} needs {covariate['name']!r} for the "
                        f"{horizon} steps to forecast; add those rows with the target left empty"
                    )
        return Windows.spaced(series, series.ends, np.ones_like(series.ends), horizon)

    def _examples(self, data: Any, targets: Any, chosen: ForecasterSettings) -> ForecastExamples:
        return ForecastExamples(
            held_out(self._read(data, chosen), None, self.schema["horizon"], None), self.schema
        )

    def _forecasts(
        self, windows: Windows, chosen: ForecasterSettings, summary: Callable[[Windows, Distribution], Result]
    ) -> Iterator[Result]:
        return forecasts(self._runner, windows, self.schema, chosen.samples, self.settings.seed, summary)

    def _predictions(self, data: Any, chosen: ForecasterSettings) -> pl.DataFrame:
        return as_frame(concatenated(self._tables(data, chosen)))

    def _tables(self, data: Any, chosen: ForecasterSettings) -> Iterator[Table]:
        is_amount = self.schema.get("family", "student-t") != "student-t"

        def tabulated(windows: Windows, forecast: Distribution) -> tuple[Table, list[float]]:
            numbers = forecast_columns(forecast.quantiles, forecast.mean, mean_first=is_amount)
            return forecast_table(windows, numbers), [numbers["prediction"].sum(), numbers["mean"].sum()]

        return _with_advice(
            self._forecasts(self._ahead(self._read(data, chosen)), chosen, tabulated), self.schema
        )


def _with_advice(batches: Iterator[tuple[Table, list[float]]], schema: ForecastSchema) -> Iterator[Table]:
    totals = np.zeros(2)
    for table, sums in batches:
        totals += sums
        yield table
    if schema["never_negative"] and 0 <= totals[0] < _SKEWED * totals[1]:
        log.warning(
            "these forecasts are skewed, as for sparse demand, so plan with the column `mean`, which totals "
            "%s; `prediction` is each step's median, and totals only %s",
            *(f"{total:,.0f}" if totals[1] >= 100 else f"{total:.3g}" for total in totals[::-1]),
        )
