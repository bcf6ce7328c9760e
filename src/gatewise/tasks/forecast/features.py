"""What the forecaster's network reads.

Axes: T steps of the encoder, O origins that get a forecast, H steps ahead, B windows, F features.

Each of the encoder's steps is an origin of its own, whose features come from the values before it and are
measured in its own scale. So training forecasts from all T steps of a window at the price of one pass, as in
MQ-RNN (Wen et al. 2017). Otherwise O is 1, the window's origin.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gatewise.data.series.frequency import calendar_size
from gatewise.tasks.forecast.format1.features import LagBatch, lag_batch
from gatewise.tasks.forecast.schema import ForecastSchema, is_format_1
from gatewise.tasks.forecast.windows import Windows

_RECENT_STEPS, _MOST_SEASONS = 8, 6
_LARGEST_CANDIDATE, _LARGEST_TARGET = 12, 100


class ForecastBatch(NamedTuple):
    """NumPy arrays, or the same as tensors.

    A forecast is `base + scale * x`, and `candidates` and `targets` are such an x.
    """

    history: Any  # (T, B, F): recent changes
    sizes: Any  # (T, B, F): how large and how long the series is
    covariates: Any  # (T, B, covariates), before each of the encoder's origins
    candidates: Any  # (O, H, B, F): simple forecasts, which the network weighs
    ahead: Any  # (O, H, B, F): how far ahead the step is, and its place in the calendar
    future: Any  # (O, H, B, 2, future covariates): at the step, and a season before it
    log_width: Any  # (O, H, B): of the base's likely error
    base: Any  # (O, H, B), in float64
    scale: Any  # (O, 1, B), in float64
    targets: Any  # (O, H, B); NaN where missing


@dataclass(frozen=True)
class ForecastExamples:
    windows: Windows
    schema: ForecastSchema

    @property
    def lengths(self) -> np.ndarray:
        schema = self.schema
        steps = schema["context"] if is_format_1(schema) else schema["encoder"]["steps"]
        return np.full(len(self.windows), steps + schema["horizon"])

    def batch(self, rows: np.ndarray) -> ForecastBatch | LagBatch:
        if is_format_1(self.schema):
            return lag_batch(self.windows.take(rows), self.schema)
        return features(self.windows.take(rows), self.schema, np.arange(self.schema["horizon"]), 1)


def example_batch(schema: ForecastSchema, steps: int, rows: int) -> ForecastBatch:
    """Arbitrary values, in the shapes that `features` gives for so many steps ahead and windows."""
    rng, seasons, layout = np.random.default_rng(rows), len(schema["seasons"]), schema["layout"]
    roles = [each["role"] for each in layout["covariates"]]
    encoded, decoded = (schema["encoder"]["steps"], rows), (1, steps, rows)
    history = _RECENT_STEPS + 10 + 5 * seasons + max(0, seasons - 1) + len(layout.get("targets", ()))

    def drawn(*shape: int) -> np.ndarray:
        return rng.random(shape, np.float32)

    return ForecastBatch(
        history=drawn(*encoded, history),
        sizes=drawn(*encoded, 3),
        covariates=drawn(*encoded, len(roles)),
        candidates=drawn(*decoded, 6 + 6 * seasons),
        ahead=drawn(*decoded, 5 + calendar_size(schema["cycles"])),
        future=drawn(*decoded, 2, roles.count("future")),
        log_width=drawn(*decoded),
        base=rng.random(decoded),
        scale=np.ones((1, 1, rows)),
        targets=drawn(*decoded),
    )


class _Past:
    """The windows' values, less the last, as seen from each of the encoder's origins. Results are (T, B)."""

    def __init__(self, windows: Windows, schema: ForecastSchema) -> None:
        encoder, self.reach = schema["encoder"], schema["reach"]
        self.offsets = np.arange(1 - encoder["steps"], 1) * encoder["stride"]
        self._length = self.reach + 2 * max(schema["seasons"], default=1) + _RECENT_STEPS - self.offsets[0]
        self._windows = windows
        filled = windows.at(np.arange(-self._length, 0), filled=True)
        self.shift = filled[-1]
        self.filled, self._totals = filled - self.shift, dict[int, tuple[np.ndarray, np.ndarray]]()

    @cached_property
    def values(self) -> np.ndarray:
        return self._windows.at(np.arange(-self._length, 0)) - self.shift

    def places(self, offsets: np.ndarray) -> np.ndarray:
        return np.add.outer(self._length + self.offsets, offsets).clip(0)

    def back(self, lag: int | np.ndarray) -> np.ndarray:
        return self.filled[self.places(-np.asarray(lag))]

    def count(self) -> np.ndarray:
        return (self._windows.history_lengths + self.offsets[:, None]).clip(0, self.reach)

    def mean(self, steps: int, before: int | np.ndarray = 0, lag: int = 0) -> np.ndarray:
        """Of the values in so many steps, or with `lag`, of the sizes of their changes over that lag."""
        if lag not in self._totals:
            values = self.filled
            if lag:
                values = np.pad(
                    np.abs(values[lag:] - values[:-lag]), ((lag, 0), (0, 0)), constant_values=np.nan
                )
            known = ~np.isnan(values)
            totals, counts = np.pad([np.where(known, values, 0), known], ((0, 0), (1, 0), (0, 0))).cumsum(1)
            self._totals[lag] = totals, counts
        end, start = self.places(-np.asarray(before)), self.places(-np.asarray(before) - steps)
        total, count = (own[end] - own[start] for own in self._totals[lag])
        return total / count

    def slope(self, steps: int) -> np.ndarray:
        """The mean change a step, over the last `steps` or as many as there are."""
        span = np.minimum(self.count() - 1, steps).clip(0)
        first = np.take_along_axis(self.filled, self.places(np.array([-1])) - span, axis=0)
        return (self.back(1) - first) / span


def features(windows: Windows, schema: ForecastSchema, steps: np.ndarray, origins: int) -> ForecastBatch:
    """For these `steps` of the horizon, counted from 0, and from the last so many of the encoder's
    origins."""
    # What a short history or a gap leaves undefined is NaN, and becomes 0 at the end.
    with np.errstate(invalid="ignore", divide="ignore"):
        return _features(windows, schema, steps, slice(-origins, None))


def _features(windows: Windows, schema: ForecastSchema, steps: np.ndarray, decoded: slice) -> ForecastBatch:
    past, seasons = _Past(windows, schema), schema["seasons"]
    season, reach = seasons[0] if seasons else 1, schema["reach"]
    span = schema["season"] * (1 if schema["season"] >= 4 else 4)
    last, recent, level = past.back(1), past.mean(span), past.mean(reach)
    change = past.mean(reach, lag=1)
    seasonal_change = _or(past.mean(reach, lag=season), change)
    scale = _scale(schema, level + past.shift, change, past.mean(reach, lag=schema["season"]), past.count())
    # Near 1 where the last season is the better guide, and near 0 where the last value is.
    seasonality = _or(1 / (1 + (seasonal_change / change) ** 4), 0) * (season > 1)

    slopes = [past.slope(reach), past.slope(span)]
    changes = [
        *np.moveaxis(-np.diff(past.back(np.arange(1, _RECENT_STEPS + 2)), axis=1), 1, 0),
        *(past.back(lag) - past.back(lag + own) for own in seasons for lag in (1, 2, 3)),
        *(recent - past.mean(span, own) for own in (span, 2 * span, *seasons[1:])),
        *(last - own for own in (recent, past.mean(2 * span), level)),
        *(own * span for own in slopes),
    ]
    errors = [
        change,
        past.mean(span, lag=1),
        *(past.mean(n, lag=own) for own in seasons for n in (span, reach)),
    ]
    history = [*np.arcsinh(changes / scale), *np.log(errors / scale + 0.05), 2 * seasonality - 1]
    targets = len(schema["layout"].get("targets", ()))
    history += [windows.rows % targets == number for number in range(targets)]
    size = np.log(scale / schema["usual_spread"]).clip(-20, 20)
    sizes = [size / 3, np.arcsinh((level + past.shift) / scale) / 2, np.log1p(past.count()) / 2]

    def each_step(values: np.ndarray) -> np.ndarray:
        return values[decoded, None]

    distance = 1.0 + steps[:, None]
    cycles = [_repeated(past, own, span, steps, decoded) for own in seasons]
    if schema["family"] == "student-t":
        naive = _or(cycles[0][0], each_step(last)) if seasons else each_step(last)
        base = each_step(last) + each_step(seasonality) * (naive - each_step(last)) + 0 * distance
    else:
        base = each_step(recent + level) / 2 + 0 * distance
    levels = [last, past.mean(3), recent, level]
    candidates = [
        *(each_step(own) - base for own in levels),
        *(each_step(own) * distance for own in slopes),
        *(own - base for cycle in cycles for own in cycle),
    ]
    width = each_step(seasonality * seasonal_change) * np.sqrt(np.ceil(distance / season))
    width = width + each_step((1 - seasonality) * change) * np.sqrt(distance)

    own_scale, offsets = each_step(scale), np.add.outer(past.offsets[decoded], steps)
    scaled = _stacked(candidates) / own_scale[..., None].astype(np.float32)
    roles = np.array([each["role"] for each in schema["layout"]["covariates"]], str)
    base = base + past.shift
    seen = np.stack([offsets, offsets - season * (steps // season + 1)], axis=2)
    strides = np.add.outer(past.offsets, np.arange(-schema["encoder"]["stride"], 0))
    return ForecastBatch(
        history=_stacked(history),
        sizes=_stacked(sizes),
        covariates=_summarised(windows, strides, schema),
        candidates=_LARGEST_CANDIDATE * np.tanh(scaled / _LARGEST_CANDIDATE),
        ahead=_ahead(windows, schema, offsets, steps, season),
        future=windows.covariates(seen, np.flatnonzero(roles == "future")).swapaxes(2, 3).astype(np.float32),
        log_width=_or(np.log(width / own_scale + 0.05), 0).astype(np.float32),
        base=base,
        scale=own_scale,
        targets=((windows.at(offsets) - base) / own_scale)
        .clip(-_LARGEST_TARGET, _LARGEST_TARGET)
        .astype("f"),
    )


def _scale(
    schema: ForecastSchema,
    level: np.ndarray,
    change: np.ndarray,
    seasonal_change: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """That of MASE, so that training lowers the error that is scored. For amounts, their mean."""
    usual = schema["usual_spread"]
    if schema["family"] != "student-t":
        return _or(np.abs(level), 0) + (0.25 if schema["counts"] else 0.5 * usual)
    scale = np.maximum(_or(seasonal_change, change), 0.01 * change)
    # A flat or very short history says little of how far the series may move.
    unknown = np.where(np.abs(level) > 0, np.abs(level) / np.maximum(count, 3) ** 2, 1e-2 * usual)
    return np.maximum(np.where(scale > 1e-14 * np.abs(level), scale, unknown), 1e-30)


def _repeated(past: _Past, season: int, span: int, steps: np.ndarray, decoded: slice) -> list[np.ndarray]:
    """Forecasts, each (O, H, B), that repeat earlier seasons: as they were, or moved to today's level."""
    rounds = np.arange(int(np.clip(past.reach // season, 1, _MOST_SEASONS)))
    lags = season * (1 + steps // season + rounds[:, None])
    then = past.values[past.places(steps - lags)[decoded]]
    # Each distinct lag's change of level is found once.
    distinct, places = np.unique(lags, return_inverse=True)
    distinct = distinct.clip(max=past.reach + season)
    by_last = (past.back(np.array([1])) - past.back(distinct + 1))[decoded][:, places]
    by_mean = (past.mean(span)[:, None] - past.mean(span, distinct))[decoded][:, places]
    from_last, from_mean = then + by_last, then + by_mean
    weights = 0.8 ** rounds[:, None, None]

    def averaged(values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        return (np.where(known, values, 0) * weights).sum(1) / (known * weights).sum(1)

    return [then[:, 0], from_last[:, 0], from_mean[:, 0], *map(averaged, (then, from_last, from_mean))]


def _ahead(
    windows: Windows, schema: ForecastSchema, offsets: np.ndarray, steps: np.ndarray, season: int
) -> np.ndarray:
    distance, turn = 1.0 + steps, 2 * np.pi * (1 + steps) / season
    own = [
        2 * distance / schema["horizon"] - 1,
        np.log(distance) / 2,
        2 / distance,
        np.sin(turn),
        np.cos(turn),
    ]
    distinct, places = np.unique(offsets, return_inverse=True)
    calendar = windows.series.frequency.calendar(windows.ticks(distinct), schema["cycles"])[places]
    spread = np.broadcast_to(_stacked(own)[:, None], (*calendar.shape[:3], len(own)))
    return np.concatenate([spread, calendar], axis=3)


def _summarised(windows: Windows, strides: np.ndarray, schema: ForecastSchema) -> np.ndarray:
    """Over the steps that each step of the encoder covers: a number's mean, and a category's last value."""
    are_numbers = np.array([each["categories"] is None for each in schema["layout"]["covariates"]], bool)
    values = windows.covariates(strides, np.arange(len(are_numbers)))
    return np.where(are_numbers, values.mean(1), values[:, -1]).astype(np.float32)


def _or(values: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(values), values, otherwise)


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    stacked = np.empty((len(parts), *np.broadcast_shapes(*(part.shape for part in parts))), np.float32)
    for own, part in zip(stacked, parts, strict=True):
        own[...] = part
    return np.ascontiguousarray(np.moveaxis(_or(stacked, 0), 0, -1))
