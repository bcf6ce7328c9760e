"""One method of a network as a list of operations on whole batches, whose sizes may differ from call to
call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gatewise.tasks.inference.operators import OPERATORS

Weights = Mapping[str, np.ndarray]


class Operation(NamedTuple):
    """`op` is "Input", "Weight" or a key of `OPERATORS`. An argument is the place of an earlier operation."""

    op: str
    args: tuple[int | None, ...]
    attributes: dict[str, Any]


class Port(NamedTuple):
    """An input or an output, and its operation's place. A size that varies is None."""

    name: str
    place: int
    dtype: str
    shape: tuple[int | None, ...]


def named_arrays(names: Sequence[str], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The arrays among `values`. Those of a named tuple go by their fields, and those of a list by number."""
    for name, value in zip(names, values, strict=False):
        if isinstance(value, tuple | list):
            numbered = [f"{name}_{number}" for number in range(len(value))]
            yield from named_arrays(getattr(value, "_fields", numbered), value)
        elif value is not None:
            yield name, value


@dataclass(frozen=True)
class Graph:
    """`parameters` are the method's own; `is_single` says that it returns one array and not a tuple."""

    operations: tuple[Operation, ...]
    parameters: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_single: bool

    def run(self, weights: Weights, arguments: Sequence[Any]) -> Any:
        given = dict(named_arrays(self.parameters, arguments))
        values: list[Any] = [None] * len(self.operations)
        for port in self.inputs:
            values[port.place] = np.asarray(given[port.name], port.dtype)
        # torch gives infinities and NaN without a warning, and networks rely on that.
        with np.errstate(all="ignore"):
            for place, (op, args, attributes) in enumerate(self.operations):
                if op == "Weight":
                    values[place] = weights[attributes["name"]]
                elif op != "Input":
                    values[place] = OPERATORS[op](
                        *[None if at is None else values[at] for at in args], **attributes
                    )
                for finished in self._last_used[place]:
                    values[finished] = None
        results = tuple(values[port.place] for port in self.outputs)
        return results[0] if self.is_single else results

    @cached_property
    def _last_used(self) -> list[list[int]]:
        """For each operation, the values that nothing needs after it."""
        last = {at: place for place, own in enumerate(self.operations) for at in own.args if at is not None}
        found: list[list[int]] = [[] for _ in self.operations]
        for at in last.keys() - {port.place for port in self.outputs}:
            found[last[at]].append(at)
        return found

    def description(self) -> dict[str, Any]:
        """As JSON."""
        return {
            "operations": [[op, list(args), attributes] for op, args, attributes in self.operations],
            "parameters": list(self.parameters),
            "inputs": [[*port[:3], list(port.shape)] for port in self.inputs],
            "outputs": [[*port[:3], list(port.shape)] for port in self.outputs],
            "is_single": self.is_single,
        }

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "Graph":
        operations = tuple(
            Operation(op, tuple(args), dict(own)) for op, args, own in description["operations"]
        )
        for place, (op, args, _) in enumerate(operations):
            if op not in OPERATORS and op not in ("Input", "Weight"):
                raise ValueError(f"its network has the unknown operation {op!r}")
            if not all(at is None or 0 <= at < place for at in args):
                raise ValueError("an operation of its network reads a value that is not there yet")
        inputs, outputs = (
            tuple(Port(name, place, dtype, tuple(shape)) for name, place, dtype, shape in description[side])
            for side in ("inputs", "outputs")
        )
        return cls(operations, tuple(description["parameters"]), inputs, outputs, description["is_single"])
