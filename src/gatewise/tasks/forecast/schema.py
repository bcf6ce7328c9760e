"""What a forecaster notes about its series, and which model files and further series agree with that."""

from typing import Any, TypedDict

import numpy as np

from gatewise.data.series.frequency import frequency_of
from gatewise.data.series.seasons import further_season
from gatewise.data.series.series import MAX_STEPS, Series
from gatewise.data.table.cells import BLOCK_ROWS
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.settings import ForecasterSettings

_ENCODER_STEPS, _MEMBERS, _FEW_VALUES = 8, 3, 2000
_MOST_CONTEXT, _MOST_REACH, _MOST_LAGS, _LONGEST_SEASON = 200, 2000, 100, 10_000
# Whole numbers around this size or less are modelled as counts.
_LARGEST_USUAL_COUNT = 20
# A negative binomial's variance is at least its mean, which is far too much for steadier counts.
_LEAST_DISPERSION = 0.4
# From this share of zeros, demand is intermittent.
_MANY_ZEROS = 0.5


class Encoder(TypedDict):
    #: The steps that each member's recurrent layers take, and the series' steps from one to the next.
    steps: int
    stride: int
    members: int


class Blend(TypedDict):
    #: Each forecast's share.
    network: float
    statistical: float
    seasonal_naive: float
    #: What the intervals are multiplied by, at steps that are evenly spaced in their logarithm.
    widening: list[float]


class ForecastSchema(TypedDict, total=False):
    #: How the series were read: `Series.layout`.
    layout: dict[str, Any]
    horizon: int
    season: int
    #: The cycles that the model uses: the season unless it is 1, and any longer one that the data show.
    seasons: list[int]
    #: The steps before an origin that set its scale.
    reach: int
    #: The calendar's cycles that the network reads.
    cycles: list[str]
    family: str
    counts: bool
    #: Whether "all" constant series stay so, or only "nonzero" ones.
    constants: str
    never_negative: bool
    usual_spread: float
    encoder: Encoder
    blend: Blend
    #: The scores of the model and the baselines on the held-out steps, before the network learnt those too.
    validation: dict[str, float]

    # Only for the network of format 1, which has none of `seasons`, `family`, `encoder` and `blend`.
    context: int
    lags: list[int]
    mirrors: bool
    direct: bool
    widening: float
    scales_by_variation: bool


def is_format_1(schema: ForecastSchema) -> bool:
    return "encoder" not in schema


def describe(series: Series, settings: ForecasterSettings, horizon: int, season: int) -> ForecastSchema:
    histories = series.histories()
    parts = [own[~np.isnan(own)] for own in histories]
    spreads, values = np.array([part.std() for part in parts]), np.concatenate(parts)
    family = settings.distribution or _suited_family(parts, values, season)
    seasons = [own for own in (season, further_season(histories, season)) if 1 < own <= _LONGEST_SEASON]
    context = min(max(horizon, 2 * season), _MOST_CONTEXT)
    return {
        "layout": series.layout,
        "horizon": horizon,
        "season": season,
        "seasons": seasons,
        "reach": min(max(40, 6 * season, *(3 * own for own in seasons)), _MOST_REACH),
        "cycles": series.frequency.cycles(int(series.ends.max())),
        "family": family,
        "counts": family == "negative-binomial",
        "constants": "all" if not spreads.any() else "nonzero",
        "never_negative": bool(values.min() >= 0),
        "usual_spread": float(np.median(spreads[spreads > 0])) if spreads.any() else 1.0,
        "encoder": {
            "steps": _ENCODER_STEPS,
            "stride": -(-context // _ENCODER_STEPS),
            # With so few values the network has little say, unless it alone can read covariates.
            "members": 1 if len(values) < _FEW_VALUES and not series.layout["covariates"] else _MEMBERS,
        },
    }


def _suited_family(parts: list[np.ndarray], values: np.ndarray, season: int) -> str:
    if values.min() < 0:
        return "student-t"
    is_small = np.median([part.mean() for part in parts]) <= _LARGEST_USUAL_COUNT and values.max() < 1e5
    if is_small and not (values % 1).any() and _dispersion(parts, season) >= _LEAST_DISPERSION:
        return "negative-binomial"
    # Zeros that come round with the season, as a solar panel's do, are a pattern and not chance.
    is_zero = [(part == 0).astype(np.float64) for part in parts]
    is_intermittent = np.mean(values == 0) >= _MANY_ZEROS and _dispersion(is_zero, season) > 0.1
    return "tweedie" if is_intermittent else "student-t"


def _dispersion(parts: list[np.ndarray], season: int) -> float:
    """The typical series' variance over its mean, leaving out what its last value or season explains."""

    def noise(part: np.ndarray) -> float:
        lags = [lag for lag in {1, season} if len(part) > 4 * lag]
        return min([part.var(), *(np.var(part[lag:] - part[:-lag]) / 2 for lag in lags)])

    ratios = [noise(part) / part.mean() for part in parts if part.any() and len(part) > 1]
    return float(np.median(ratios)) if ratios else 1.0


def check_schema(schema: ForecastSchema, settings: ForecasterSettings) -> None:
    if (schema["horizon"], schema["season"]) != (settings.horizon, settings.season):
        raise ValueError("its schema and its settings differ in horizon or season")
    check_within("horizon", schema["horizon"], 1, MAX_STEPS)
    check_within("season", schema["season"], 1, MAX_STEPS)
    check_within("reach", schema["reach"], 1, _MOST_REACH)
    check_within("step", frequency_of(schema["layout"]["frequency"]).size, 1, 2**62)
    if is_format_1(schema):
        check_within("context", schema["context"], 1, _MOST_CONTEXT)
        check_within("number of lags", len(schema["lags"]), 1, _MOST_LAGS)
        for lag in schema["lags"]:
            check_within("lag", lag, 1, MAX_STEPS)
        return
    check_within("number of seasons", len(schema["seasons"]), 0, 2)
    for season in schema["seasons"]:
        check_within("season", season, 2, _LONGEST_SEASON)
    check_within("number of encoder steps", schema["encoder"]["steps"], 1, _ENCODER_STEPS)
    check_within("stride", schema["encoder"]["stride"], 1, _MOST_CONTEXT)
    check_within("number of members", schema["encoder"]["members"], 1, _MEMBERS)
    blend = schema["blend"]
    numbers = [blend["network"], blend["seasonal_naive"], *blend["widening"]]
    if not blend["widening"] or not all(type(own) is float and 0 <= own < np.inf for own in numbers):
        raise ValueError("its blend has a share or a width that is not a number from 0")


def check_amounts(series: Series, schema: ForecastSchema) -> None:
    """Counts are whole numbers, and neither they nor a Tweedie's amounts are negative."""
    are_counts = schema["counts"]
    if not are_counts and schema.get("family") != "tweedie":
        return
    for start in range(0, len(series.values.values), BLOCK_ROWS):
        values = series.values.values[start : start + BLOCK_ROWS]
        if len(wrong := np.flatnonzero((values < 0) | (are_counts & (values % 1 > 0)))):
            row = int(np.searchsorted(series.values.starts, start + wrong[0], "right")) - 1
            kind, others = ("counts", " or decimals") if are_counts else ("amounts", "")
            raise InputError(
                f"{series.name(row)} has the value {values[wrong[0]]:g}, and this model forecasts "
                f"{kind}; for negative values{others}, train with --distribution student-t"
            )
