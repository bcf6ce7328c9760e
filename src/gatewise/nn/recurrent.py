"""A layer for any cell."""

from collections.abc import Hashable
from dataclasses import fields
from inspect import Parameter, signature
from typing import Any

import torch

from gatewise import cells
from gatewise.graph.cell import Cell
from gatewise.nn._execution.options import Options, check_probability
from gatewise.nn.initialisation import fill
from gatewise.nn.layer import Layer


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int):
            raise TypeError(f"{name} should be of type int, got: {type(size).__name__}")
        if size <= 0:
            raise ValueError(f"{name} must be greater than zero")


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if not isinstance(value, Hashable):
            raise TypeError(f"{name} cannot be a {type(value).__name__}, which may change; use a tuple")
    return options


class Recurrent(Layer):
    """A layer of any cell, which is built and called like `torch.nn.LSTM`, and names its parameters likewise.

    Args:
        cell: A built-in cell's name, or a function under `@gatewise.cell`.
        input_size, hidden_size: The features of a step of the input, and the units.
        num_layers: How many layers are stacked.
        bias: Whether products add one.
        batch_first: Whether sequences are (batch, time, features), and not (time, batch, features).
        dropout: The rate between the layers.
        bidirectional: Whether a second set of weights reads each row from its end.
        proj_size: The size that the output is projected to, or 0.
        device, dtype: Those of the weights.
        options: The cell's own options, and those below.

    - `recurrent_dropout`, `input_dropout`: one mask a sequence on the state or input, as it enters a product;
    - `weight_dropout`: one mask a call on the matrices that multiply the state;
    - `zoneout`: the chance that a unit keeps its old state at a step;
    - `forget_bias`, `chrono` (the longest lag to expect), `orthogonal`: initial values;
    - `backend="reference"`: run the equations with torch's operations; `"triton"`: as kernels on a GPU.

    Example:
        output, (h, c) = nn.Recurrent("cifg", 32, 64, proj_size=16, zoneout=0.1)(x)
    """

    def __init__(
        self,
        cell: str | Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_probability("dropout", dropout)
        if not 0 <= proj_size < hidden_size:
            raise ValueError("proj_size has to be smaller than hidden_size, or 0 for no projection")
        self.options = Options.take(options)
        cell = cells.find(cell)
        if taken := cell.options.keys() & _OWN_ARGUMENTS:
            raise ValueError(f"the layer has an argument {min(taken)!r} itself; rename the cell's option")
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.proj_size = num_layers, proj_size
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)
        self.dropout = float(dropout)
        self._config = self._configure(cell, _checked(options))
        self._all_weights = []
        for traced, layer, direction in self._each_direction():
            self._all_weights.append(
                [f"{spec.name}_l{layer}{'_reverse' * direction}" for spec in traced.parameters]
            )
            for spec, name in zip(traced.parameters, self._all_weights[-1], strict=True):
                blank = torch.empty(spec.shape, device=device, dtype=dtype)
                self.register_parameter(name, torch.nn.Parameter(blank))
        self.reset_parameters()

    def __getattr__(self, name: str) -> Any:
        config = self.__dict__.get("_config")
        if config is not None and name in config.cell.options:
            return config.options.get(name, config.cell.options[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """One of the cell's own options takes effect from the next call."""
        old = self.__dict__.get("_config")
        if name == "_config" or old is None or name not in old.cell.options:
            return super().__setattr__(name, value)
        new = self._configure(old.cell, old.options | _checked({name: value}))
        before, after = (
            [
                ([(spec.name, spec.shape) for spec in traced.parameters], traced.state_shapes)
                for traced in c.layers
            ]
            for c in (old, new)
        )
        if before != after:
            raise ValueError(f"{name}={value!r} needs other parameters or states; build a new layer")
        self._config = new

    @property
    def output_size(self) -> int:
        """The features of the output, both directions together."""
        return self.traced_layers()[-1].output_size * (1 + self.bidirectional)

    def reset_parameters(self) -> None:
        for traced, layer, direction in self._each_direction():
            for spec, tensor in zip(
                traced.parameters, self.cell_parameters(traced, layer, direction), strict=True
            ):
                fill(tensor, spec.init)
        self._initialise_by_options()

    def flatten_parameters(self) -> None:
        """Code written for torch's layers calls this. The kernels read each weight where it lies."""

    def extra_repr(self) -> str:
        stored = {name: vars(self)[name] for name in _ARGUMENTS if name in vars(self)}
        changed = {
            name: value for name, value in stored.items() if _ARGUMENTS[name] not in (value, Parameter.empty)
        }
        listed = (
            f", {name}={value!r}"
            for name, value in (changed | self._config.options | self.options.changed()).items()
        )
        return f"{self.cell.__name__!r}, {self.input_size}, {self.hidden_size}{''.join(listed)}"


_ARGUMENTS = {
    name: argument.default for name, argument in signature(Recurrent).parameters.items() if name != "options"
}
_OWN_ARGUMENTS = {*_ARGUMENTS, *(field.name for field in fields(Options))}
