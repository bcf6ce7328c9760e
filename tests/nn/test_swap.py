"""`accelerate` and `to_torch`."""

import copy
import logging
import pickle

import pytest
import torch
from support import HIDDEN, INPUT, LENGTHS, assert_close, outcome, sequences
from torch.nn.utils import parametrizations, parametrize

import gatewise
from gatewise import nn


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.GRU(INPUT, HIDDEN), torch.nn.GRU(INPUT, HIDDEN)
        self.second.weight_hh_l0 = self.first.weight_hh_l0
        self.nested = torch.nn.ModuleDict({"last": torch.nn.LSTM(INPUT, HIDDEN)})

    def forward(self, x):
        return self.nested["last"](torch.cat([self.first(x)[0], self.second(-x)[0]], -1))


class Orthogonal(torch.nn.LSTM):
    def __init__(self):
        super().__init__(INPUT, HIDDEN, dtype=torch.float64)

    def reset_parameters(self):
        super().reset_parameters()
        torch.nn.init.orthogonal_(self.weight_hh_l0)


class Doubled(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"])
def test_each_class_goes_there_and_back(name):
    module = getattr(torch.nn, name)(INPUT, HIDDEN)
    assert gatewise.accelerate(module) is module
    assert type(module) is getattr(nn, name)
    assert type(gatewise.accelerate(module)) is getattr(nn, name)
    assert type(gatewise.to_torch(module)) is getattr(torch.nn, name)


def test_training_goes_on_with_the_same_optimiser_hooks_and_ties():
    x, original = sequences(), Tagger().double()
    swapped, calls = copy.deepcopy(original), []
    swapped.first.register_forward_hook(lambda module, *_: calls.append(type(module)))
    for model in (original, swapped):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for change in (None, gatewise.accelerate, None, gatewise.to_torch):
            if change and model is swapped:
                change(model)
            optimiser.zero_grad()
            model(x)[0].square().sum().backward()
            optimiser.step()
    assert calls == [torch.nn.GRU, nn.GRU, nn.GRU, torch.nn.GRU]
    assert swapped.first.weight_hh_l0 is swapped.second.weight_hh_l0
    assert_close(swapped.state_dict(), original.state_dict())


def test_what_was_swapped_and_skipped_is_logged(caplog):
    patched, permuted, named = (torch.nn.GRU(INPUT, HIDDEN) for _ in range(3))
    patched.forward, permuted.permute_hidden, named.cell = print, print, "mine"
    model = torch.nn.Sequential(torch.nn.GRU(INPUT, HIDDEN), Doubled(INPUT, HIDDEN), patched, permuted, named)
    with caplog.at_level(logging.INFO, "gatewise"):
        gatewise.accelerate(model)
    assert [type(module) for module in model] == [nn.GRU, Doubled, *[torch.nn.GRU] * 3]
    assert caplog.messages == [
        "swapped 0 (GRU)",
        "skipped 1 (Doubled): it has its own forward",
        "skipped 2 (GRU): it has its own forward",
        "skipped 3 (GRU): it has its own permute_hidden",
        "skipped 4 (GRU): it has its own cell",
    ]


def test_a_subclass_without_its_own_forward_keeps_its_class():
    original, x = Orthogonal(), sequences()
    swapped = pickle.loads(pickle.dumps(gatewise.accelerate(copy.deepcopy(original))))
    assert isinstance(swapped, Orthogonal)
    assert isinstance(swapped, nn.LSTM)
    assert_close(outcome(swapped, x), outcome(original, x))
    assert not swapped(x, lengths=LENGTHS)[0][-1, 0].any()
    assert type(gatewise.to_torch(swapped)) is Orthogonal


def test_a_parametrised_layer_stays_parametrised():
    layer = parametrizations.weight_norm(torch.nn.LSTM(INPUT, HIDDEN).double(), "weight_hh_l0")
    x = sequences()
    expected = outcome(layer, x)
    assert_close(outcome(gatewise.accelerate(layer), x), expected)
    assert_close(outcome(gatewise.to_torch(layer), x), expected)
    assert type(parametrize.remove_parametrizations(gatewise.accelerate(layer), "weight_hh_l0")) is nn.LSTM


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.LSTM(INPUT, HIDDEN, zoneout=0.1), "no zoneout"),
        (nn.Recurrent("cifg", INPUT, HIDDEN), "no layer like 1"),
    ],
)
def test_to_torch_changes_nothing_if_it_cannot_change_all(layer, message):
    model = torch.nn.Sequential(nn.GRU(INPUT, HIDDEN), layer)
    with pytest.raises(ValueError, match=message):
        gatewise.to_torch(model)
    assert type(model[0]) is nn.GRU


def test_to_torch_takes_a_layer_whose_options_are_spent():
    layer, x = nn.LSTM(INPUT, HIDDEN, forget_bias=1.0, recurrent_dropout=0.5).double(), sequences()
    layer.recurrent_dropout = 0
    expected = layer(x)
    assert_close(gatewise.to_torch(layer)(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_swapping_nothing_is_said(caplog):
    gatewise.accelerate(torch.jit.script(torch.nn.GRU(2, 3)))
    gatewise.accelerate(torch.nn.Linear(2, 3))
    gatewise.accelerate(nn.GRU(2, 3))
    assert [record.message.partition(": ")[2][:11] for record in caplog.records] == [
        "TorchScript",
        "it has no r",
    ]
