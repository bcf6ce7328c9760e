"""A cell with its own options chosen, traced for each layer of a stack."""

from functools import cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from gatewise import cells
from gatewise.graph.cell import Cell, Traced

_serials = count()
_by_key: WeakValueDictionary[str, "CellConfig"] = WeakValueDictionary()
_equal: WeakValueDictionary[tuple, "CellConfig"] = WeakValueDictionary()


class Sizes(NamedTuple):
    input_size: int
    hidden_size: int
    layers: int
    directions: int
    bias: bool
    proj_size: int


class CellConfig:
    """It never changes. Its `key` stands for it in a compiled graph, which can hold only plain values."""

    def __init__(self, cell: Cell, options: dict[str, Any], layers: tuple[Traced, ...]) -> None:
        self.cell, self.options, self.layers = cell, options, layers
        self.key = f"{cell.__name__} {next(_serials)}"
        _by_key[self.key] = self

    def __deepcopy__(self, memo: dict) -> "CellConfig":
        return self

    def __reduce__(self) -> tuple:
        """As plain state, which the layer traces again when it is loaded."""
        return tuple, ((self.cell, self.options),)


def configure(cell: Cell, options: dict[str, Any], sizes: Sizes) -> CellConfig:
    """Equal layers share the result, and so their kernels and compiled graphs."""
    layers: list[Traced] = []
    while len(layers) < sizes.layers:
        size = sizes.directions * layers[-1].output_size if layers else sizes.input_size
        layers.append(cell.trace(size, sizes.hidden_size, sizes.bias, sizes.proj_size, **options))
    if len({traced.state_shapes for traced in layers}) > 1:
        raise ValueError(
            f"{cell.__name__} cannot be stacked here: its states would differ in size between layers"
        )
    key = (cell, *options.items(), *((traced.step.digest, traced.parameters) for traced in layers))
    return _equal.setdefault(key, CellConfig(cell, options, tuple(layers)))


_TORCH_MODES = {"RNN_TANH": cells.rnn, "RNN_RELU": cells.rnn_relu, "LSTM": cells.lstm, "GRU": cells.gru}


@cache
def torch_config(mode: str, *sizes: Any) -> CellConfig:
    """For one of torch's layers, by its `mode`."""
    return configure(_TORCH_MODES[mode], {}, Sizes(*sizes))


def find_config(key: str, *sizes: Any) -> CellConfig:
    """By its key, or by the arguments of `torch_config`."""
    return torch_config(key, *sizes) if sizes else _by_key[key]
