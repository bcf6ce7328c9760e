"""The seasons of series: finding one where there are no dates, and a longer one beside it."""

from collections.abc import Sequence

import numpy as np

_LONGEST_SEASON = 400
_MOST_SERIES, _MOST_STEPS = 300, 5000
_LEAST_STRENGTH, _STANDARD_ERRORS = 0.03, 2.5


def find_season(series: Sequence[np.ndarray]) -> int:
    """The first clear peak of the series' mean autocorrelation once their trends are gone, or else 1."""
    totals, counts = np.zeros((2, _LONGEST_SEASON + 2))
    for whole in series[:: len(series) // _MOST_SERIES + 1]:
        values = whole[~np.isnan(whole)][-_MOST_STEPS:]
        if len(values) < 12 or np.ptp(values) == 0:
            continue
        steps = np.linspace(-1, 1, len(values))
        rest = values - np.polyval(np.polyfit(steps, values, 2), steps)
        products = np.fft.irfft(np.abs(np.fft.rfft(rest, 2 * len(rest))) ** 2)
        reach = min(len(rest) // 2, len(totals))
        totals[:reach] += products[:reach] / max(products[0], 1e-300)
        counts[:reach] += 1
    mean = totals / max(1, counts[0])
    middle = mean[1:-1]
    is_peak = (middle > mean[:-2]) & (middle >= mean[2:]) & (middle - np.minimum.accumulate(middle) > 0.2)
    is_peak &= middle > 0.25
    return int((is_peak & (middle >= 0.8 * middle[is_peak].max())).argmax()) + 1 if is_peak.any() else 1


def further_season(series: Sequence[np.ndarray], season: int) -> int:
    """A longer cycle that the series' changes show beyond doubt, such as the week in hours; or else 1."""
    usual = (7 * season, 52 * season, 5 * season) if season > 1 else (4, 5, 7, 12, 24, 52)
    sample = [own[-_MOST_STEPS:] for own in series[:: len(series) // _MOST_SERIES + 1]]
    strengths = {cycle: _strength(sample, cycle, max(1, cycle // 12 // season) * season) for cycle in usual}
    best = max(strengths.values())
    # A multiple of a cycle repeats as well as the cycle does.
    return (
        min(cycle for cycle, own in strengths.items() if own >= 0.8 * best) if best > _LEAST_STRENGTH else 1
    )


def _strength(series: Sequence[np.ndarray], cycle: int, span: int) -> float:
    """How much more the changes over `span` steps agree a cycle apart than beside that, less chance."""
    peaks, changes_seen = [], 0.0
    for values in series:
        changes = values[span:] - values[:-span]
        if np.count_nonzero(known := ~np.isnan(changes)) < 2 * cycle or not (spread := changes[known].std()):
            continue
        changes = np.nan_to_num((changes - changes[known].mean()) / spread)
        before, at, after = (
            changes[lag:] @ changes[:-lag] / known[lag:].sum() for lag in cycle + span * np.arange(-1, 2)
        )
        peaks.append(min(at, at - (before + after) / 2))
        changes_seen += (known.sum() - cycle) / span
    return float(np.mean(peaks) - _STANDARD_ERRORS / np.sqrt(changes_seen)) if peaks else 0.0
