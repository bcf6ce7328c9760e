"""What a task gives the trainer: examples in batches, a loss, validation, and a plan for the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatewise.data.batches import MAX_BATCH_STEPS, Examples, in_batches
from gatewise.data.ragged import length_batches


class Loss(NamedTuple):
    """A sum and the number of its terms, so that the shares of a batch add up to the whole."""

    total: Tensor
    terms: float


class Network(nn.Module):
    """Every task's network is called on one batch, as `Estimator.batches` yields them."""

    def loss(self, batch: Any) -> Loss:
        raise NotImplementedError

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        """For each method that prediction calls, valid arguments of these sizes, as NumPy arrays.

        From them the methods are recorded, and then run without torch. The first is the one to export.
        """
        return {}


def as_tensors(batch: Any) -> Any:
    """A batch with tensors for its arrays. One that has tensors among its fields already is left as it is."""
    if isinstance(batch, np.ndarray):
        return torch.as_tensor(batch)
    if not isinstance(batch, tuple | list) or any(isinstance(part, Tensor) for part in batch):
        return batch
    return getattr(batch, "_make", type(batch))(map(as_tensors, batch))


def mean_loss(network: Network, examples: Examples) -> float:
    losses = [network.loss(as_tensors(batch)) for _, batch in in_batches(examples)]
    return sum(loss.total.item() for loss in losses) / max(1, sum(loss.terms for loss in losses))


@dataclass(frozen=True)
class Plan:
    """How a task is best trained, beyond what its settings say."""

    #: The validation score that picks the best epoch, and whether a higher one is better.
    watch: str = "loss"
    maximise: bool = False
    #: Whether the learning rate warms up and then falls to zero at the last epoch.
    anneal: bool = True
    weight_decay: float = 0.05


@dataclass
class Objective:
    """`score` gives the validation scores; by default there is only the network's loss."""

    network: Network
    training: Any
    validation: Any
    batch_size: int
    score: Callable[[Any], dict[str, float]] | None = None
    plan: Plan = Plan()
    #: What one batch hands to the next, such as a recurrent state. Checkpoints keep it.
    carried: list[Tensor] = field(default_factory=list)

    def batches(self, rng: np.random.Generator) -> Sequence[Any]:
        """One epoch, in the order of training."""
        return length_batches(self.training.lengths, self.batch_size, MAX_BATCH_STEPS, rng)

    def loss(self, batch: Any, share: slice) -> Loss | None:
        """For the rows of `batch` that fall to this process, or None if there are none."""
        rows = batch[share]
        return self.network.loss(as_tensors(self.training.batch(rows))) if len(rows) else None

    def validate(self) -> dict[str, float]:
        """Scores on unseen data. Empty if there is none."""
        if self.validation is None or not len(self.validation.lengths):
            return {}
        if self.score is not None:
            return self.score(self.validation)
        return {"loss": mean_loss(self.network, self.validation)}

    def finish(self) -> None:
        """Called once training is over."""


def epochs_for(steps: int, rows: int, batch_size: int, fewest: int, most: int) -> int:
    """The passes over `rows` examples that take about this many steps."""
    return int(np.clip(round(steps / -(-rows // batch_size)), fewest, most))
