"""What people do to modules, done to ours and to torch's alike."""

import copy
import io
import pickle
import tracemalloc

import pytest
import torch
from support import (
    LENGTHS,
    SINGLE_STEP,
    STOCK,
    assert_close,
    assert_identical,
    each_layer,
    each_module,
    input_for,
    loss_of,
    outcome,
    recurrent,
    sequences,
    tensors_in,
    twins,
)
from torch.nn.utils import parametrizations, parametrize, prune

from gatewise import nn


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def assert_train_alike(ours, theirs, x):
    """Over several updates, so that a weight that is computed once and then goes stale would show."""
    for _ in range(3):
        found, expected = outcome(ours, x), outcome(theirs, x)
        assert_close(found, expected)
        for module, (_, gradients) in ((ours, found), (theirs, expected)):
            for parameter, gradient in zip(module.parameters(), gradients[1:], strict=True):
                parameter.data -= 0.01 * gradient


@pytest.mark.parametrize("name", STOCK + SINGLE_STEP)
def test_ours_are_instances_of_torchs_classes(name):
    assert isinstance(twins(name)[0], getattr(torch.nn, name))


@each_module
@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        torch.nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda module, key: parametrize.register_parametrization(module, key, Doubled()),
        lambda module, key: prune.l1_unstructured(module, key, 0.5),
        lambda module, key: prune.remove(prune.l1_unstructured(module, key, 0.5), key),
    ],
    ids=["weight_norm hook", "weight_norm", "parametrize", "pruning", "pruning made permanent"],
)
def test_computed_weights(name, change):
    modules = twins(name)
    for module in modules:
        change(module, "weight_hh" if name in SINGLE_STEP else "weight_hh_l0")
    assert_train_alike(*modules, input_for(name))


@each_layer
def test_tied_weights(name):
    layers = twins(name, num_layers=2, bidirectional=True)
    for layer in layers:
        layer.weight_hh_l0_reverse = layer.weight_hh_l1 = layer.weight_hh_l0
        layer.bias_hh_l0 = layer.bias_ih_l0
    assert_train_alike(*layers, sequences())


@each_module
def test_hooks(name):
    modules, x, seen = twins(name), input_for(name), ([], [])
    for module, log in zip(modules, seen, strict=True):
        module.register_forward_pre_hook(lambda _, args: (2 * args[0],))
        module.register_forward_hook(lambda _, args, results: 3 * tensors_in(results)[0])
        module.register_full_backward_hook(lambda _, *gradients, log=log: log.append(gradients))
        next(module.parameters()).register_hook(torch.neg)
    assert_train_alike(*modules, x)
    assert_close(*seen)


@each_module
def test_to_another_type_between_calls(name):
    (ours, theirs), x = twins(name), input_for(name)
    for dtype in (torch.float64, torch.float32, torch.float64):
        assert_close(outcome(ours.to(dtype), x.to(dtype)), outcome(theirs.to(dtype), x.to(dtype)))


@each_module
def test_the_meta_device_gives_shapes_and_then_takes_real_weights(name):
    (_, theirs), x = twins(name), input_for(name)
    with torch.device("meta"):
        ours, _ = twins(name)
    found, expected = tensors_in(ours(x.to("meta"))), tensors_in(theirs(x))
    assert [(y.shape, y.dtype, y.is_meta) for y in found] == [(y.shape, y.dtype, True) for y in expected]
    ours.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    assert_close(outcome(ours, x), outcome(theirs, x))


@each_layer
def test_lengths_on_the_meta_device(name):
    layer, x = twins(name, bidirectional=True)[0], sequences()
    expected = [y.shape for y in tensors_in(layer(x, lengths=LENGTHS))]
    assert [y.shape for y in tensors_in(layer.to("meta")(x.to("meta"), lengths=LENGTHS))] == expected


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


each_copier = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded]
)


@each_module
@each_copier
def test_a_copy_has_weights_of_its_own(name, duplicate):
    (ours, theirs), x = twins(name), input_for(name)
    loss_of(ours(x)).backward()
    twin = duplicate(ours)
    for parameter in ours.parameters():
        parameter.data.zero_()
    assert type(twin) is type(ours)
    assert_close(outcome(twin, x), outcome(theirs, x))


@each_copier
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(10, 5, recurrent_dropout=0.5),
        lambda: recurrent("cfc", torch.float32, backbone_units=6, zoneout=0.5),
        lambda: nn.Mamba(10, d_state=3, expand=1),
    ],
)
@torch.no_grad()
def test_a_copy_keeps_its_options(build, duplicate):
    layer, x = build(), sequences(torch.float32)
    results = []
    for module in (layer, duplicate(layer)):
        torch.manual_seed(1)
        results.append(module(x))
    assert_identical(*results)


@pytest.mark.parametrize("name", ["GRU", "GRUCell"])
def test_large_batches_of_many_sizes_leave_no_memory_behind(name):
    module, leading = getattr(nn, name)(1, 1).requires_grad_(False), () if "Cell" in name else (1,)
    module(torch.zeros(*leading, 100, 1))
    tracemalloc.start()
    for rows in range(20_000, 20_020):
        module(torch.zeros(*leading, rows, 1))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8 << 20
