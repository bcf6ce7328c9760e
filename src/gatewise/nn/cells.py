"""torch's three one-step cells on our kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from gatewise import cells
from gatewise.backends.batch import Batch
from gatewise.capture.torch.tracer import is_tracing
from gatewise.compat import is_placeholder, untraced
from gatewise.graph.cell import Cell
from gatewise.nn._execution.guard_cache import recall, remember
from gatewise.nn._execution.options import step_for
from gatewise.nn._execution.precision import (
    asks_for_bfloat16,
    check_input,
    check_like,
    check_shapes,
    rounded_type,
)
from gatewise.nn._execution.prepared import PreparedCall
from gatewise.nn._execution.sequences import as_state, state_list, state_parts
from gatewise.nn._torch.classes import scriptable
from gatewise.nn._torch.fx import as_one_node


@lru_cache(maxsize=512)
def _prepared(cell: Cell, input_size: int, hidden_size: int, bias: bool, bfloat16: bool) -> PreparedCall:
    traced = cell.trace(input_size, hidden_size, bias)
    step = step_for(traced, ("state_only",))
    return PreparedCall([step], traced.state_shapes, 1, state_axes=1, bfloat16=bfloat16)


class SingleStep(torch.nn.RNNCellBase):
    cell: Cell
    torch_class: type[torch.nn.RNNCellBase]
    _follows_autocast = False

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """`input` is (B, input_size) or (input_size,); each state is (B, hidden_size) or (hidden_size,)."""
        if is_dynamo_compiling():
            return self.torch_class.forward(self, input, hx)
        return self._step(input, hx)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return scriptable(self)

    @untraced
    def _step(self, input: Tensor, hx: Any) -> Any:
        if type(input) is not Tensor:
            if isinstance(input, Proxy):
                return as_one_node(self, input, hx)
            if is_placeholder(input):
                return self.torch_class.forward(self, input, hx)
        own = self._parameters
        weights: list[Any] = [own[name] if name in own else getattr(self, name) for name in _NAMES]
        weights = weights[:2] if weights[2] is None and weights[3] is None else weights
        count = len(self.cell.states)
        given = [] if hx is None else state_list(hx, count, "hx")
        key, tensors = (self.cell, self.hidden_size, len(given)), (input, *given, *weights)
        if (prepared := recall(key, tensors)) and (rows := input.shape[0]):
            initial = [state.contiguous() for state in given if state.shape[0] == rows]
            if len(initial) == len(given):
                batch = Batch.dense((1, rows), False)
                return as_state(prepared.repeat(batch, input.contiguous(), initial, (weights,))[1])
        if self._is_for_torch(input, weights):
            return self.torch_class.forward(self, input, hx)
        if input.dim() == 1 and all(state.dim() == 1 for state in given):
            batched = self._step(input[None], as_state([state[None] for state in given]) if given else None)
            return as_state([state[0] for state in state_parts(batched)])
        first, states = self._check_and_run(input, given, weights)
        if not prepared:
            remember(key, tensors, dict.fromkeys(range(1 + len(given)), range(1)), first)
        return as_state(states)

    def _is_for_torch(self, input: Tensor, weights: list[Any]) -> bool:
        """Other devices have kernels of torch's own, and a trace should load without gatewise."""
        unusual = input.layout is not torch.strided or not (self.input_size and self.hidden_size)
        one_bias = any(weight is None for weight in weights)
        return unusual or one_bias or not input.is_cpu or torch.jit.is_tracing() or is_tracing()

    def _check_and_run(
        self, input: Tensor, given: list[Tensor], weights: list[Tensor]
    ) -> tuple[PreparedCall, Sequence[Tensor]]:
        if input.dim() not in (1, 2):
            raise ValueError(
                f"{type(self).__name__}: Expected input to be 1D or 2D, got {input.dim()}D instead"
            )
        self._check_states(input, given)
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input has inconsistent input_size: got {input.shape[-1]} expected {self.input_size}"
            )
        result_type = rounded_type(input, self._follows_autocast)
        x = check_input(input, self.input_size, weights, result_type, RuntimeError)
        sizes = self.input_size, self.hidden_size, len(weights) > 2
        weights = check_shapes(weights, self.cell.trace(*sizes).parameters, x, result_type)
        initial = [check_like(state, x, result_type) for state in given] or [None] * len(self.cell.states)
        prepared = _prepared(self.cell, *sizes, asks_for_bfloat16(input))
        _, states = prepared.run(Batch.dense((1, len(x)), False), x, initial, lambda *_: (x, *weights))
        return prepared, [state.to(result_type) for state in states] if result_type else states

    def _check_states(self, input: Tensor, states: Sequence[Tensor]) -> None:
        """Raise what torch raises for states of the wrong shape."""
        for index, state in enumerate(states):
            if state.dim() not in (1, 2):
                name = f"hx[{index}]" if len(states) > 1 else "hidden"
                raise ValueError(
                    f"{type(self).__name__}: Expected {name} to be 1D or 2D, got {state.dim()}D instead"
                )
            if state.dim() != input.dim():
                raise RuntimeError(f"hidden{index} is {state.dim()}D, and the input {input.dim()}D")
            if state.shape[:-1] != input.shape[:-1]:
                raise RuntimeError(
                    f"Input batch size {len(input)} doesn't match hidden{index} batch size {len(state)}"
                )
            if state.shape[-1] != self.hidden_size:
                sizes = f"got {state.shape[-1]}, expected {self.hidden_size}"
                raise RuntimeError(f"hidden{index} has inconsistent hidden_size: {sizes}")


_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class RNNCell(SingleStep, torch.nn.RNNCell):
    """One step of an Elman network: a drop-in for `torch.nn.RNNCell`.

    Args:
        input_size, hidden_size: The features of the input, and the units.
        bias: Whether products add one.
        nonlinearity: "tanh" or "relu".
        device, dtype: Those of the weights.

    Example:
        h = nn.RNNCell(32, 64)(x, h)
    """

    torch_class, _follows_autocast = torch.nn.RNNCell, True

    @property
    def cell(self) -> Cell:  # type: ignore[override]
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return cells.rnn if self.nonlinearity == "tanh" else cells.rnn_relu


class LSTMCell(SingleStep, torch.nn.LSTMCell):
    """One step of an LSTM: a drop-in for `torch.nn.LSTMCell`.

    Args:
        input_size, hidden_size: The features of the input, and the units.
        bias: Whether products add one.
        device, dtype: Those of the weights.

    Example:
        h, c = nn.LSTMCell(32, 64)(x, (h, c))
    """

    torch_class, cell = torch.nn.LSTMCell, cells.lstm


class GRUCell(SingleStep, torch.nn.GRUCell):
    """One step of a GRU: a drop-in for `torch.nn.GRUCell`.

    Args:
        input_size, hidden_size: The features of the input, and the units.
        bias: Whether products add one.
        device, dtype: Those of the weights.

    Example:
        h = nn.GRUCell(32, 64)(x, h)
    """

    torch_class, cell = torch.nn.GRUCell, cells.gru
