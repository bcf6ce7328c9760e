"""Sensor readings and sounds as a network reads them. Axes: T steps, B sequences, C channels, K outputs."""

import numpy as np

SOUND_STRIDE = 3
#: In deviations: a wild reading should not drown the rest of its sequence.
MAX_SCALED = 50.0
#: With fewer sequences than this to spare, training on all of them is worth more than a noisy validation.
FEWEST_HELD_OUT = 100


def mean_and_deviation(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, leaving out NaN. A constant column gets a deviation that changes nothing much."""
    known = ~np.isnan(values)
    counts = known.sum(axis=0).clip(min=1)
    mean = np.sum(values, axis=0, where=known, dtype=np.float64) / counts
    deviation = np.sqrt(np.sum(np.square(values - mean), axis=0, where=known) / counts)
    return mean, np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, np.maximum(np.abs(mean), 1))
