"""Run a model with backward layers: one causal model for each recurrence, each over the whole sequence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.recurrences import Recurrence, recurrences
from gatewise.graph.step import Step
from gatewise.runtime.model import Model, Port, UnsupportedError


class WholeSequence:
    """`afresh` runs a causal model from its initial state. All arrays are (time, batch, size)."""

    def __init__(self, model: Model, afresh: Callable[[Model, list[Any]], list[np.ndarray]]) -> None:
        self.model, self._afresh, step = model, afresh, model.step
        # Every value that passes from one model to a later one is an input of that, under a made-up name.
        self._leaves = {node: leaf(Op.INPUT, f"_{at}", node.shape) for at, node in enumerate(step.inputs)}
        self._ports = {
            own: port._replace(name=own.name, shape=(port.size,), time_axis=None)
            for own, port in zip(self._leaves.values(), model.inputs, strict=True)
        }
        self._passes = []
        for part in [*recurrences(step), Recurrence((), (), (), step.outputs)]:
            if not part.outputs:
                continue
            directions = {state.name in model.backward for state in part.states}
            if len(directions) > 1:
                raise UnsupportedError("a bidirectional layer cannot pass on its state")
            causal = self._causal(part)
            for node in part.outputs:
                own = self._leaves.setdefault(
                    node, views.reshape(leaf(Op.INPUT, f"_{len(self._leaves)}", node.shape), node.shape)
                )
                self._ports.setdefault(own.base, Port(own.base.name, (node.size,)))
            self._passes.append((causal, part.outputs, -1 if True in directions else 1))

    def _causal(self, part: Recurrence) -> Model:
        step, frame = self.model.step, self._leaves[self.model.step.inputs[0]]
        output, *updates = build.substitute(
            [views.concat([views.reshape(n, [n.size]) for n in part.outputs]), *part.updates], self._leaves
        )
        nodes = walk([frame, output, *updates])
        inputs, parameters = (tuple(n for n in nodes if n.op is op) for op in (Op.INPUT, Op.PARAMETER))
        initial = tuple(step.initial[step.states.index(state)] for state in part.states)
        starts = {s.name: self.model.starts[s.name] for s in part.states if s.name in self.model.starts}
        own = Step(inputs, part.states, parameters, (views.squeeze(output),), tuple(updates), initial)
        return Model(
            own,
            self.model.weights,
            tuple(map(self._ports.__getitem__, inputs)),
            (Port("output", (output.size,)),),
            starts=starts,
        )

    def run(self, inputs: list[Any]) -> list[np.ndarray]:
        values: dict[Node, Any] = {
            self._leaves[node]: own for node, own in zip(self.model.step.inputs, inputs, strict=True)
        }
        for model, outputs, way in self._passes:
            given = [None if values[node] is None else values[node][::way] for node in model.step.inputs]
            joined = self._afresh(model, given)[0][::way]
            parts = np.split(joined, np.cumsum([node.size for node in outputs[:-1]], dtype=int), -1)
            values |= {self._leaves[node].base: part for node, part in zip(outputs, parts, strict=True)}
        return parts
