"""What the network of format 1 reads. Axes: T steps (of context, then H of horizon), B windows, K lags.

Nothing from a window's origin on enters its scaling, its past covariates or its lags: for a lag inside the
horizon, the same point of the last known season stands in.
"""

from typing import Any, NamedTuple

import numpy as np

from gatewise.tasks.forecast.schema import ForecastSchema
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.signal.features import MAX_SCALED


class LagBatch(NamedTuple):
    lags: Any  # (T, B, K), scaled
    known: Any  # (T, B, K), 1 where the lag is a real value and 0 where another stands in
    calendar: Any  # (T, B, features)
    covariates: Any  # (T, B, covariates)
    centre: Any  # (B,), in float64; a scaled value is (value - centre) / spread
    spread: Any  # (B,), likewise
    targets: Any  # (H, B), scaled; NaN where missing


def lag_batch(windows: Windows, schema: ForecastSchema) -> LagBatch:
    offsets, season = np.arange(-schema["context"], schema["horizon"]), schema["season"]
    centre, spread = _scale(windows, schema)
    # Each distinct step that some lag needs is fetched once.
    needed, places = np.unique(offsets[:, None] - np.array(schema["lags"]), return_inverse=True)
    steps = np.where(needed >= 0, needed % season - season, needed)
    scaled = np.nan_to_num((windows.at(steps, filled=True) - centre) / spread).clip(-MAX_SCALED, MAX_SCALED)
    known = ~np.isnan(windows.at(steps)) & (needed < 0)[:, None]
    lags, known = (each.astype(np.float32)[places].transpose(0, 2, 1) for each in (scaled, known))
    # A known future is read at its step; the others as they last were before the step and the origin.
    is_future = np.array([each["role"] == "future" for each in schema["layout"]["covariates"]], bool)
    now, before = (
        windows.covariates(own, np.arange(len(is_future))) for own in (offsets, (offsets - 1).clip(max=-1))
    )
    return LagBatch(
        lags,
        known,
        windows.series.frequency.calendar(windows.ticks(offsets), schema["cycles"]),
        np.where(is_future, now, before).astype(np.float32),
        centre,
        spread,
        ((windows.truth() - centre) / spread).clip(-1e6, 1e6).astype(np.float32),
    )


def _scale(windows: Windows, schema: ForecastSchema) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the spread of the history before each origin."""
    recent = windows.at(np.arange(-schema["reach"], 0), filled=True)
    mean, count = np.nanmean(recent, axis=0), np.count_nonzero(~np.isnan(recent), axis=0)
    if schema["counts"]:
        return np.zeros_like(mean), np.abs(mean) + 0.25
    # A constant or very short history says little of how far the series may move.
    least = np.abs(mean) * np.maximum(1e-6, 1 / count**2)
    deviation = np.nanstd(recent, axis=0)
    if schema.get("scales_by_variation"):
        # Where a history varies this little, its level is an offset. A few steps may do so by chance.
        share = np.where(count >= 8, 1e-3, 1e-5)
        is_offset = (1e-14 * np.abs(mean) < deviation) & (deviation < share * np.abs(mean))
        least = np.where(is_offset, np.minimum(least, deviation * np.maximum(1, 64 / count**2)), least)
    spread = np.maximum(deviation, least)
    return mean, np.where(spread > 1e-30, spread, 1e-3 * schema["usual_spread"])
