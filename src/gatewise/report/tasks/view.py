"""What each task tells the report about itself and the data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.report.findings import Finding
from gatewise.report.influence import influence
from gatewise.report.page import numbers
from gatewise.report.readings import Reading, recurrent_layers
from gatewise.report.text import direction, shortened

Picture = dict[str, Any]
WORST_ROWS = 8
#: Amounts may vary only in their tenth digit.
SERIES_DIGITS = 12


class TaskView:
    """A subclass reads the data and sets `examples`, `badness` and `pictures`."""

    #: What `Estimator.examples` gives.
    examples: Any
    #: For each example, how wrong the model is.
    badness: np.ndarray
    pictures: list[Picture]

    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        self.model, self.network = model, model.network
        self.findings: list[Finding] = []

    def title(self, row: int) -> str:
        return ""

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        """The names of the steps that this layer reads."""
        return None

    def shows(self, layer: str) -> bool:
        """Whether the layer reads an example as one sequence."""
        return True

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        """A function from the network's output to the number whose causes are shown, and its name."""
        raise NotImplementedError

    def faded(self, batch: Any, presence: Tensor) -> Any:
        """`batch` with whatever of each step bypasses the recurrent layers scaled by `presence`."""
        return batch

    def influence(self, row: int, layer: str, reading: Reading) -> tuple[np.ndarray, str]:
        batch = self.batch(row)
        pick, name = self.score(batch, row)

        def score(presence: Tensor) -> Tensor:
            presence = presence.to(reading.x.device)
            with _reading_instead(
                recurrent_layers(self.network)[layer], (reading.x * presence[:, None])[:, None]
            ):
                return pick(self.network(self.faded(batch, presence)))

        return influence(score, len(reading)), name

    def batch(self, row: int) -> Any:
        return self.examples.batch(np.array([row]))

    def worst(self, count: int = WORST_ROWS) -> list[int]:
        return np.argsort(-np.nan_to_num(self.badness, nan=-np.inf), kind="stable")[:count].tolist()


@contextmanager
def _reading_instead(layer: torch.nn.Module, x: Tensor) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, arguments: (x, *arguments[1:])):
        yield


def log_odds(scores: Tensor, chosen: Any) -> Tensor:
    """Of one class against all the others, along the last axis."""
    is_chosen = torch.nn.functional.one_hot(torch.as_tensor(chosen), scores.shape[-1]).bool()
    return (scores * is_chosen).sum(-1) - scores.masked_fill(is_chosen, -torch.inf).logsumexp(-1)


def table_picture(
    title: str, headings: Sequence[str], rows: Sequence[Sequence[Any]], note: str | None = None
) -> Picture:
    cells = [[[shortened(cell, 200), direction(str(cell))] for cell in row] for row in rows]
    return {
        "kind": "table",
        "title": title,
        "note": note if rows else "There are none.",
        "headings": headings,
        "rows": cells,
    }


def series_picture(
    title: str, start: int, actual: Any, predicted: Any, bands: Sequence[tuple[str, Any, Any]] = ()
) -> Picture:
    """`actual` begins at the step `start`, and `predicted` ends where it does."""
    steps = list(range(start, start + len(actual)))
    digits = SERIES_DIGITS
    return {
        "kind": "series",
        "title": shortened(title, 100),
        "steps": steps,
        "actual": numbers(actual, digits),
        "predictedSteps": steps[-len(predicted) :],
        "predicted": numbers(predicted, digits),
        "bands": [[name, numbers(lower, digits), numbers(upper, digits)] for name, lower, upper in bands],
    }
