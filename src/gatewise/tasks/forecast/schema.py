"""What a forecaster notes about its series, and which model files and further series agree with that."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gatewise.data.series.frequency import frequency_of
from gatewise.data.series.seasons import suited_lags
from gatewise.data.series.series import MAX_STEPS, Series
from gatewise.data.table.cells import BLOCK_ROWS
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within

_FEW_VALUES = 2000
_MOST_CONTEXT, _MOST_REACH, _MOST_LAGS = 200, 2000, 100
# Whole numbers around this size or less are modelled as counts.
_LARGEST_USUAL_COUNT = 20
# A negative binomial's variance is at least its mean, which is far too much for steadier counts.
_LEAST_DISPERSION = 0.4


def describe(series: Series, ends: np.ndarray, settings: Any) -> tuple[Any, dict[str, Any]]:
    """The settings with their distribution, and the schema, from the steps before `ends`."""
    length = int(np.median(ends - series.beginnings))
    parts = [own[:end][~np.isnan(own[:end])] for own, end in zip(series.values.split(), ends, strict=True)]
    spreads, values = np.array([part.std() for part in parts]), np.concatenate(parts)
    are_counts = values.min() >= 0 and not (values % 1).any()
    if settings.distribution == "negative-binomial" and not are_counts:
        raise InputError(
            f"a negative binomial is for counts, and {series.source} has negative values or decimals"
        )
    is_small = np.median([part.mean() for part in parts]) <= _LARGEST_USUAL_COUNT and values.max() < 1e5
    settings = settings.filled(
        distribution="negative-binomial"
        if are_counts and is_small and _dispersion(parts, settings.season) >= _LEAST_DISPERSION
        else "student-t"
    )
    is_counted = settings.distribution == "negative-binomial"
    context = int(np.clip(max(settings.horizon, 2 * settings.season), 16, _MOST_CONTEXT))
    return settings, {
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


def check_schema(schema: Mapping[str, Any], settings: Any) -> None:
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


def check_counts(series: Series) -> None:
    for start in range(0, len(series.values.values), BLOCK_ROWS):
        values = series.values.values[start : start + BLOCK_ROWS]
        if len(wrong := np.flatnonzero((values < 0) | (values % 1 > 0))):
            row = int(np.searchsorted(series.values.starts, start + wrong[0], "right")) - 1
            raise InputError(
                f"{series.name(row)} has the value {values[wrong[0]]:g}, and this model forecasts "
                "counts; for negative values or decimals, train with --distribution student-t"
            )
