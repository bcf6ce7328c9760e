"""Recurrent layers for PyTorch."""

from gatewise.capture.torch.cells import TorchForCells
from gatewise.graph import symbol
from gatewise.nn.accelerate import accelerated_subclass_instance
from gatewise.nn.cells import GRUCell, LSTMCell, RNNCell
from gatewise.nn.directions import Directions
from gatewise.nn.mamba import Mamba
from gatewise.nn.recurrent import Recurrent
from gatewise.nn.rnn import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Directions",
    "GRUCell",
    "LSTMCell",
    "Mamba",
    "RNNCell",
    "Recurrent",
    "accelerated_subclass_instance",
]

symbol.install(TorchForCells())

# Pickles name the public path, so that files can move.
for _name in __all__:
    globals()[_name].__module__ = __name__
