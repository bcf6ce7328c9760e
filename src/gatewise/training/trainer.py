"""The training loop of every task: epochs, validation, stopping, checkpoints and the best weights.

A step's randomness follows from the seed and the step's number alone, and its learning rate from the same
number. That is why a resumed run ends with the same weights as an unbroken one.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.errors import InputError
from gatewise.training.checkpoint import Checkpoint, fingerprint
from gatewise.training.devices import products_in, seed_torch
from gatewise.training.distributed import Processes
from gatewise.training.history import Epoch, History, Progress, Stop
from gatewise.training.interrupts import deferred_interrupts
from gatewise.training.objective import Objective
from gatewise.training.optimiser import Optimiser, WeightAverage

# Training has converged after this many epochs and this many steps without such a gain.
_PATIENCE_EPOCHS = 3
_PATIENCE_STEPS = 300
_SMALLEST_GAIN = 1e-3
# An annealed run often gains late, as its rate falls, so it may idle for this share of its epochs.
_ANNEALED_PATIENCE = 0.3
_WARM_UP_SHARE = 0.03
# Processes that differed in these would take different steps.
_SHARED_SETTINGS = ("epochs", "batch_size", "learning_rate", "seed")


class Trainer:
    """Trains a network once. It validates and keeps averaged weights, which vary less than the last ones."""

    def __init__(
        self,
        objective: Objective,
        settings: Any,
        progress: Progress | None = None,
        checkpoint: Checkpoint | None = None,
        callback: Callable[[Epoch], bool | None] | None = None,
    ) -> None:
        self._objective, self._network, self._plan = objective, objective.network, objective.plan
        self._settings, self._checkpoint = settings, checkpoint
        self._progress, self._callback = progress or Progress(), callback
        self._processes = Processes.current()
        if self._processes.count > 1:
            self._processes.require_same(
                {name: getattr(settings, name) for name in _SHARED_SETTINGS}
                | {"data": fingerprint(objective.training, floats=False)}
                | {"layer sizes": [weight.shape for weight in self._network.parameters()]}
            )
        self._processes.copy_from_first([weight.detach() for weight in self._network.parameters()])
        self._optimiser = Optimiser(self._network, self._plan.weight_decay)
        self._average = WeightAverage(self._network, recency=6 if self._plan.anneal else 3)
        self._best_weights = [weight.clone() for weight in self._average.weights]
        self._history = History()

    def run(self, started: float, resume: bool = False) -> History:
        """Leaves the best weights in the network, whatever ends the training, and the network in eval mode.

        `settings.max_time` counts from `started`, a `time.monotonic()`, so that it can include reading.
        """
        self._processes.require_same({"--resume": resume})
        if resume and self._checkpoint:
            self._history = self._checkpoint.restore(self._state, self._objective.carried)
        elif self._checkpoint:
            self._checkpoint.set_aside_earlier()
        history, deadline = self._history, started + (self._settings.max_time or math.inf)
        with deferred_interrupts() as interrupted:
            with torch.enable_grad():
                stop = None
                while stop is None:
                    stop = self._run_epoch(deadline, interrupted) or self._finished()
            history.stop = stop
            if history.best is None:
                raise InputError(
                    "training diverged in its first epoch; lower the learning rate or change the cell"
                )
            _copy(self._best_weights, self._average.weights)
            self._network.eval()
            self._objective.finish()
        return history

    @property
    def _state(self) -> list[Tensor]:
        return [*self._average.weights, *self._average.means, *self._best_weights, *self._optimiser.state]

    def _run_epoch(self, deadline: float, interrupted: threading.Event) -> Stop | None:
        started, history = time.monotonic(), self._history
        number = len(history.epochs) + 1
        batches = self._objective.batches(np.random.default_rng([self._settings.seed, number]))
        first_step = history.epochs[-1].steps if history.epochs else 0
        self._network.train()
        stop: Stop | None = None
        for index in range(len(history.losses) - first_step, len(batches)):
            rate = self._rate((number - 1 + (index + 0.5) / len(batches)) / self._settings.epochs)
            stop_flags = self._step(batches[index], rate, deadline, interrupted)
            if stop_flags is None:
                return "diverged"
            self._progress.step(number, index + 1, len(batches))
            stop = "interrupted" if stop_flags[0] else "max_time" if stop_flags[1] else None
            if self._checkpoint and any(stop_flags):
                self._checkpoint.write(history, self._state, self._objective.carried)
            if stop:
                break
        if not self._validate(started):
            return "diverged"
        if self._callback is not None:
            answer = self._callback(history.epochs[-1])
            # Only True counts: a callback such as `file.write` returns a number.
            if any(self._processes.gathered(isinstance(answer, bool | np.bool_) and bool(answer))):
                return stop or "callback"
        return stop

    def _rate(self, done: float) -> float:
        """The learning rate once this share of the run is done."""
        factor = min(done / _WARM_UP_SHARE, 1.0, 1.5 * (1 - done)) if self._plan.anneal else 1.0
        return self._settings.learning_rate * factor

    def _step(
        self, batch: Any, rate: float, deadline: float, interrupted: threading.Event
    ) -> list[bool] | None:
        """Whether any process is interrupted, out of time, or due a checkpoint. None if the loss diverged."""
        history, processes, optimiser = self._history, self._processes, self._optimiser
        step = len(history.losses)
        seed_torch(self._settings.device, self._settings.seed, step, processes.rank)
        with products_in(self._settings.precision, self._settings.device):
            loss = self._objective.loss(batch, processes.share)
        dense, sparse = optimiser.gradients(loss.total if loss else None)
        own = [loss.total.item(), float(loss.terms)] if loss else [0.0, 0.0]
        is_due = self._checkpoint is not None and self._checkpoint.is_due()
        stop_flags = interrupted.is_set(), time.monotonic() >= deadline, is_due
        dense, (total, terms, *votes) = processes.summed(dense, [*own, *map(float, stop_flags)])
        sparse = [processes.summed_rows(*pair) for pair in zip(sparse, optimiser.tables, strict=True)]
        scale = 1 / max(terms, 1)
        if not math.isfinite(total) or not math.isfinite(norm := optimiser.step(dense, sparse, scale, rate)):
            return None
        self._average.record(step)
        # As the file keeps them, so that a resumed run has the same record.
        history.losses.append(float(np.float32(total * scale)))
        history.gradient_norms.append(float(np.float32(norm)))
        return [vote > 0 for vote in votes]

    def _validate(self, started: float) -> bool:
        """Closes the epoch. Returns False if its scores are not finite."""
        history = self._history
        self._network.eval()
        self._average.swap()
        with torch.no_grad():
            scores = self._processes.from_first(self._objective.validate)
        is_sound = all(map(math.isfinite, scores.values()))
        if is_sound:
            epoch = history.closed_epoch(scores, time.monotonic() - started)
            if history.best is None or not scores or self._badness(epoch) <= self._badness(history.best):
                history.best = epoch
                _copy(self._average.weights, self._best_weights)
            self._progress.epoch(epoch)
        self._average.swap()
        return is_sound

    def _badness(self, epoch: Epoch) -> float:
        return epoch.validation[self._plan.watch] * (-1 if self._plan.maximise else 1)

    def _finished(self) -> Stop | None:
        epochs = self._history.epochs
        if len(epochs) >= self._settings.epochs:
            return "epochs"
        if not epochs[-1].validation:
            return None
        gain = epochs[0]
        for epoch in epochs:
            if self._badness(epoch) < self._badness(gain) - _SMALLEST_GAIN * min(1, abs(self._badness(gain))):
                gain = epoch
        patience = max(_PATIENCE_EPOCHS, self._plan.anneal * _ANNEALED_PATIENCE * self._settings.epochs)
        is_idle = len(epochs) - gain.number >= patience and epochs[-1].steps - gain.steps >= _PATIENCE_STEPS
        return "converged" if is_idle else None


def _copy(sources: list[Tensor], destinations: list[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)
