"""How features and decoding call a network: with NumPy arrays, whatever runs it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from gatewise.outputs import StrPath
from gatewise.runtime.modelfile import interpreting
from gatewise.tasks.inference.graph import Graph, Weights
from gatewise.tasks.inference.parallel import Item, Result, in_parallel


class Runner(Protocol):
    def __call__(self, method: str, *arguments: Any) -> Any:
        """What the network's `method` returns: an array, or a plain tuple of several."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`function` of each item, in order. The calls may run at the same time."""


@dataclass(frozen=True)
class GraphRunner:
    """A recorded network. `path` is the file that it came from, which is to blame if it does not run."""

    graphs: Mapping[str, Graph]
    weights: Weights
    path: StrPath | None = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        with nullcontext() if self.path is None else interpreting(self.path):
            return self.graphs[method].run(self.weights, arguments)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return in_parallel(function, items)
