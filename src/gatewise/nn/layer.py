"""What the stock layers, `Recurrent` and `Mamba` share as modules, and the route that a call takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from gatewise import moved
from gatewise.compat import untraced
from gatewise.graph.cell import Cell, Traced
from gatewise.nn._execution.config import CellConfig, Sizes, configure
from gatewise.nn._execution.guard_cache import recall, remember
from gatewise.nn._execution.options import Options, step_for
from gatewise.nn._execution.prepared import PreparedCall
from gatewise.nn._execution.sequences import as_state, packed_batch, padded_batch
from gatewise.nn._execution.stack import Call, Stack
from gatewise.nn._torch.classes import scriptable
from gatewise.nn._torch.fx import as_one_node
from gatewise.nn._torch.hooks import refresh_weights
from gatewise.nn.initialisation import apply_options


def _option(name: str) -> property:
    """An option that can be changed between calls, as torch's `dropout` can."""

    def change(layer: "Layer", value: Any) -> None:
        options = replace(layer.options, **{name: value})
        options.check_against(layer.traced_layers()[0])
        layer.options = options

    return property(lambda layer: getattr(layer.options, name), change)


class Layer(torch.nn.Module):
    """The attributes are torch's, so that one of its layers becomes ours by changing its class."""

    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int
    # The names of the parameters of each layer and direction.
    _all_weights: list[list[str]]
    _config: CellConfig
    # Gives all attributes that the configuration follows from, faster than a method would.
    _identity = attrgetter("_config", "num_layers", "bidirectional")
    _follows_autocast = True
    options = Options()
    recurrent_dropout, input_dropout = _option("recurrent_dropout"), _option("input_dropout")
    weight_dropout, zoneout, backend = _option("weight_dropout"), _option("zoneout"), _option("backend")
    forget_bias, chrono, orthogonal = _option("forget_bias"), _option("chrono"), _option("orthogonal")

    @property
    def cell(self) -> Cell:
        return self._config.cell

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _sizes(self) -> tuple[int, int, int, int, bool, int]:
        return self.input_size, self.hidden_size, self.num_layers, self._directions, self.bias, self.proj_size

    def traced_layers(self) -> tuple[Traced, ...]:
        return self._config.layers

    def _configure(self, cell: Cell, options: dict[str, Any]) -> CellConfig:
        return configure(cell, options, Sizes(*self._sizes()))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "options" in state:
            state["options"] = self.options.changed()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = moved.layer_state(state)
        if "options" in state:
            state["options"] = Options(**state["options"])
        super().__setstate__(state)
        if isinstance(state.get("_config"), tuple):
            self._config = self._configure(*state["_config"])

    def _weights(self) -> list[list[Any]]:
        """Looked up on each call, so that parametrisations, pruning and replaced weights take effect."""
        own, found = self._parameters, []
        for names in self._all_weights:
            found.append([own[name] if name in own else getattr(self, name) for name in names])
        return found

    def cell_parameters(self, traced: Traced, layer: int, direction: int) -> list[Tensor]:
        """One direction's tensors, in the order of `traced.parameters`."""
        return self._weights()[layer * self._directions + direction]

    def _each_direction(self) -> Iterator[tuple[Traced, int, int]]:
        for layer, traced in enumerate(self.traced_layers()):
            for direction in range(self._directions):
                yield traced, layer, direction

    def _initialise_by_options(self) -> None:
        for traced, layer, direction in self._each_direction():
            self.options.check_against(traced)
            names = (spec.name for spec in traced.parameters)
            tensors = dict(zip(names, self.cell_parameters(traced, layer, direction), strict=True))
            apply_options(traced, tensors, self.options, self.hidden_size)

    def _config_key(self) -> tuple:
        """Plain values from which a compiled graph finds the configuration again."""
        return (self._config.key,)

    def _settings(self) -> tuple[bool, float, bool, bool, str]:
        return self.batch_first, self.dropout, self.training, self._follows_autocast, type(self).__name__

    def as_stack(self, weights: list[list[Tensor]] | None = None) -> Stack:
        if len(self._all_weights) != self.num_layers * self._directions:
            raise RuntimeError("num_layers and bidirectional no longer match the weights; build a new layer")
        return Stack(self.traced_layers(), self.options, weights or self._weights(), *self._settings())

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        # Not keyword-only: the TorchScript exporter to ONNX passes every default by position.
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | PackedSequence | None = None,
        reset_state: Any = None,
        **inputs: Any,
    ) -> tuple[Any, Any]:
        """Run the layer over a batch of sequences: `output, state = layer(x, lengths=lengths)`.

        With T steps, B rows, L layers and D directions:

        - `input` is (T, B, input_size), (B, T, input_size) with `batch_first`, (T, input_size) or packed.
        - `hx` is (L * D, B, ...) for each state of the cell, in a tuple if there are several.
        - `lengths` is (B,), in any order. Outputs past a row's end are 0, and its state is taken there.
        - `resets` is bool, shaped like the input without its features: True where a new segment starts.
        - `reset_state` is what such a segment starts from: like `hx`, or (L * D, *resets.shape, ...).
        - `inputs` are the cell's own, such as `elapsed`, laid out like the input.

        Returns the last layer's output, laid out like the input, and the final state, shaped like `hx`.
        """
        if is_dynamo_compiling() and isinstance(input, Tensor) and input.device.type == "cpu":
            # Loading torch's compiler takes a second, which only its users should wait for.
            from gatewise.nn._torch.compile import forward_in_graph

            arguments = (input, hx, lengths, resets, reset_state, inputs)
            return forward_in_graph(
                self._config_key(), self.options, self._weights(), self._settings(), arguments
            )
        if resets is None and reset_state is None and not inputs:
            return self._plain_forward(input, hx, lengths)
        return self._general_forward(Call(input, hx, lengths, resets, reset_state, inputs))

    @untraced
    def _general_forward(self, call: Call, weights: list[list[Tensor]] | None = None) -> tuple[Any, Any]:
        if isinstance(call.input, Proxy):
            x, hx, lengths, resets, reset_state, inputs = call
            return as_one_node(self, x, hx, lengths=lengths, resets=resets, reset_state=reset_state, **inputs)
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace takes RNN, LSTM and GRU with lengths= at most, and without zoneout or our "
                "dropouts; torch.export takes any layer"
            )
        return self.as_stack(weights).forward(call)

    @untraced
    def _plain_forward(self, input: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
        is_packed, training = type(input) is PackedSequence, self.training
        x = input.data if is_packed else input
        if (
            type(x) is not Tensor
            or self.options.acts[training]
            or (training and self.dropout)
            or not x.is_cpu
        ):
            return self._general_forward(Call(input, hx, lengths, None, None, {}))
        weights = self._weights()
        given = () if hx is None else hx if isinstance(hx, (tuple, list)) else (hx,)
        key, tensors = (self._identity(self), is_packed, len(given)), (x, *given, *chain(*weights))
        if prepared := recall(key, tensors):
            batch = packed_batch(input, lengths) if is_packed else padded_batch(x, self.batch_first, lengths)
            initial = given and [state.contiguous() for state in given if state.shape[1] == batch.rows]
            if len(initial) == len(given) and batch.row_steps:
                y, states = prepared.repeat(batch, x.contiguous(), initial, weights)
                # Building a PackedSequence the usual way checks again what `packed_batch` has checked.
                return tuple.__new__(PackedSequence, (y, *input[1:])) if is_packed else y, as_state(states)
        result = self._general_forward(Call(input, hx, lengths, None, None, {}), weights)
        layers = self.traced_layers()
        steps = [step_for(traced, ()) for traced in layers]
        has_one_input = all(len(step.inputs) == 1 for step in steps)
        if (
            not prepared
            and (is_packed or x.dim() == 3)
            and has_one_input
            and len(given) in (0, len(self.cell.states))
        ):
            loose = {0: range(x.dim() - 1)} | dict.fromkeys(range(1, 1 + len(given)), range(1, 2))
            remember(key, tensors, loose, PreparedCall(steps, layers[0].state_shapes, self._directions))
        return result

    @untraced
    def trace(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | PackedSequence | None = None,
        reset_state: Any = None,
        **inputs: Any,
    ) -> list[dict[str, Any]]:
        """The cell's gates and states at every step, each laid out like the output and differentiable.

        It takes what `forward` takes, and returns a dict for each layer and direction, in the final state's
        order.

        Example:
            forget_gates = layer.trace(x)[0]["f"]
        """
        refresh_weights(self)
        return self.as_stack().trace(Call(input, hx, lengths, resets, reset_state, inputs))

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return scriptable(self)
