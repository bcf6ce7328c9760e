"""Run a model with backward layers: one causal model for each recurrence, each over the whole sequence."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gatewise.graph import build
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.recurrences import Recurrence, recurrences
from gatewise.graph.step import Step
from gatewise.runtime.model import Model, UnsupportedError


class Passes:
    """`afresh` runs a causal model from its initial state, on frames and named inputs."""

    def __init__(self, model: Model, afresh: Callable[[Model, np.ndarray, dict], np.ndarray]) -> None:
        self.model, self._afresh, step = model, afresh, model.step
        # Every value that passes from one model to a later one is an input of that, under a made-up name.
        self._leaves = {node: leaf("input", f"_{at}", node.shape) for at, node in enumerate(step.inputs)}
        self._passes = []
        for part in [*recurrences(step), Recurrence((), (), (), step.outputs)]:
            if not part.outputs:
                continue
            directions = {state.attr in model.backward for state in part.states}
            if len(directions) > 1 or any(node.shape[0] > 1 for node in part.outputs):
                raise UnsupportedError("a bidirectional layer can pass on only vectors, and no state")
            causal = self._causal(part)
            names = [node.attr for node in causal.step.inputs]
            self._leaves |= {
                node: leaf("input", f"_{len(self._leaves) + at}", node.shape)
                for at, node in enumerate(part.outputs)
                if node not in self._leaves
            }
            self._passes.append((causal, names, part.outputs, -1 if True in directions else 1))

    def _causal(self, part: Recurrence) -> Model:
        step, frame = self.model.step, self._leaves[self.model.step.inputs[0]]
        output, *updates = build.substitute([build.concat(part.outputs), *part.updates], self._leaves)
        nodes = walk([frame, output, *updates])
        inputs, parameters = (tuple(n for n in nodes if n.op == op) for op in ("input", "parameter"))
        initial = tuple(step.initial[step.states.index(state)] for state in part.states)
        starts = {s.attr: self.model.starts[s.attr] for s in part.states if s.attr in self.model.starts}
        own = Step(inputs, part.states, parameters, (output,), tuple(updates), initial)
        return replace(self.model, step=own, defaults={}, starts=starts, backward=frozenset())

    def _named(self, nodes: Sequence[Node], joined: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(joined, np.cumsum([node.size for node in nodes[:-1]], dtype=int), -1)
        return {self._leaves[node].attr: part for node, part in zip(nodes, parts, strict=True)}

    def run(self, frames: np.ndarray, extras: np.ndarray | None) -> np.ndarray:
        """All arrays are (time, batch, size); `extras` has the other inputs side by side."""
        first, *others = self.model.step.inputs
        values = self._named([first], frames) | ({} if extras is None else self._named(others, extras))
        for model, (frame, *names), outputs, way in self._passes:
            inputs = {name: values[name][::way] for name in names}
            result = self._afresh(model, values[frame][::way], inputs)[::way]
            values |= self._named(outputs, result)
        return result
