"""Heat maps of gates and states: a byte for each value, and few enough of them to keep the page small."""

import base64
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from gatewise.report.page import numbers
from gatewise.report.text import shown_tokens

#: Over all the maps of a page.
MAX_VALUES = 2_000_000
MAX_UNITS, _FEWEST_UNITS = 64, 8
MAX_COLUMNS, MAX_TOKENS, _FEWEST_COLUMNS = 1000, 4000, 100
_NOT_FINITE = 255


class Values(NamedTuple):
    """One gate or state along one example."""

    title: str
    array: Tensor  # (steps, units)
    kind: Literal["state", "norm", "other"]


class Trace(NamedTuple):
    """Of one direction of one layer. `memory` names the state whose liveliest units are shown."""

    name: str
    values: dict[str, Values]
    memory: str


class Run(NamedTuple):
    """A layer or a scan on one example. Its `traces`, with so many `maps` in all, are made when drawn."""

    steps: int
    maps: int
    traces: Callable[[], list[Trace]]
    tokens: Sequence[str] | None = None


def values_of(title: str, array: Tensor, state_shape: Sequence[int] | None) -> Values:
    """`array` is `by_unit`, and only a state has a `state_shape`."""
    if state_shape is None or len(state_shape) < 2:
        return Values(title, array, "other" if state_shape is None else "state")
    return Values(f"{title}, norm of each {'row' if len(state_shape) == 2 else 'matrix'}", array, "norm")


class Resolution(NamedTuple):
    """The most rows and columns of one map."""

    units: int
    columns: int


def resolution(extents: Sequence[tuple[int, int]], *, has_tokens: bool) -> Resolution:
    """The finest that fits the page, which has so many maps of so many steps, for each of `extents`.

    Text gives up units before it gives up a column for each token.
    """
    columns, enough = (MAX_TOKENS, _FEWEST_UNITS) if has_tokens else (MAX_COLUMNS, MAX_UNITS)
    while True:
        units = MAX_VALUES // sum(maps * min(steps, columns) for maps, steps in extents)
        if units >= enough or columns <= _FEWEST_COLUMNS:
            return Resolution(min(MAX_UNITS, max(1, units)), columns)
        columns = columns * 9 // 10


def binned(values: np.ndarray, size: int, reduce: np.ufunc | None = None) -> np.ndarray:
    """Each `size` steps as one: their mean, or what `reduce` makes of them."""
    starts = np.arange(0, len(values), size)
    if reduce is not None:
        return reduce.reduceat(values, starts)
    return (np.add.reduceat(values, starts).T / np.diff(starts, append=len(values))).T


def _liveliest(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argsort(-np.nan_to_num(values.std(0)), kind="stable")[:count])


def _encoded(values: np.ndarray, kind: str) -> dict[str, Any]:
    """`values` is (columns, units); the bytes are by unit."""
    is_finite = np.isfinite(values)
    is_gate = kind == "other" and not ((values < 0) | (values > 1)).any()
    high = 1.0 if is_gate else float(np.abs(values[is_finite]).max(initial=0)) or 1.0
    low = 0.0 if is_gate or kind == "norm" else -high
    levels = np.where(is_finite, np.round((values - low) / (high - low) * (_NOT_FINITE - 1)), _NOT_FINITE)
    return {
        "low": numbers(low),
        "high": numbers(high),
        "bytes": base64.b64encode(levels.T.astype(np.uint8).tobytes()).decode(),
    }


@np.errstate(invalid="ignore", over="ignore")
def heat_maps(run: Run, steps: range, limit: Resolution) -> list[dict[str, Any]]:
    """For each direction of each layer, its maps over `steps`."""
    bin_size = -(-len(steps) // limit.columns)
    span, found = slice(steps.start, steps.stop), []
    columns = {
        "start": steps.start,
        "bin": bin_size,
        "columns": len(steps[::bin_size]),
        **shown_tokens(run.tokens[span][::bin_size] if run.tokens else None),
    }
    for trace in run.traces():
        arrays = {name: values.array[span].double().numpy() for name, values in trace.values.items()}
        # Values of the same width show the same units, so that a row is one unit in every map.
        leading = {array.shape[1]: array for array in (*arrays.values(), arrays[trace.memory])}
        units = {width: _liveliest(array, limit.units) for width, array in leading.items()}
        maps = []
        for name, array in arrays.items():
            (title, _, kind), chosen = trace.values[name], units[array.shape[1]]
            described = {"name": name, "title": title, "units": chosen.tolist(), "width": array.shape[1]}
            maps.append(described | _encoded(binned(array[:, chosen], bin_size), kind))
        found.append({"name": trace.name, "maps": maps, **columns})
    return found
