"""What a front end collects while it reads a network: weights, where each node came from, and obstacles."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.runtime.model import Model, UnsupportedError

# What a network's own operations raise when they are given the wrong shapes or arguments.
FAILURES = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, AssertionError, ArithmeticError)
_MOST_LISTED = 20
Reading = TypeVar("Reading")


class ObstacleError(UnsupportedError):
    """All that keeps one reading of a network from being streamed.

    `progress` says how far that reading came.
    """

    def __init__(self, obstacles: Iterable[tuple[str, str]], progress: int) -> None:
        by_reason: dict[str, list[str]] = {}
        self.obstacles = list(dict.fromkeys(obstacles))
        for where, reason in self.obstacles:
            by_reason.setdefault(reason, []).append(where)
        lines = [
            f"{', '.join(own[:3])}{f' and {len(own) - 3} more' * (len(own) > 3)}: {reason}"
            for reason, own in by_reason.items()
        ]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
        separator = " " if len(lines) == 1 else "\n- "
        super().__init__(f"cannot stream{':' * (len(lines) > 1)}{separator}{separator.join(lines)}")
        self.progress, self.lines = progress, lines


def unused_name(name: str, taken: Iterable[str]) -> str:
    known = set(taken)
    return next(own for own in (name if n == 1 else f"{name}.{n}" for n in count(1)) if own not in known)


class Assembly:
    def __init__(self, weights: dict[str, np.ndarray] | None = None) -> None:
        """`weights` may be shared by several readings, so that each is copied once."""
        self.weights = {} if weights is None else weights
        # For messages: the operation that made each node. For the names of states: the module.
        self.origins: dict[Node, tuple[str, str]] = {}
        self.obstacles: list[tuple[str, str]] = []
        # Slices that reach past the end of an axis: the node, the axis and the operation.
        self.clamped: list[tuple[Node, int, str]] = []
        # Each recurrent layer's states, before and after.
        self.links: list[tuple[Node, Node]] = []
        # If a caller wants them: ONNX's loops, by their first outputs' names.
        self.loops: dict[str, Any] | None = None
        # Whether the source rounds in ways that a stream does not.
        self.is_approximate = False

    def keep(self, name: str, values: np.ndarray) -> str:
        """Store a copy of `values`, under `name` if that is free. Tied weights are stored once."""
        values = np.asarray(values, np.float32)
        for known, other in self.weights.items():
            # Small vectors are often equal by chance, and the graph should not depend on chance.
            may_be_tied = (
                known == name or known.rpartition(".")[0] == name or (values.ndim > 1 and values.size > 64)
            )
            if (
                may_be_tied
                and other.shape == values.shape
                and np.array_equal(other.flat[:8], values.flat[:8], True)
                and np.array_equal(other, values, True)
            ):
                return known
        name = unused_name(name, self.weights)
        self.weights[name] = np.array(values, order="C")
        return name

    def value(self, parameter: Node) -> np.ndarray:
        return self.weights[parameter.name].reshape(parameter.shape)

    def parameter(self, name: str, values: np.ndarray) -> Node:
        if not values.size:
            return views.constant(0, values.shape)
        return views.reshape(leaf(Op.PARAMETER, self.keep(name, values), values.shape), values.shape)

    def constant(self, name: str, values: np.ndarray) -> Node:
        """As `parameter`, for values that may be the same for every frame or row."""
        return build.compact(values, lambda core: self.parameter(name, core))

    def note(self, nodes: Iterable[Node], operation: str, module: str = "") -> None:
        for node in walk(nodes, stop=self.origins.__contains__):
            self.origins.setdefault(node, (operation, module))

    def is_state(self, node: Node) -> bool:
        """Whether `node` only rearranges what recurrent layers hand back as their states."""
        finals = {own for _, after in self.links for own in sources(after)}
        return bool(parts := sources(node)) and parts <= finals


def sources(node: Node) -> set[Node]:
    """The nodes whose elements `node` rearranges."""
    moves = (Op.VIEW, Op.COPY, Op.CONCAT)
    return {
        own for own in walk([node], stop=lambda n: n.op not in moves) if own.op not in moves and own.batched
    }


def furthest(failures: Sequence[ObstacleError]) -> ObstacleError:
    return max(failures, key=lambda failure: failure.progress)


def first_that_streams(attempt: Callable[[Reading], Model], readings: Iterable[Reading]) -> Model:
    """If none does, raises the obstacles of the one that came furthest."""
    failures = []
    for reading in readings:
        try:
            return attempt(reading)
        except ObstacleError as failure:
            failures.append(failure)
    raise furthest(failures)
