"""From windows to their forecasts, a batch at a time."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from gatewise.tasks.forecast.blending import Parts, blended
from gatewise.tasks.forecast.distributions import Amounts, Dependence, Distribution, Estimate, SplitStudentT
from gatewise.tasks.forecast.features import features
from gatewise.tasks.forecast.format1 import decoding as format1
from gatewise.tasks.forecast.schema import ForecastSchema, is_format_1
from gatewise.tasks.forecast.statistical.smoothing import smoothed
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.inference.runner import Runner

Result = TypeVar("Result")

# The 90% quantile of a standard normal.
_NORMAL_REACH = 1.2816
_SMOOTHED_STEPS, _SMOOTHED_SEASONS = 1000, 4
_WINDOWS_IN_A_BATCH, _STEPS_IN_A_BATCH, _DRAWS_IN_A_BATCH, _BATCHES_AT_ONCE = 256, 100_000, 1_000_000, 16
# A series that has had one value for this many steps, and never another, is taken to keep it.
_FEWEST_CONSTANT_STEPS = 10


def _history_steps(windows: Windows, schema: ForecastSchema) -> int:
    wanted = max(_SMOOTHED_STEPS, _SMOOTHED_SEASONS * max(schema["seasons"], default=1))
    return int(min(wanted, windows.history_lengths.max()))


def batch_rows(windows: Windows, schema: ForecastSchema, paths: int = 1) -> list[np.ndarray]:
    """The windows' numbers, in order, in groups whose arrays stay small."""
    if is_format_1(schema):
        count = format1.windows_in_a_batch(schema, paths)
    else:
        steps = max(_history_steps(windows, schema), schema["reach"], 8 * windows.horizon)
        count = min(
            _WINDOWS_IN_A_BATCH, _STEPS_IN_A_BATCH // steps, _DRAWS_IN_A_BATCH // (paths * windows.horizon)
        )
    return np.split(np.arange(len(windows)), range(count or 1, len(windows), count or 1))


def network_estimate(runner: Runner, windows: Windows, schema: ForecastSchema) -> tuple[Estimate, np.ndarray]:
    """The network's forecast, and each window's scale."""
    batch = features(windows, schema, np.arange(windows.horizon), 1)
    centre, below, above = np.moveaxis(runner("forward", batch) * batch.scale[0, ..., None], 2, 0)
    return Estimate(centre + batch.base[0] * (schema["family"] == "student-t"), below, above), batch.scale[
        0, 0
    ]


def parts_of(runner: Runner, windows: Windows, schema: ForecastSchema) -> Parts:
    history = np.ascontiguousarray(windows.at(np.arange(-_history_steps(windows, schema), 0)).T)
    is_amount = schema["family"] != "student-t"
    mean, variance, noise = (
        own.T for own in smoothed(history, schema["seasons"], windows.horizon, is_amount)
    )
    mean, width = (
        (mean.clip(0), np.sqrt(variance)) if is_amount else (mean, _NORMAL_REACH * np.sqrt(variance))
    )
    network, _ = network_estimate(runner, windows, schema)
    return Parts(network, Estimate(mean, width, width), windows.naive(schema["season"]), noise)


def _constants(windows: Windows, schema: ForecastSchema) -> np.ndarray:
    """(B,): the value that each is taken to keep, or NaN.

    Among series that vary, one of only zeros is a rare event that has not happened yet.
    """
    kind = schema.get("constants")
    if not kind or any(each["role"] == "future" for each in schema["layout"]["covariates"]):
        return np.full(len(windows), np.nan)
    constants = windows.constants(_FEWEST_CONSTANT_STEPS)
    return np.where((constants != 0) | (kind == "all"), constants, np.nan)


def distribution_of(
    parts: Parts, windows: Windows, schema: ForecastSchema, paths: int, seed: tuple[int, ...]
) -> Distribution:
    constants, (centre, below, above) = _constants(windows, schema), blended(parts, schema["blend"])
    varies, dependence = np.isnan(constants), Dependence(parts.noise, paths, seed)
    estimate = Estimate(np.where(varies, centre, constants), below * varies, above * varies)
    if schema["family"] != "student-t":
        return Amounts(estimate, schema["counts"], dependence)
    # A series that has gone below zero may do so again.
    is_above = ~(windows.at(np.arange(-schema["reach"], 0), filled=True) < 0).any(0)
    return SplitStudentT(estimate, np.where(is_above & schema["never_negative"], 0, -np.inf), dependence)


def forecasts(
    runner: Runner,
    windows: Windows,
    schema: ForecastSchema,
    paths: int,
    seed: int,
    summary: Callable[[Windows, Distribution], Result],
) -> Iterator[Result]:
    """The `summary` of each batch, given its windows and their forecast: the same at each call."""

    def decode(rows: np.ndarray) -> Result:
        own, first = windows.take(rows), int(rows[0])
        if is_format_1(schema):
            return summary(
                own, format1.sampled(runner, own, schema, paths, seed + first, _constants(own, schema))
            )
        return summary(own, distribution_of(parts_of(runner, own, schema), own, schema, paths, (seed, first)))

    batches = iter(batch_rows(windows, schema, paths))
    while block := list(islice(batches, _BATCHES_AT_ONCE)):
        yield from runner.map(decode, block)
