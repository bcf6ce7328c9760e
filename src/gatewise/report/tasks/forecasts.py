"""The forecaster's fan charts, each beside the seasonal-naive forecast."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gatewise.data.table.cells import as_text
from gatewise.report.findings import Finding
from gatewise.report.page import numbers
from gatewise.report.tasks.view import SERIES_DIGITS, Picture, TaskView, counted, series_picture
from gatewise.report.text import isolated
from gatewise.tasks.forecast.distributions import MEDIAN

_FANS = 4
# With fewer windows than this, a score is largely chance.
_ENOUGH_WINDOWS = 10


class ForecasterView(TaskView):
    """An example is one window: a stretch of history, and the horizon after it."""

    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        self.windows, self.stride = results.windows, model.schema.get("encoder", {}).get("stride", 1)
        # A history without changes has no MASE.
        self.errors = results.errors if np.isfinite(results.errors).any() else np.zeros(len(results))
        column = model.schema["layout"]["time"]
        self._time_name = column if isinstance(column, str) else "step"
        ranked = self.worst(max(1, int(np.isfinite(self.errors).sum())))
        places = {"worst": 0, "poor": len(ranked) // 4, "median": len(ranked) // 2, "best": len(ranked) - 1}
        names = {ranked[place]: rank for rank, place in reversed(places.items())}
        self.pictures = [
            self._fan(row, f" ({rank})" * (len(ranked) >= _FANS)) for row, rank in reversed(names.items())
        ]

    def _times(self, row: int, steps: np.ndarray) -> list[Any]:
        series = self.windows.series
        times = series.frequency.shown(
            series.first_ticks[self.windows.rows[row]] + steps * series.frequency.size
        )
        return (as_text(times) if times.dtype.is_temporal() else times).to_list()

    def _fan(self, row: int, remark: str) -> Picture:
        windows, levels, future = self.windows, self.results.quantiles[row].T, self.results.actual[row]
        origin, season = int(windows.origins[row]), self.model.settings.season
        start = max(0, origin - min(3 * len(future), 500))
        actual = np.append(windows.series.history(windows.rows[row])[start:origin], future)
        times = self._times(row, start + np.arange(len(actual)))
        name = windows.series.id_and_target(windows.rows[row])[1]
        naive, naive_name = self.results.seasonal_naive[row], "seasonal naive" if season > 1 else "last value"
        own_error, naive_error = (
            np.ma.masked_invalid(abs(future - each)).mean() for each in (levels[MEDIAN], naive)
        )
        bands = [("80% interval", levels[0], levels[-1]), ("40% interval", levels[2], levels[-3])]
        return series_picture(self.title(row) + remark, name, times, actual, levels[MEDIAN]) | {
            "note": ""
            if np.isnan(future).all()
            else f"Mean error here: forecast {own_error:.4g}, {naive_name} {naive_error:.4g}.",
            "timeName": self._time_name,
            "bands": [[label, *numbers(edges, SERIES_DIGITS)] for label, *edges in bands],
            "baseline": {"name": naive_name, "values": numbers(naive, SERIES_DIGITS)},
            "examples": [row],
        }

    def _start(self, row: int) -> str:
        (time,) = self._times(row, self.windows.origins[row : row + 1])
        return (
            time.removesuffix(":00")
            if isinstance(time, str) and "+" not in time
            else f"{self._time_name} {time}"
        )

    def scope(self) -> str:
        windows, season = self.windows, self.model.settings.season
        count, series = len(windows.rows), len(np.unique(windows.rows))
        where = f"in {series:,} series" if series > 1 else f"starting at {self._start(0)}"
        text = f"Scored on {counted(count, 'window')} of {counted(windows.horizon, 'step')}, {where}."
        if count < _ENOUGH_WINDOWS:
            text += " With so few, the scores are largely chance; `--windows` scores more."
        return text + (f" Seasonal naive repeats the last {season} steps." if season > 1 else "")

    def findings(self) -> Iterator[Finding]:
        scores = self.results.scores
        if blend := self.model.schema.get("blend"):
            text = (
                f"The forecast blends {blend['network']:.0%} network, {blend['statistical']:.0%} "
                f"exponential smoothing and {blend['seasonal_naive']:.0%} the last season."
            )
            yield Finding("note", text)
        count, own, naive = len(self.windows.rows), scores["mae"], scores["seasonal_naive_mae"]
        if own > naive:
            repeated = "season" if self.model.settings.season > 1 else "value"
            text = (
                f"Repeating the last {repeated} does better on {counted(count, 'window')}: "
                f"its mean error is {naive:.4g}, the model's {own:.4g}."
            )
            if count >= _ENOUGH_WINDOWS and own > 1.1 * naive:
                yield Finding("problem", text, "Check `--season`, and try more `--epochs`.")
            else:
                yield Finding("note", text, "That may be chance. Score on more `--windows` to be sure.")
        # A whole number's interval holds both its ends, and so more than its share.
        is_wide = scores["coverage_80"] > 0.95 and self.model.settings.distribution == "student-t"
        if count >= _ENOUGH_WINDOWS and (is_wide or scores["coverage_80"] < 0.65):
            text = f"The 80% intervals hold {scores['coverage_80']:.0%} of the actual values."
            yield Finding(
                "note", text, "Validation sets their width, so give `--valid` data that is like this."
            )

    def title(self, row: int) -> str:
        name = self.windows.series.ids[self.windows.rows[row]] or self.model.schema["layout"].get("target")
        return f"{isolated((name or 'The series').removeprefix('/'))} from {self._start(row)}"

    def validation_scores(self) -> Mapping[str, float]:
        """Those of the blend, where the history has only the network's."""
        return self.model.schema.get("validation") or super().validation_scores()

    def shows(self, layer: str) -> bool:
        """Of an ensemble, the first member."""
        return not layer.startswith("members.") or layer.startswith("members.0.")

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        return lambda outputs: outputs[0, 0, 0], "the network's forecast of the first step"

    def faded(self, batch: Any, presence: Tensor) -> Any:
        name = "lags" if "lags" in batch._fields else "history"
        return batch._replace(**{name: getattr(batch, name) * presence[:, None, None]})
