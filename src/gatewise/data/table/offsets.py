"""Networks compute in float32, which cannot tell 1.7e9 from 1.7e9 + 5. A large offset is taken off first."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

# Beyond this many deviations from zero, float32 keeps fewer than four digits of the variation.
_LARGE = 2**10


def large_offset(values: np.ndarray) -> float:
    """A number among the values if they vary little around it, and otherwise 0."""
    known = values[~np.isnan(values)]
    if not len(known) or known.min() == known.max() or abs(known.mean()) <= _LARGE * known.std():
        return 0.0
    return float(known[np.abs(known - known.mean()).argmin()])


def without_offsets(
    columns: Iterable[np.ndarray], shape: tuple[int, int], layout: Mapping[str, Any]
) -> tuple[np.ndarray, list[float]]:
    """The columns side by side in float32, and their offsets: those of a model's layout, if there is one."""
    result, offsets = np.empty(shape, np.float32), layout.get("offsets", [0.0] * shape[1])
    for index, values in enumerate(columns):
        if not layout:
            offsets[index] = large_offset(values)
        np.subtract(values, offsets[index], out=result[:, index], casting="same_kind")
    return result, offsets


def short_numbers(numbers: np.ndarray, offset: float = 0.0) -> pl.Series:
    """For output: the digits that a float32 has of the distance from the offset, and no more."""
    distances = pl.Series(numbers - offset, dtype=pl.Float32).cast(pl.String).cast(pl.Float64)
    return (distances + offset).round_sig_figs(15) if offset else distances
