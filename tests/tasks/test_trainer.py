import math
import signal
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.errors import InputError
from gatewise.tasks.scores import classification_scores
from gatewise.tasks.settings import Settings
from gatewise.training.objective import Loss, Objective, Plan
from gatewise.training.optimiser import Optimiser, WeightAverage
from gatewise.training.trainer import Trainer


class Scripted(Objective):
    """Its weight grows at every step, and its validation losses follow a script."""

    def __init__(self, losses, steps=10, at_step=None, **plan):
        super().__init__(torch.nn.Linear(1, 1, bias=False), None, None, 1, plan=Plan(anneal=False, **plan))
        self.losses, self.steps, self.at_step = iter(losses), steps, at_step or {}
        self.done, self.validated_weights = 0, []

    def batches(self, rng):
        return range(self.steps)

    def loss(self, batch, share):
        assert self.network.training
        self.done += 1
        return Loss(-self.network.weight.sum() * (self.at_step.get(self.done, lambda: None)() or 0.5), 1)

    def validate(self):
        assert not self.network.training
        self.validated_weights.append(self.network.weight.item())
        loss = next(self.losses)
        return {} if loss is None else {"loss": loss}

    def train(self, started=None, **options):
        trainer = Trainer(self, Settings(**options).filled(epochs=30))
        history = self.history = trainer.run(started or time.monotonic())
        kept = self.validated_weights.index(self.network.weight.item()) + 1
        assert kept == history.best.number
        return history.stop, len(history.epochs), kept


def test_early_stopping_keeps_the_best_weights():
    assert Scripted([3, 1, 2, 2, 2, 0], steps=100).train() == ("converged", 5, 2)


def test_short_epochs_get_more_patience():
    assert Scripted([3, 3, 3, 3, 3, 1]).train(epochs=6) == ("epochs", 6, 6)


def test_a_score_may_be_better_when_higher():
    assert Scripted([1, 3, 2], maximise=True).train(epochs=3) == ("epochs", 3, 2)


def test_the_history_has_each_norm_before_clipping_and_how_often_clipping_fired():
    task = Scripted([2, 1], at_step={3: lambda: 7.0, 4: lambda: 2.0})
    task.train(epochs=2)
    assert task.history.gradient_norms == [0.5, 0.5, 7.0, 2.0] + [0.5] * 16
    assert [(epoch.steps, epoch.clipped) for epoch in task.history.epochs] == [(10, 0.2), (20, 0.0)]
    assert task.history.epochs[1].loss == np.mean(task.history.losses[10:])


def test_without_validation_the_last_epoch_is_kept():
    assert Scripted([None] * 3).train(epochs=3) == ("epochs", 3, 3)


def test_a_spent_time_limit_still_gives_a_model():
    task = Scripted([1])
    assert task.train(started=time.monotonic() - 5, max_time=1) == ("max_time", 1, 1)
    assert task.done == 1


@pytest.mark.parametrize(("losses", "kept"), [([2, 1, 3], 2), ([2, 1, 0], 3)])
def test_ctrl_c_ends_after_the_step_and_keeps_the_best(losses, kept):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    task = Scripted(losses, at_step={26: lambda: signal.raise_signal(signal.SIGINT)})
    assert task.train() == ("interrupted", 3, kept)
    assert task.done == 26
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_divergence_keeps_earlier_weights_or_fails():
    assert Scripted([2, 1], at_step={25: lambda: math.nan}).train() == ("diverged", 2, 2)
    with pytest.raises(InputError, match="diverged"):
        Scripted([1], at_step={5: lambda: math.inf}).train()


def test_updates_equal_clipped_adam_and_row_adagrad_written_out():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 2)).double()
    table, weight, bias = (each.detach().clone().requires_grad_() for each in network.parameters())
    groups = [{"params": [weight], "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0.0}]
    optimiser, adam, squares = Optimiser(network, 0.1), torch.optim.AdamW(groups, 0.01, (0.9, 0.99)), 0
    for rows, scale in [([0, 3, 3], 10.0), ([3, 8], 0.01), ([1], 5.0)]:
        norm = optimiser.step(*optimiser.gradients(network(torch.tensor(rows)).square().sum()), scale, 0.01)
        loss = scale * (table[rows] @ weight.T + bias).square().sum()
        table.grad, weight.grad, bias.grad = torch.autograd.grad(loss, [table, weight, bias])
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_([weight, bias], 1.0).item())
        adam.step()
        squares = squares + table.grad.square().mean(1, keepdim=True)
        table.data -= 0.06 * table.grad / (squares + 1e-8).sqrt()
    torch.testing.assert_close(list(network.parameters()), [table, weight, bias], rtol=0, atol=1e-10)


def test_the_average_weighs_late_steps_most_and_swaps_back():
    network = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(network)
    for step in range(80):
        network.weight.data.fill_(step)
        average.record(step)
    average.swap()
    samples = np.arange(10)
    expected = np.average(8 * samples, weights=(samples + 1) * (samples + 2))
    assert network.weight.item() == pytest.approx(expected)
    average.swap()
    assert network.weight.item() == 79


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_scores_follow_their_definitions(pairs):
    truth, predicted = zip(*pairs, strict=True)
    f1 = []
    for label in {*truth, *predicted}:
        hits = pairs.count((label, label))
        f1.append(hits and 2 / (truth.count(label) / hits + predicted.count(label) / hits))
    expected = {"accuracy": np.mean([a == b for a, b in pairs]), "macro_f1": np.mean(f1)}
    assert classification_scores(np.array(truth), np.array(predicted)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "lsmt"},
        {"hidden_size": 0},
        {"epochs": 1.5},
        {"dropout": 1},
        {"max_time": math.nan},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Settings(**options)
