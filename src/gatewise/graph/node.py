"""The one data structure: a node, and walks over the nodes below it.

A node has a static shape of any rank. The batch axis is implicit: a node has one unless it depends on
parameters and constants alone. Only views and constants have axes of size 1.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np

from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape, Strided, squeezed


class Einsum(NamedTuple):
    """A number for each axis of the two arguments and of the result. Those not in the result are summed."""

    left: Shape
    right: Shape
    result: Shape


class Product(NamedTuple):
    """x is (rows, groups, depth), and the result (rows, groups, width).

    The weight is (groups * width, depth) if `transposed`, as in torch's `linear`, else (groups * depth,
    width).
    """

    rows: int
    groups: int
    depth: int
    width: int
    transposed: bool

    @property
    def is_plain(self) -> bool:
        """Whether it multiplies one vector by one matrix."""
        return self.rows == self.groups == 1


class Placements(NamedTuple):
    """Where each argument of a SCATTER goes. They cover it exactly, or else `accumulate` onto zeros."""

    positions: tuple[Strided, ...]
    accumulate: bool


class Body(NamedTuple):
    """A function inside a node. For a CUSTOM_GRADIENT, it gives the gradients of the arguments after the
    first, and takes the node's own gradient in the first one's place.

    A LOOP takes `sequences`, then `states`, then values that stay the same. Its body gives one step of each
    output, and then the next states.
    """

    arguments: tuple["Node", ...]
    results: tuple["Node", ...]
    sequences: int = 0
    states: int = 0
    reverse: bool = False
    # What a stream calls the states.
    names: tuple[str, ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.results) - self.states


Attribute = None | str | int | float | bytes | Shape | Strided | Einsum | Product | Placements | Body


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation on other nodes. Build it through `build`, so that equal expressions are one object."""

    op: Op
    args: tuple["Node", ...]
    shape: Shape
    attribute: Attribute
    batched: bool

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def name(self) -> str:
        return cast(str, self.attribute)

    @property
    def index(self) -> int:
        """Of a numbered leaf or a RESULT."""
        return cast(int, self.attribute)

    @property
    def value(self) -> float:
        """Of a CONSTANT."""
        return cast(float, self.attribute)

    @property
    def array(self) -> np.ndarray:
        """Of a TABLE."""
        return np.frombuffer(cast(bytes, self.attribute), "<f8").reshape(self.shape)

    @property
    def axes(self) -> Shape:
        """Those that a reduction sums over; for a CONCAT, its one axis."""
        return cast(Shape, self.attribute)

    @property
    def strided(self) -> Strided:
        """Where this node's elements lie in `base`."""
        return cast(Strided, self.attribute) if self.op is Op.VIEW else Strided.dense(self.shape)

    @property
    def base(self) -> "Node":
        """The node that holds the values of a view; any other node itself."""
        return self.args[0] if self.op is Op.VIEW else self

    @property
    def einsum(self) -> Einsum:
        return cast(Einsum, self.attribute)

    @property
    def product(self) -> Product:
        return cast(Product, self.attribute)

    @property
    def placements(self) -> Placements:
        return cast(Placements, self.attribute)

    @property
    def body(self) -> Body:
        return cast(Body, self.attribute)

    def __repr__(self) -> str:
        detail = "" if isinstance(self.attribute, bytes | Body | None) else self.attribute
        return f"{self.op}({detail}){list(self.shape)}"


_UNBATCHED = (Op.PARAMETER, Op.CONSTANT, Op.TABLE)
_nodes: WeakValueDictionary[tuple, Node] = WeakValueDictionary()
_nodes_lock = threading.Lock()


def make(op: Op, args: tuple[Node, ...], shape: Shape, attribute: Attribute = None) -> Node:
    """The node as it is given, unchecked."""
    # repr tells 0.0 from -0.0 and lets NaN equal itself.
    key = (op, args, shape, repr(attribute) if op is Op.CONSTANT else attribute)
    with _nodes_lock:
        node = _nodes.get(key)
        if node is None:
            batched = any(arg.batched for arg in args) if args else op not in _UNBATCHED
            node = _nodes[key] = Node(op, args, shape, attribute, batched)
    return node


def leaf(op: Op, name: str | int, shape: Iterable[int]) -> Node:
    return make(op, (), squeezed(shape), name)


def walk(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    arguments: Callable[[Node], Iterable[Node]] | None = None,
) -> list[Node]:
    """The roots and all nodes below them, arguments first. A node that `stop` accepts is not opened."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                below = () if stop and stop(node) else arguments(node) if arguments else node.args
                stack.append((node, iter(below)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each of `nodes`, those among them that take it as an argument."""
    found: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in found:
        for arg in dict.fromkeys(node.args):
            if arg in found:
                found[arg].append(node)
    return found


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those nodes of a walk that depend on any of them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found
