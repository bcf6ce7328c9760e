"""Without any one of torch's private interfaces, layers are slower and still right."""

import subprocess
import sys

import pytest
import torch
from support import LENGTHS, assert_close, outcome, sequences, through_packing, twins, with_gradients

from gatewise import compat
from gatewise.nn._execution import guard_cache
from gatewise.nn._execution.launch import cpu


def test_this_torch_has_them_all():
    assert [name for name in compat.PATHS if getattr(compat.private, name) is None] == []


@pytest.mark.parametrize("name", compat.PATHS)
def test_a_layer_without_one(name, monkeypatch):
    monkeypatch.setattr(compat.private, name, None)
    monkeypatch.setattr(guard_cache, "_known", {})
    monkeypatch.setattr(cpu, "_allocator", compat.allocator)
    (ours, theirs), x = twins("LSTM"), sequences()
    expected = with_gradients(through_packing(theirs, x, None, LENGTHS), x, theirs)
    for _ in range(2):
        assert_close(outcome(ours, x, lengths=torch.tensor(LENGTHS)), expected)


def test_importing_without_any():
    program = """
import pkgutil, torch
def missing(path): raise AttributeError(path)
pkgutil.resolve_name = missing
from gatewise import compat, nn
assert not any(vars(compat.private).values())
layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
torch.testing.assert_close(layer(x), torch.nn.GRU.forward(layer, x))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
