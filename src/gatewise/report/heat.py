"""Heat maps of gates and states: a byte for each value, and few enough of them to keep the page small."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gatewise.nn.layer import Layer
from gatewise.report.health import direction_names, memory_name
from gatewise.report.page import numbers
from gatewise.report.readings import Reading, traces
from gatewise.report.text import shown_tokens

#: Over all the maps of a page.
MAX_VALUES = 2_000_000
MAX_UNITS, _FEWEST_UNITS = 64, 8
MAX_COLUMNS, MAX_TOKENS, _FEWEST_COLUMNS = 1000, 4000, 100
_NOT_FINITE = 255
_USUAL_NAMES = {
    "i": "input gate",
    "f": "forget gate",
    "g": "candidate",
    "o": "output gate",
    "r": "reset gate",
    "z": "update gate",
    "h": "hidden state",
    "c": "cell state",
}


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


def map_count(layer: Layer) -> int:
    return (1 + layer.bidirectional) * sum(len(traced.shown) for traced in layer.traced_layers())


def binned(values: np.ndarray, size: int, reduce: np.ufunc | None = None) -> np.ndarray:
    """Each `size` steps as one: their mean, or what `reduce` makes of them."""
    starts = np.arange(0, len(values), size)
    if reduce is not None:
        return reduce.reduceat(values, starts)
    return (np.add.reduceat(values, starts).T / np.diff(starts, append=len(values))).T


def _title(layer: Layer, name: str) -> str:
    is_built_in = layer.cell.__module__.startswith("gatewise.cells")
    usual = "candidate" if name == "n" and name not in layer.cell.states else _USUAL_NAMES.get(name)
    return f"{name}: {usual}" if is_built_in and usual else name


def _liveliest(values: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argsort(-np.nan_to_num(values.std(0)), kind="stable")[:count])


def _encoded(values: np.ndarray, is_state: bool) -> dict[str, Any]:
    """`values` is (columns, units); the bytes are by unit."""
    is_finite = np.isfinite(values)
    is_gate = not is_state and not ((values < 0) | (values > 1)).any()
    high = 1.0 if is_gate else float(np.abs(values[is_finite]).max(initial=0)) or 1.0
    low = 0.0 if is_gate else -high
    levels = np.where(is_finite, np.round((values - low) / (high - low) * (_NOT_FINITE - 1)), _NOT_FINITE)
    return {
        "low": numbers(low),
        "high": numbers(high),
        "bytes": base64.b64encode(levels.T.astype(np.uint8).tobytes()).decode(),
    }


@np.errstate(invalid="ignore", over="ignore")
def heat_maps(
    name: str, layer: Layer, reading: Reading, steps: range, limit: Resolution
) -> list[dict[str, Any]]:
    """For each layer and direction, its maps over `steps`."""
    bin_size = -(-len(steps) // limit.columns)
    span, found = slice(steps.start, steps.stop), []
    columns = {
        "start": steps.start,
        "bin": bin_size,
        "columns": len(steps[::bin_size]),
        **shown_tokens(reading.tokens[span][::bin_size] if reading.tokens else None),
    }
    for label, trace in zip(direction_names(name, layer), traces(layer, reading), strict=True):
        values = {key: value[span].double().numpy() for key, value in trace.items()}
        # Values of the same width show the same units, so that a row is one unit in every map.
        leading = {value.shape[1]: value for value in (*values.values(), values[memory_name(layer)])}
        units = {width: _liveliest(value, limit.units) for width, value in leading.items()}
        maps = []
        for key, value in values.items():
            chosen = units[value.shape[1]]
            described = {
                "name": key,
                "title": _title(layer, key),
                "units": chosen.tolist(),
                "width": value.shape[1],
            }
            maps.append(described | _encoded(binned(value[:, chosen], bin_size), key in layer.cell.states))
        found.append({"name": label, "maps": maps, **columns})
    return found
