"""A step: one tick of a recurrence, as the graph from inputs and states to outputs and next states."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gatewise.graph import build
from gatewise.graph.node import Body, Node, walk
from gatewise.graph.ops import Op

LEAF_FIELDS, ROOT_FIELDS = ("inputs", "states", "parameters"), ("outputs", "updates")


@dataclass(frozen=True, eq=False)
class Step:
    """The leaves are listed in the order in which back ends take their values.

    An input is an INPUT, FLAG, STATIC or MASK. Each update has the shape of its state.
    """

    inputs: tuple[Node, ...]
    states: tuple[Node, ...]
    parameters: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: tuple[Node, ...]
    initial: tuple[float, ...]

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.outputs + self.updates

    def with_roots(self, roots: Iterable[Node]) -> "Step":
        listed = tuple(roots)
        return replace(self, outputs=listed[: len(self.outputs)], updates=listed[len(self.outputs) :])

    def rewritten(
        self, replacements: Mapping[Node, Node], visit: Callable[[Node, Node], Node] | None = None
    ) -> "Step":
        return self.with_roots(build.substitute(self.roots, replacements, visit))

    def to_data(self) -> dict[str, Any]:
        """The step as JSON, in which a node is its position in `nodes`.

        Floats are text: JSON has no infinity.
        """
        fields = {field: getattr(self, field) for field in LEAF_FIELDS + ROOT_FIELDS}
        return to_data(fields) | {"version": 2, "initial": list(map(repr, self.initial))}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.to_data()).encode()).hexdigest()


def to_data(fields: Mapping[str, tuple[Node, ...]]) -> dict[str, Any]:
    """Some named lists of nodes, as JSON."""
    nodes = walk(node for listed in fields.values() for node in listed)
    index = {node: position for position, node in enumerate(nodes)}
    rows = [[n.op.value, [index[arg] for arg in n.args], list(n.shape), _plain(n)] for n in nodes]
    return {"nodes": rows} | {field: [index[node] for node in listed] for field, listed in fields.items()}


def _plain(node: Node) -> Any:
    def lists(value: Any) -> Any:
        return list(map(lists, value)) if isinstance(value, tuple) else value

    if isinstance(body := node.attribute, Body):
        return body._asdict() | to_data({"arguments": body.arguments, "results": body.results})
    if node.op is Op.TABLE:
        return list(map(repr, node.array.ravel().tolist()))
    return repr(node.value) if node.op is Op.CONSTANT else lists(node.attribute)
