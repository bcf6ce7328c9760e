"""The record of a training run, which the model file keeps, and the hooks that follow a run as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Stop = Literal["epochs", "converged", "callback", "max_time", "interrupted", "diverged"]

#: A gradient with a larger norm is scaled down to this one.
MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Epoch:
    number: int
    #: The steps taken by its end, from the start of training.
    steps: int
    loss: float
    validation: dict[str, float]
    #: The median over its steps, before clipping.
    gradient_norm: float
    #: The share of its steps at which clipping fired.
    clipped: float
    #: Not saved, so that the same seed gives the same file.
    seconds: float = field(default=0.0, compare=False)


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)
    best: Epoch | None = None
    stop: Stop = "epochs"
    #: For each step; the norms are those before clipping.
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.stop in ("epochs", "converged", "callback")

    def continues(self, earlier: "History") -> bool:
        """Whether `earlier` is this same run, stopped before its end."""
        return not earlier.is_finished and self.losses[: len(earlier.losses)] == earlier.losses

    def closed_epoch(self, validation: dict[str, float], seconds: float) -> Epoch:
        """Records the steps since the last epoch as a new one."""
        start = self.epochs[-1].steps if self.epochs else 0
        norms = np.array(self.gradient_norms[start:])
        epoch = Epoch(
            number=len(self.epochs) + 1,
            steps=len(self.losses),
            loss=float(np.mean(self.losses[start:])),
            validation=validation,
            gradient_norm=float(np.median(norms)),
            clipped=float(np.mean(norms > MAX_GRADIENT_NORM)),
            seconds=seconds,
        )
        self.epochs.append(epoch)
        return epoch

    def description(self) -> dict[str, Any]:
        epochs = [{k: v for k, v in vars(epoch).items() if k != "seconds"} for epoch in self.epochs]
        return {"epochs": epochs, "best": self.best and self.best.number, "stop": self.stop}

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "history.losses": np.array(self.losses, np.float32),
            "history.gradient_norms": np.array(self.gradient_norms, np.float32),
        }

    @classmethod
    def described(cls, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "History":
        epochs = [Epoch(**epoch) for epoch in description["epochs"]]
        best = epochs[description["best"] - 1] if description["best"] else None
        curves = arrays["history.losses"].tolist(), arrays["history.gradient_norms"].tolist()
        return cls(epochs, best, description["stop"], *curves)


class Progress:
    """Override these to follow training."""

    def step(self, epoch: int, done: int, total: int) -> None:
        """Called after each batch."""

    def epoch(self, epoch: Epoch) -> None:
        """Called after each validation."""
