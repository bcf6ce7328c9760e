"""Each task's own network on `torch.nn` layers in a plain loop, and a race against it.

Both sides use gatewise's readers and batches. The plain side has `nn.LSTM` on packed sequences, dense
embeddings, `F.linear`, `F.cross_entropy`, `AdamW` and `clip_grad_norm_`. It skips the recurrent dropout that
torch lacks. Where gatewise trains in bfloat16, it also runs under autocast, and its faster time counts.
"""

import copy
import math
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gatewise
from gatewise.nn import Recurrent
from gatewise.tasks import layers
from gatewise.tasks.inference.recording import TorchRunner
from gatewise.tasks.lm import network as language_model
from gatewise.training.devices import products_in
from gatewise.training.trainer import Trainer

ROUNDS, SECONDS_A_ROUND = 3, 0.2


class PlainLSTM(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        sizes = layer.input_size, layer.hidden_size, layer.num_layers
        self.lstm = torch.nn.LSTM(*sizes, dropout=layer.dropout, bidirectional=layer.bidirectional)
        self.lstm.load_state_dict(layer.state_dict())

    def forward(self, x, hx=None, lengths=None):
        if lengths is None or (lengths == len(x)).all():
            return self.lstm(x, hx)
        packed, state = self.lstm(pack_padded_sequence(x, lengths.clamp(min=1), enforce_sorted=False), hx)
        return pad_packed_sequence(packed, total_length=len(x))[0], state


def on_torch_layers(network):
    network = copy.deepcopy(network)
    for module in list(network.modules()):
        if isinstance(module, torch.nn.Embedding):
            module.sparse = False
        for name, child in module.named_children():
            if isinstance(child, Recurrent) and child.cell.__name__ == "lstm":
                setattr(module, name, PlainLSTM(child).train(child.training))
    return network


@contextmanager
def torch_functions():
    def summed(x, weight, bias, targets):
        return functional.cross_entropy(functional.linear(x, weight, bias), targets, reduction="sum")

    with (
        patch.object(layers, "_ONEDNN_WORK", math.inf),
        patch("gatewise.tasks.seq2seq.network._FEWEST_FUSED", math.inf),
        patch.object(language_model, "summed_cross_entropy", summed),
    ):
        yield


def seconds_of(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def race(runs, rounds=ROUNDS):
    """The contenders take turns, and the best round of each counts."""
    return np.min([[seconds_of(run) for run in runs] for _ in range(rounds)], axis=0)


def training_seconds(row, trained):
    """Ours and plain torch's for a step, as the mean over the same first batches of an epoch."""
    model = type(trained)(**row.options)
    objective = model._objective(row.train, None, None, np.random.default_rng(0))
    settings = model.settings.filled(precision=trained.settings.precision)
    trainer, batches = Trainer(objective, settings), objective.batches(np.random.default_rng(0))

    def ours():
        for batch in batches:
            trainer._step(batch, 1e-4, math.inf, threading.Event())

    def plain_in(precision):
        own = replace(objective, network=on_torch_layers(objective.network), carried=[])
        adam = torch.optim.AdamW(own.network.parameters(), 1e-4)

        def run():
            for batch in batches:
                with torch_functions(), products_in(precision, "cpu"):
                    loss = own.loss(batch, slice(None))
                adam.zero_grad()
                (loss.total / max(1, loss.terms)).backward()
                torch.nn.utils.clip_grad_norm_(own.network.parameters(), 1.0)
                adam.step()

        return run

    whole_epoch, batches = batches, batches[:2]
    batches = whole_epoch[: max(4, int(2 * SECONDS_A_ROUND / race([ours], 2)[0]))]
    seconds = race([ours, *map(plain_in, {"float32", settings.precision})]) / len(batches)
    return seconds[0], seconds[1:].min()


def prediction_seconds(row, model):
    """Ours and plain torch's for `evaluate`, from the test file to the scores, which must agree."""
    plain, scores = copy.copy(model), {}
    plain._network = on_torch_layers(model.network)
    plain._recorded = TorchRunner(plain._network, "cpu")

    def run_ours():
        scores["ours"] = model.evaluate(row.test, **row.test_options)

    def run_plain():
        with torch_functions():
            scores["plain"] = plain.evaluate(row.test, **row.test_options)

    first = race([run_ours, run_plain], 1)
    np.testing.assert_allclose(*(list(each.values()) for each in scores.values()), rtol=1e-3)
    return first if first.sum() > 4 else np.minimum(first, race([run_ours, run_plain], 2))


def compare(row, path):
    model = gatewise.load(path)
    pairs = {"training step": training_seconds(row, model), "evaluate": prediction_seconds(row, model)}
    return "; ".join(
        f"{what} {1e3 * ours:.1f} ms, plain torch {1e3 * plain:.1f} ms, {plain / ours:.1f}x"
        for what, (ours, plain) in pairs.items()
    )
