"""A layer's call with all its checks: layouts, types, options and the inputs that they add."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import dropout

from gatewise.graph.cell import Traced
from gatewise.nn._execution.options import Options, recurrent_matrices, step_for
from gatewise.nn._execution.precision import (
    asks_for_bfloat16,
    check_input,
    check_like,
    check_shapes,
    rounded_type,
)
from gatewise.nn._execution.prepared import PreparedCall
from gatewise.nn._execution.segments import Segments
from gatewise.nn._execution.sequences import Sequences


class Call(NamedTuple):
    """The arguments of `Layer.forward`."""

    input: Any
    hx: Any
    lengths: Any
    resets: Any
    reset_state: Any
    inputs: dict[str, Any]


class Stack(NamedTuple):
    """A layer as it is at one call, without its module."""

    layers: tuple[Traced, ...]
    options: Options
    # For each layer and direction, in the order of `Traced.parameters`.
    weights: Sequence[Sequence[Tensor]]
    batch_first: bool
    dropout: float
    training: bool
    follows_autocast: bool
    name: str

    @property
    def directions(self) -> int:
        return len(self.weights) // len(self.layers)

    def sequences(self, call: Call) -> Sequences:
        return Sequences(
            call.input, call.lengths, self.batch_first, self.name, defer=not self.options.backend
        )

    def forward(self, call: Call) -> tuple[Any, Any]:
        sequences = self.sequences(call)
        outputs, finals = self.run(sequences, call)
        return sequences.like_input(outputs[-1][0]), sequences.like_state(finals)

    def trace(self, call: Call) -> list[dict[str, Any]]:
        sequences = self.sequences(call)
        outputs, _ = self.run(sequences, call, ("shown",))
        return [
            {
                name: sequences.like_input(both.chunk(self.directions, -1)[direction].unflatten(-1, shape))
                for (name, shape), both in zip(traced.shown.items(), shown[1:], strict=True)
            }
            for traced, shown in zip(self.layers, outputs, strict=True)
            for direction in range(self.directions)
        ]

    def run(
        self,
        sequences: Sequences,
        call: Call,
        features: tuple[str, ...] = (),
        probes: Sequence[dict[str, Tensor]] = (),
    ) -> tuple[Sequence[Sequence[Tensor]], Sequence[Tensor]]:
        """The last layer's outputs (each layer's if "shown" is among the `features`) and the final states."""
        first, count, directions, batch = self.layers[0], len(self.weights), self.directions, sequences.batch
        rounded = rounded_type(sequences.data, self.follows_autocast)
        bfloat16 = asks_for_bfloat16(sequences.data)
        x = sequences.data = check_input(sequences.data, first.step.inputs[0].size, self.weights[0], rounded)
        initial = [
            check_like(state, x, rounded) for state in sequences.states(call.hx, first.state_shapes, count)
        ]
        named = _cell_inputs(sequences, first, call.inputs)
        features += self.options.active(self.training)
        segments = None
        if call.resets is not None:
            segments = Segments(sequences, first, count, directions, call.resets, call.reset_state, initial)
            features += ("resets", "reset_state") if segments.given else ("resets",)
        elif call.reset_state is not None:
            raise ValueError("reset_state needs resets=, which says where to start from it")
        if sequences.unpadded is not None:
            features += ("padding",)
            named["unpadded."] = sequences.unpadded.to(x.dtype)

        steps = [step_for(traced, features) for traced in self.layers]

        def arguments(layer: int, index: int, x: Tensor) -> list[Tensor]:
            step, direction = steps[layer], index % directions
            if not direction:
                named["x"] = self._dropped(x) if layer and self.dropout and self.training else x
            for name, value in segments.inputs(index, direction).items() if segments else ():
                named[name] = check_like(value, x, rounded)
            named.update(probes[index] if probes else {})
            inputs = [
                named[n.name] if n.name in named else self.options.draw(n, self.layers[layer], batch, x)
                for n in step.inputs
            ]
            return inputs + self._checked_weights(self.layers[layer], self.weights[index], x, rounded)

        # Only a trace holds on to the layers below.
        shown: list[Sequence[Tensor]] = []
        prepared = PreparedCall(
            steps,
            first.state_shapes,
            directions,
            2,
            self.options.backend,
            bfloat16,
        )
        x, states = prepared.run(
            batch, x, initial, arguments, on_outputs=shown.append if "shown" in features else None
        )
        outputs = shown or [[x]]
        if rounded:
            return [[y.to(rounded) for y in ys] for ys in outputs], [state.to(rounded) for state in states]
        return outputs, states

    def _dropped(self, x: Tensor) -> Tensor:
        if not (self.batch_first and x.dim() == 3):
            return dropout(x, self.dropout)
        # torch draws this mask with time first, and the same seed should give the same one.
        return x * dropout(x.new_ones(x.transpose(0, 1).shape), self.dropout).transpose(0, 1)

    def _checked_weights(
        self, traced: Traced, weights: Sequence[Tensor], x: Tensor, rounded: Any
    ) -> list[Tensor]:
        checked, rate = check_shapes(weights, traced.parameters, x, rounded), self.options.weight_dropout
        if not (self.training and rate):
            return checked
        return [
            dropout(weight, rate) if spec.name in recurrent_matrices(traced) else weight
            for spec, weight in zip(traced.parameters, checked, strict=True)
        ]


def _cell_inputs(sequences: Sequences, traced: Traced, given: dict[str, Any]) -> dict[str, Tensor]:
    declared, found = traced.cell.inputs, {}
    for name in given.keys() - declared.keys():
        raise TypeError(f"the {traced.cell.__name__} cell takes no input named {name!r}")
    for node, (name, spec) in zip(traced.step.inputs[1:], declared.items(), strict=False):
        value = spec.default if given.get(name) is None else given[name]
        if value is None:
            raise TypeError(f"the {traced.cell.__name__} cell needs {name}= for each step")
        found[name] = sequences.per_step(value, name, node.size)
    return found
