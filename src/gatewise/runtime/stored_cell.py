"""A user's own cell in a model file. Its traced graphs are stored, so loading needs and runs no code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gatewise.errors import InputError
from gatewise.graph.cell import DISTRIBUTIONS, Cell, Distribution, Input, State, Traced
from gatewise.graph.ops import Op
from gatewise.graph.parameters import Parameter
from gatewise.graph.strides import squeezed
from gatewise.runtime import stored_graph


def describe_cell(cell: Cell, uses: Iterable[tuple[Traced, int]]) -> dict[str, Any]:
    """The cell at each of its `uses`: a trace, and the hidden size that it was made for."""
    if isinstance(cell, StoredCell):
        return dict(cell.description)
    graphs = {
        f"{traced.step.inputs[0].size} {hidden_size}": {
            "step": traced.step.to_data(),
            "parameters": [[spec.name, spec.shape] for spec in traced.parameters],
            # A function is code, which a file never holds.
            "initial": [None if callable(spec.init) else spec.init for spec in traced.parameters],
            "states": traced.state_shapes,
            "shown": traced.shown,
            "draws": {name: [own.method, own.args] for name, own in traced.draws.items()},
        }
        for traced, hidden_size in uses
    }
    return {
        "name": cell.__name__,
        "states": list(cell.states),
        "inputs": {name: spec.default for name, spec in cell.inputs.items()},
        "gates": [cell.keep, cell.write],
        "graphs": graphs,
    }


class StoredCell(Cell):
    """Serves the sizes that were stored. It can be trained afresh if the file has its initial values."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.__name__ = self.__qualname__ = str(description["name"])
        self.states = dict.fromkeys(description["states"], State())
        self.inputs = {name: Input(default=default) for name, default in description["inputs"].items()}
        self.keep, self.write = description.get("gates", (None, None))
        self.description = description
        self.options = {}
        self._traced = {sizes: self._checked(sizes, graph) for sizes, graph in description["graphs"].items()}

    def __reduce__(self) -> Any:
        return StoredCell, (self.description,)

    def require_initial_values(self) -> None:
        if any(None in graph.get("initial", [None]) for graph in self.description["graphs"].values()):
            raise InputError(
                f"the model's file lacks the initial values of the cell {self.__name__}, and fit trains "
                "afresh; give the cell again with cell="
            )

    def trace(self, input_size: int, hidden_size: int, *_: Any, **__: Any) -> Traced:
        if (traced := self._traced.get(f"{input_size} {hidden_size}")) is None:
            raise ValueError(
                f"the file has the cell {self.__name__} only at its trained sizes; give cell= again"
            )
        return traced

    def _checked(self, sizes: str, graph: Mapping[str, Any]) -> Traced:
        """Kernels trust these shapes to be those of the step."""
        step = stored_graph.from_data(graph["step"])
        initial = graph.get("initial", [None] * len(graph["parameters"]))
        parameters = tuple(
            Parameter(name, tuple(shape), tuple(init) if isinstance(init, list) else init or 0.0, 0)
            for (name, shape), init in zip(graph["parameters"], initial, strict=True)
        )
        states = tuple(map(tuple, graph["states"]))
        shown = {name: tuple(shape) for name, shape in graph["shown"].items()}
        draws = {
            name: Distribution(method, tuple(args)) for name, (method, args) in graph.get("draws", {}).items()
        }

        def agree(nodes: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> bool:
            return [node.shape for node in nodes] == [squeezed(shape) for shape in shapes]

        if not (
            agree(step.parameters, [spec.shape for spec in parameters])
            and agree(step.states, states)
            and agree(step.outputs, [(step.outputs[0].size,), *shown.values()])
            and agree(step.inputs[:1], [(int(sizes.split()[0]),)])
            and [node.name for node in step.inputs] == ["x", *self.inputs, *draws]
            and all((node.op is Op.FLAG) == (node.name in draws) for node in step.inputs)
            and all(own.method in DISTRIBUTIONS for own in draws.values())
            and [node.name for node in step.states] == list(self.states)
        ):
            raise ValueError(f"the shapes of the cell {self.__name__} do not match its graph")
        return Traced(self, step, parameters, states, shown, draws)
