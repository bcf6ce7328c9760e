"""Time series on a regular grid."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.series.frequency import Frequency
from gatewise.data.table.table import listing
from gatewise.errors import InputError

MAX_STEPS = 100_000_000
#: Gaps may make a grid this many times as long as its rows; more points to a mistyped date.
MOST_STEPS_A_ROW = 50


@dataclass(frozen=True)
class Series:
    """Series in the order of their ids. A step that has no value is NaN."""

    ids: tuple[str, ...]
    #: In float64, or in float32 where that is exact.
    values: Ragged
    #: (steps of all series, covariates): numbers, or the codes of categories.
    covariates: np.ndarray
    first_ticks: np.ndarray
    frequency: Frequency
    source: str = field(compare=False)
    #: How they were read, as JSON. A model keeps it, to read later data in the same way.
    layout: dict[str, Any]
    #: The one that the file asks for.
    horizon: int | None = None

    @cached_property
    def ends(self) -> np.ndarray:
        """For each series, the step after its last value."""
        return self._bounds[1]

    @cached_property
    def beginnings(self) -> np.ndarray:
        """For each series, the step of its first value."""
        return self._bounds[0]

    @cached_property
    def _bounds(self) -> np.ndarray:
        values = self.values
        bounds, is_known = np.stack([np.zeros_like(values.lengths), values.lengths]), ~np.isnan(values.values)
        for row in np.flatnonzero(~(is_known[values.starts] & is_known[values.starts + values.lengths - 1])):
            steps = np.flatnonzero(is_known[values.starts[row] :][: values.lengths[row]])
            bounds[:, row] = (steps[0], steps[-1] + 1) if len(steps) else (0, 0)
        return bounds

    @cached_property
    def filled(self) -> np.ndarray:
        return self.values.filled_forward().values

    @cached_property
    def filled_covariates(self) -> np.ndarray:
        return Ragged(self.covariates, self.values.lengths).filled_forward().values

    def history(self, row: int) -> np.ndarray:
        """The steps of one series, up to its last value."""
        return self.values.values[self.values.starts[row] :][: self.ends[row]].astype(np.float64, copy=False)

    def histories(self) -> list[np.ndarray]:
        return [self.history(row) for row in range(len(self.ids))]

    def id_and_target(self, row: int) -> tuple[str, str]:
        """With several targets, each id has a series for each of them, named "id/target"."""
        if not (targets := self.layout.get("targets")):
            return self.ids[row], self.layout["target"]
        target = targets[row % len(targets)]
        return self.ids[row].removesuffix(target).removesuffix("/"), target

    def name(self, row: int) -> str:
        return f"the series {listing([self.ids[row]])} of {self.source}" if self.ids[row] else self.source


def continued(history: Series, sequel: Series, between: float = np.nan) -> tuple[Series, np.ndarray]:
    """The series of `sequel`, each joined to its history; and the step at which each history ends.

    Steps that neither has take the value `between`.
    """
    rows = {name: row for row, name in enumerate(history.ids)}
    is_timed = "row" not in (history.frequency.unit, sequel.frequency.unit)
    parts: list[np.ndarray] = []
    covariates: list[np.ndarray] = []
    own_rows = []
    for index, name in enumerate(sequel.ids):
        row = 0 if len(rows) == len(sequel.ids) == 1 and "" in (name, *rows) else rows.get(name)
        if row is None:
            raise InputError(f"{sequel.name(index)} has no history in {history.source}")
        end, start = history.ends[row], history.values.starts[row]
        first, remainder = divmod(
            sequel.first_ticks[index] - history.first_ticks[row], history.frequency.size
        )
        first = first if is_timed else history.values.lengths[row]
        if is_timed and (remainder or not end <= first <= MOST_STEPS_A_ROW * end):
            raise InputError(f"{sequel.name(index)} does not continue its history in {history.source}")
        places = sequel.values.places(np.array([index]))
        for joined, old, new, filler in (
            (parts, history.values.values, sequel.values.values, between),
            (covariates, history.covariates, sequel.covariates, np.nan),
        ):
            gap = np.full((first - end, *old.shape[1:]), filler)
            joined.append(np.concatenate([old[start : start + end], gap, new[places]]))
        own_rows.append(row)
    whole = replace(
        history,
        ids=sequel.ids,
        values=Ragged.of(parts, np.float64),
        covariates=np.concatenate(covariates),
        first_ticks=history.first_ticks[own_rows],
        frequency=sequel.frequency if is_timed else history.frequency,
        source=sequel.source,
    )
    return whole, history.ends[own_rows]
