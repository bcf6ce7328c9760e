"""How a forecaster learns: which steps are held out, how windows are drawn, and what validation settles."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gatewise.data.series.series import Series
from gatewise.tasks.forecast.backtest import scored, summarised
from gatewise.tasks.forecast.blending import Parts, blended, fitted_blend
from gatewise.tasks.forecast.decoding import batch_rows, distribution_of, network_estimate, parts_of
from gatewise.tasks.forecast.distributions import Estimate
from gatewise.tasks.forecast.features import ForecastExamples, features
from gatewise.tasks.forecast.schema import ForecastSchema, is_format_1
from gatewise.tasks.forecast.scores import BASELINES
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.inference.runner import Runner
from gatewise.training.objective import Loss, Objective, as_tensors

log = logging.getLogger("gatewise")

VALIDATION_WINDOWS = 800
_FEWEST_SPARED_STEPS, _FEWEST_TO_COMPARE, _ENOUGH_SPARED_STEPS = 6, 40, 200
_USUAL_EPOCHS, _MOST_STEPS, _FEWEST_STEPS_WITH_COVARIATES = 20, 3000, 600
# Each batch trains on this many of the horizon's steps, so that a long horizon costs no more.
_STEPS_AHEAD_IN_A_BATCH = 6
_VALIDATION_PATHS = 200


def spared_steps(lengths: np.ndarray, horizon: int) -> np.ndarray:
    """For validation, at each series' end: whole horizons up to a tenth of it, and at most a third."""
    horizons = (lengths // (10 * horizon)).clip(1, -(-VALIDATION_WINDOWS // (2 * len(lengths))))
    enough = np.minimum(_ENOUGH_SPARED_STEPS // len(lengths), lengths // 4)
    spared = np.minimum(np.maximum(horizons * horizon, enough), lengths // 3)
    return spared * (spared.sum() >= _FEWEST_SPARED_STEPS)


def spared_windows(series: Series, spared: np.ndarray, horizon: int) -> Windows:
    """Where few steps are spared, their windows overlap."""
    hop = int(np.clip(-(-spared.sum() // VALIDATION_WINDOWS), 1, horizon))
    return Windows.spaced(series, series.ends - spared, -(-spared // hop), horizon, hop)


def planned_epochs(values: int, has_covariates: bool) -> tuple[int, int]:
    """The epochs, and the batches in each."""
    steps = min(max(5 * math.sqrt(values), _FEWEST_STEPS_WITH_COVARIATES * has_covariates), _MOST_STEPS)
    batches = max(8, round(steps / _USUAL_EPOCHS))
    return max(2, round(steps / batches)), batches


class Draw(NamedTuple):
    rows: np.ndarray
    origins: np.ndarray
    steps: np.ndarray


@dataclass
class ForecastObjective(Objective):
    """`training` is a window for each series, whose origin is where its training steps end."""

    training: ForecastExamples
    validation: ForecastExamples | None
    runner: Callable[[], Runner] = field(kw_only=True)
    batches_an_epoch: int = field(kw_only=True)
    #: At 0 origins are drawn evenly from a series; at 1, their chance rises in a line to its end.
    recency: float = 0.0
    #: Whether this is the last stretch of training, after validation has done its work.
    is_final: bool = False
    comparison: Comparison | None = None

    def batches(self, rng: np.random.Generator) -> list[Draw]:
        windows, shape = self.training.windows, (self.batches_an_epoch, self.batch_size)
        choices = windows.history_lengths - 1
        # Each series counts alike in the scores, but a short one drawn as often would be learnt by heart.
        chances = np.minimum(choices, np.median(choices[choices > 0]))
        rows = rng.choice(len(windows), shape, p=chances / chances.sum())
        left = (choices[rows] * (1 - rng.random(shape) ** (1 / (1 + self.recency)))).astype(int)
        left = np.minimum(left, choices[rows] - 1)
        if not is_format_1(schema := self.training.schema):
            # The drawn origin is any of the encoder's steps.
            encoder = schema["encoder"]
            left -= encoder["stride"] * np.minimum(
                rng.integers(encoder["steps"], size=shape), left // encoder["stride"]
            )
        count = min(windows.horizon, _STEPS_AHEAD_IN_A_BATCH)
        steps = (np.arange(count) + rng.random((len(rows), count))) * windows.horizon / count
        return list(map(Draw, rows, windows.origins[rows] - 1 - left, steps.astype(int)))

    def loss(self, batch: Draw, share: slice) -> Loss | None:
        schema = self.training.schema
        windows = replace(self.training.windows, rows=batch.rows[share], origins=batch.origins[share])
        if not len(windows):
            return None
        if is_format_1(schema):
            return self.network.loss(
                as_tensors(ForecastExamples(windows, schema).batch(np.arange(len(windows))))
            )
        return self.network.loss(
            as_tensors(features(windows, schema, batch.steps, schema["encoder"]["steps"]))
        )

    def finish(self) -> None:
        """Settles the blend, and says how it does beside the baselines."""
        schema, runner = self.training.schema, self.runner()
        if self.is_final or is_format_1(schema):
            return
        if self.validation is None or np.isnan(truth := self.validation.windows.truth()).all():
            log.info("there are too few values to hold any out, so the forecasts are not validated")
            return
        windows, season = self.validation.windows, schema["season"]
        parts = _joined(
            [parts_of(runner, windows.take(rows), schema) for rows in batch_rows(windows, schema)]
        )
        is_amount = schema["family"] != "student-t"
        scale = windows.naive_errors(season)
        scale = np.where(scale > 0, scale, schema["usual_spread"])
        places = windows.series.values.starts[windows.rows] + windows.origins + np.arange(len(truth))[:, None]
        steps = len(np.unique(places[~np.isnan(truth)]))
        blend = schema["blend"] = fitted_blend(schema["blend"], parts, truth, scale, steps, is_amount)

        summaries = []
        for rows in batch_rows(windows, schema, _VALIDATION_PATHS):
            own = windows.take(rows)
            forecast = distribution_of(_taken(parts, rows), own, schema, _VALIDATION_PATHS, (0, int(rows[0])))
            summaries.append(summarised(own, forecast))
        scores = scored(windows, np.concatenate(summaries, axis=2), season, season).beside_baselines()
        schema["validation"] = {name: value for name, value in scores.items() if math.isfinite(value)}
        _say_validation(schema, steps)
        self.comparison = _against_the_mean(windows, blended(parts, blend).centre, scale, steps, is_amount)


def _joined(batches: list[Parts]) -> Parts:
    network, statistical, naive, noise = (np.concatenate(own, axis=-1) for own in zip(*batches, strict=True))
    return Parts(Estimate(*network), Estimate(*statistical), naive, noise)


def _taken(parts: Parts, rows: np.ndarray) -> Parts:
    network, statistical = (Estimate(*(own[:, rows] for own in estimate)) for estimate in parts[:2])
    return Parts(network, statistical, parts.seasonal_naive[:, rows], parts.noise[:, rows])


def _say_validation(schema: ForecastSchema, steps: int) -> None:
    scores, blend = schema["validation"], schema["blend"]
    shares = blend["network"], blend["statistical"], blend["seasonal_naive"]
    log.info("blend: network %.2f, exponential smoothing %.2f, last season %.2f", *shares)
    name = "rmse" if schema["family"] != "student-t" else "mase" if "mase" in scores else "mae"
    own, *baselines = (scores[key] for key in (name, *(f"{baseline}_{name}" for baseline in BASELINES)))
    line = f"validation {name} on {steps:,} held-out values: model %.4g, seasonal naive %.4g, last value %.4g"
    if own > 1.05 * min(baselines):
        log.warning(f"{line}; a simple forecast did better there", own, *baselines)
    else:
        log.info(line, own, *baselines)


def _against_the_mean(
    windows: Windows, centre: np.ndarray, scale: np.ndarray, steps: int, is_amount: bool
) -> Comparison | None:
    truth, power = windows.truth(), 1 + is_amount
    means = [
        np.nanmean(windows.series.history(row)[:end])
        for row, end in zip(windows.rows, windows.origins, strict=True)
    ]
    own, guessed = (
        np.abs((truth - each) / scale)[~np.isnan(truth)] ** power for each in (centre, np.array(means))
    )
    # A few steps cannot prove a gain beyond chance, and a constant leaves none to make.
    is_ahead = steps < _ENOUGH_SPARED_STEPS and own.mean() < 0.9 * guessed.mean()
    if steps < _FEWEST_TO_COMPARE or is_ahead or not guessed.any():
        return None
    return Comparison(f"scaled {'squared ' * is_amount}error", own, "the mean of each history", guessed)


def network_scores(runner: Runner, examples: ForecastExamples) -> dict[str, float]:
    """Of the network alone. The loss is its error in each window's own scale, squared for amounts."""
    windows, schema = examples.windows, examples.schema
    errors, inside = [], []
    for rows in batch_rows(windows, schema):
        own = windows.take(rows)
        (centre, below, above), scale = network_estimate(runner, own, schema)
        known = ~np.isnan(misses := own.truth() - centre)
        errors.append((np.abs(misses) / scale)[known].clip(max=30))
        inside.append(((-below <= misses) & (misses <= above))[known])
    if not len(sizes := np.concatenate(errors)):
        return {}
    if schema["family"] != "student-t":
        return {"loss": float(np.mean(sizes**2))}
    return {"loss": float(sizes.mean()), "coverage_80": float(np.concatenate(inside).mean())}
