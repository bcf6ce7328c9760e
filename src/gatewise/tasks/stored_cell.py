"""A user's own cell in a model file. Its traced graphs are stored, so loading needs and runs no code."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from gatewise.errors import InputError
from gatewise.graph.cell import Cell, Input, State, Traced
from gatewise.graph.parameters import Parameter, feature_shape
from gatewise.nn import Recurrent
from gatewise.runtime import stored_graph


def describe_cell(cell: Cell, network: nn.Module) -> dict[str, Any]:
    """The cell at each size at which `network` uses it."""
    if isinstance(cell, StoredCell):
        return dict(cell.description)
    graphs = {}
    for layer in network.modules():
        if isinstance(layer, Recurrent) and layer.cell is cell:
            for traced in layer.traced_layers():
                graphs[f"{traced.step.inputs[0].size} {layer.hidden_size}"] = {
                    "step": stored_graph.to_data(traced.step),
                    "parameters": [[spec.name, spec.shape] for spec in traced.parameters],
                    # A function is code, which a file never holds.
                    "initial": [None if callable(spec.init) else spec.init for spec in traced.parameters],
                    "states": traced.state_shapes,
                    "shown": traced.shown,
                }
    defaults = {name: spec.default for name, spec in cell.inputs.items()}
    return {
        "name": cell.__name__,
        "states": list(cell.states),
        "inputs": defaults,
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

        def agree(nodes: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> bool:
            return [node.shape for node in nodes] == [feature_shape(shape) for shape in shapes]

        if not (
            agree(step.parameters, [spec.shape for spec in parameters])
            and agree(step.states, states)
            and agree(step.outputs, [(step.outputs[0].size,), *shown.values()])
            and agree(step.inputs[:1], [(int(sizes.split()[0]),)])
            and [node.attr for node in step.inputs] == ["x", *self.inputs]
            and [node.attr for node in step.states] == list(self.states)
        ):
            raise ValueError(f"the shapes of the cell {self.__name__} do not match its graph")
        return Traced(self, step, parameters, states, shown)
