"""What each task tells the report about itself and the data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from gatewise.training.objective import as_tensors

Picture = dict[str, Any]
WORST_ROWS = 8
LIKE_TRAINING = "that this data is like the training data"
#: Amounts may vary only in their tenth digit.
SERIES_DIGITS = 12


class TaskView:
    """A subclass draws `pictures` of a model's `results`."""

    pictures: list[Picture]

    def __init__(self, model: Any, results: Any) -> None:
        self.model, self.network, self.results = model, model.network, results
        self.examples = results.examples
        #: The frames of the input that the network reads as one step.
        self.stride: int = model.schema.get("stride", 1)
        #: For each example, how wrong the model is.
        self.errors: np.ndarray = results.errors

    def findings(self) -> Iterable[Finding]:
        """What the scores and the answers say."""
        return ()

    def validation_scores(self) -> Mapping[str, float]:
        return self.model.history.best.validation if self.model.history.best else {}

    def scope(self) -> str:
        """What was scored."""
        return f"Scored on {counted(len(self.errors), 'example')}."

    def title(self, row: int) -> str:
        return ""

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        """The names of the steps that this layer reads."""
        return None

    def shows(self, layer: str) -> bool:
        """Whether the layer reads an example as one sequence."""
        return True

    def outputs(self, batch: Any) -> Any:
        return self.network(batch)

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
                return pick(self.outputs(self.faded(batch, presence)))

        return influence(score, len(reading)), name

    def batch(self, row: int) -> Any:
        return as_tensors(self.examples.batch(np.array([row])))

    def worst(self, count: int = WORST_ROWS) -> list[int]:
        return np.argsort(-np.nan_to_num(self.errors, nan=-np.inf), kind="stable")[:count].tolist()


@contextmanager
def _reading_instead(layer: torch.nn.Module, x: Tensor) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, arguments: (x, *arguments[1:])):
        yield


def log_odds(scores: Tensor, chosen: Any) -> Tensor:
    """Of one class against all the others, along the last axis."""
    is_chosen = torch.nn.functional.one_hot(torch.as_tensor(chosen), scores.shape[-1]).bool()
    return (scores * is_chosen).sum(-1) - scores.masked_fill(is_chosen, -torch.inf).logsumexp(-1)


def table_picture(
    title: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[Any]],
    note: str = "",
    *,
    examples: Sequence[int] | None = None,
) -> Picture:
    """With `examples`, each row opens one of them."""
    cells = [[[shortened(cell, 200), direction(str(cell))] for cell in row] for row in rows]
    hint = "Click a row to see its gates." if examples else ""
    return {
        "kind": "table",
        "title": title,
        "note": f"{note} {hint}".strip() if rows else "There are none.",
        "headings": headings,
        "rows": cells,
        "examples": examples,
    }


def series_picture(title: str, name: str, times: Sequence[Any], actual: Any, predicted: Any) -> Picture:
    """Of the quantity `name`. `times` are steps or ISO dates, and `predicted` ends where `actual` does."""
    return {
        "kind": "series",
        "title": shortened(title, 100),
        "name": shortened(name, 40),
        "times": list(times),
        "actual": numbers(actual, SERIES_DIGITS),
        "predicted": numbers(predicted, SERIES_DIGITS),
    }


def linked_examples(pictures: Sequence[Picture]) -> list[int]:
    """Those that a click on the pictures opens."""
    return [row for picture in pictures for row in picture.get("examples") or ()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
