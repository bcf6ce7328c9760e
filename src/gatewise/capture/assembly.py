"""Join layers into one step."""

from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np

from gatewise.graph import build
from gatewise.graph.activations import cut
from gatewise.graph.node import Node, Shape, leaf, walk
from gatewise.graph.step import Step
from gatewise.runtime.model import Model, UnsupportedError


class Assembly:
    """A model being built. `finish` drops whatever the output does not depend on."""

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self.initial: dict[Node, np.ndarray] = {}
        self.updates: dict[Node, Node] = {}
        self.inputs: dict[Node, float | None] = {}
        self.backward: set[str] = set()
        self.frame: Node | None = None
        self.embedding: str | None = None

    def branch(self) -> "Assembly":
        """A copy, for an attempt that may fail."""
        twin = Assembly()
        vars(twin).update({name: v if isinstance(v, Node) else copy(v) for name, v in vars(self).items()})
        return twin

    def keep(self, name: str, values: np.ndarray) -> str:
        """Store a copy of `values`, under `name` if that is free. Tied weights are stored once."""
        values = np.array(values, np.float32, order="C")
        for known, other in self.weights.items():
            # Small vectors are often equal by chance, and the graph should not depend on chance.
            may_be_tied = known == name or (values.ndim > 1 and values.size > 64)
            starts_alike = may_be_tied and np.array_equal(other.flat[:8], values.flat[:8])
            if starts_alike and np.array_equal(other, values):
                return known
        name = _unused(name, list(self.weights))
        self.weights[name] = values
        return name

    def parameter(self, name: str, values: np.ndarray, shape: Shape | None = None) -> Node:
        if not values.size:
            raise UnsupportedError(f"{name} is empty")
        return leaf("parameter", self.keep(name, values), shape or (1, 1, *values.shape)[-2:])  # type: ignore[arg-type]

    def start(self, size: int) -> Node:
        self.frame = leaf("input", "frame", (1, size))
        return self.frame

    def embed(self, name: str, table: np.ndarray) -> Node:
        if self.frame is not None:
            raise UnsupportedError("a model takes one embedding, and only of its input")
        self.embedding = self.keep(name, table)
        return self.start(table.shape[1])

    def extra_input(self, name: str, shape: Shape, default: float | None) -> Node:
        node = leaf("input", name, shape)
        if name in ("frame", "out", "rows") or any(n.attr == name and n is not node for n in self.inputs):
            raise UnsupportedError(f"the name of the input {name!r} is taken")
        self.inputs[node] = default
        return node

    def state(self, name: str, shape: Shape, initial: np.ndarray | float = 0.0) -> Node:
        """The caller has to give it an entry in `updates`."""
        node = leaf("state", _unused(name, [known.attr for known in self.initial]), shape)
        self.initial[node] = np.asarray(initial, np.float32)
        return node

    def linear(self, name: str, x: Node, weight: np.ndarray, bias: np.ndarray | None) -> Node:
        """`weight` is (outputs, inputs)."""
        addend = None if bias is None else self.parameter(f"{name}bias", bias)
        return build.product(x, self.parameter(f"{name}weight", weight), addend)

    def convolve(
        self, name: str, x: Node, weight: np.ndarray, bias: np.ndarray | None, dilation: int, groups: int
    ) -> Node:
        """A convolution over this frame and earlier ones. `weight` is (outputs, inputs / groups, taps)."""
        size, (outputs, group_size, count) = x.width, weight.shape
        if size != group_size * groups:
            raise build.ShapeError(f"a convolution expects {group_size * groups} channels, not {size}")
        span, recent = (count - 1) * dilation, x
        if span:
            window = self.state(f"{name}window", (1, span * size))
            recent = build.concat([window, x])
            self.updates[window] = cut(recent, size, recent.width)
        taps = [cut(recent, tap * dilation * size, (tap * dilation + 1) * size) for tap in range(count)]
        if groups == size == outputs:
            total = build.constant(0) if bias is None else self.parameter(f"{name}bias", bias)
            factors = self.parameter(f"{name}weight", weight[:, 0].T.ravel())
            for at, tap in enumerate(taps):
                total = build.apply(
                    "add", total, build.apply("mul", tap, cut(factors, at * size, (at + 1) * size))
                )
            return total
        return self.linear(name, recent if dilation == 1 else build.concat(taps), dense(weight, groups), bias)

    def instantiate(
        self,
        name: str,
        step: Step,
        given: Mapping[Node, Node],
        weights: Mapping[str, np.ndarray],
        initial: Sequence[np.ndarray | None] = (),
        *,
        suffix: str = "",
        reverse: bool = False,
    ) -> list[Node]:
        """A cell's output and next states. Those of its states that are not `given` become the model's."""
        for old, new in given.items():
            if new.shape not in (old.shape, (1, 1)) or (old is step.inputs[0] and new.shape != old.shape):
                raise build.ShapeError(f"{name}{old.attr} must have size {old.size}, not {new.size}")
        nodes = {old: build.broadcast(new, old.shape) for old, new in given.items()}
        for node in step.parameters:
            nodes[node] = self.parameter(f"{name}{node.attr}{suffix}", weights[node.attr], node.shape)
        own = [at for at, state in enumerate(step.states) if state not in given]
        for at in own:
            start = initial[at] if initial else None
            state = step.states[at]
            nodes[state] = self.state(
                f"{name}{state.attr}{suffix}", state.shape, step.initial[at] if start is None else start
            )
        output, *updates = build.substitute((step.outputs[0], *step.updates), nodes)
        self.updates |= {nodes[step.states[at]]: updates[at] for at in own}
        self.backward |= {nodes[step.states[at]].attr for at in own if reverse}
        return [output, *updates]

    def finish(self, output: Node) -> Model:
        assert self.frame is not None
        used: set[Node] = set()
        roots = [output]
        while roots:
            found = set(walk(roots, stop=used.__contains__)) - used
            used |= found
            roots = [self.updates[node] for node in found if node.op == "state"]
        states = tuple(node for node in self.initial if node in used)
        updates = tuple(self.updates[node] for node in states)
        parameters = tuple(node for node in walk((output, *updates)) if node.op == "parameter")
        extras = {node: default for node, default in self.inputs.items() if node in used}
        starts = {
            node.attr: self.keep(f"{node.attr}.initial", self.initial[node])
            for node in states
            if len(np.unique(self.initial[node])) > 1
        }
        initial = tuple(float(self.initial[node].flat[0]) for node in states)
        names = {*(node.attr for node in parameters), *starts.values(), self.embedding}
        model = Model(
            Step((self.frame, *extras), states, parameters, (output,), updates, initial),
            {name: values for name, values in self.weights.items() if name in names},
            self.embedding,
            {node.attr: default for node, default in extras.items() if default is not None},
            starts,
            frozenset(self.backward & {node.attr for node in states}),
        )
        # Whatever is built can be saved and loaded, and is held to the same limits.
        return Model.described(model.description(), model.weights)


def dense(weight: np.ndarray, groups: int) -> np.ndarray:
    """A convolution's weight as a matrix for its taps side by side, oldest first."""
    outputs, group_size, taps = weight.shape
    matrix = np.zeros((groups, outputs // groups, taps, groups, group_size), np.float32)
    for group, block in enumerate(np.split(weight, groups)):
        matrix[group, :, :, group] = block.mT
    return matrix.reshape(outputs, -1)


def _unused(name: str, taken: Sequence[str]) -> str:
    names = (name if number == 1 else f"{name}.{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in names if candidate not in taken)
