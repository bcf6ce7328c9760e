"""The seasons of series: finding one where there are no dates, and the lags that it suggests."""

from collections.abc import Sequence

import numpy as np

_LONGEST_SEASON = 400
_MOST_SERIES, _MOST_STEPS = 300, 5000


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


def suited_lags(season: int, length: int) -> list[int]:
    """The last few steps, and the same point of earlier seasons, as far back as a typical series allows."""
    lags = set(range(1, 5 if season > 1 else 9))
    if season > 1:
        rounds = [count for count in (1, 2, 3, 4, 5, 6, 7, 14) if count == 1 or count * season <= length // 2]
        lags |= {count * season + near for count in rounds for near in (0, 1)} | {season - 1}
    return sorted(lags)
