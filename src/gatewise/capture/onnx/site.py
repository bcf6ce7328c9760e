"""One ONNX node as its rule sees it."""

from typing import Any

import numpy as np
import onnx

from gatewise.capture.assembly import Assembly
from gatewise.capture.onnx import files
from gatewise.graph.library.rearranging import rearranged
from gatewise.graph.node import Node
from gatewise.graph.symbol import Kind, Symbol
from gatewise.runtime.model import UnsupportedError

# A value is a constant, or depends on the inputs, or is an optional input that was left out.
Value = np.ndarray | Symbol | None


def kind_of(dtype: np.dtype) -> Kind:
    return Kind.BOOL if dtype.kind == "b" else Kind.INTEGER if "int" in dtype.name else Kind.FLOAT


def as_symbol(assembly: Assembly, name: str, value: np.ndarray | Symbol) -> Symbol:
    if isinstance(value, Symbol):
        return value
    kind = kind_of(value.dtype)
    if value.dtype.kind in "OSUc":
        raise UnsupportedError("a stream has no strings or complex numbers")
    assembly.is_approximate |= kind is Kind.FLOAT and value.dtype.itemsize < 4
    # A vector of weights may be all zeros by chance.
    is_weight = value.ndim == 1 and value.size > 1 and any(value.strides) and kind is Kind.FLOAT
    store = assembly.parameter if is_weight else assembly.constant
    return Symbol(store(name, value.astype(np.float32, copy=False)), kind=kind)


class Site:
    """`has_trial_axes` says that the graph runs on several frames or rows, which stand for any number."""

    def __init__(
        self, assembly: Assembly, node: onnx.NodeProto, inputs: list[Any], version: int, has_trial_axes: bool
    ) -> None:
        self.assembly, self.proto, self.inputs, self.version = assembly, node, inputs, version
        self.settings, self.has_trial_axes = files.attributes(node), has_trial_axes
        self.label = f"{files.operator(node)} {node.name or ', '.join(node.output)!r}"
        self.name = (node.name or node.output[0]).strip("/").replace("/", ".")

    def as_operator(self, op: str, inputs: list[Any], settings: dict[str, Any]) -> "Site":
        """A part of this node's work, which one of ONNX's own operators does."""
        node = onnx.helper.make_node(
            op, self.proto.input[: len(inputs)], self.proto.output, self.proto.name, **settings
        )
        return Site(self.assembly, node, inputs, self.version, self.has_trial_axes)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def __getitem__(self, index: int) -> Symbol:
        return as_symbol(self.assembly, self.proto.input[index], self.inputs[index])

    @property
    def symbols(self) -> list[Symbol]:
        return [self[index] for index in range(len(self.inputs)) if self.has(index)]

    def node(self, index: int) -> Node:
        return self[index].node

    def constant(self, index: int) -> np.ndarray:
        if isinstance(self.inputs[index], Symbol):
            raise UnsupportedError(f"its input {self.proto.input[index]!r} has to be a constant")
        return self.inputs[index]

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What newer versions of ONNX take as an input, and older ones as an attribute."""
        return self.constant(index).tolist() if self.has(index) else self.settings.get(name, default)

    def evaluate(self, inputs: list[Any]) -> list[np.ndarray]:
        return files.evaluate(self.proto, inputs, self.version)

    def moved(self, *data: int) -> list[Symbol]:
        """For an operator that only moves the elements of these inputs, by ONNX's own implementation."""
        others = {at: self.constant(at) for at in range(len(self.inputs)) if at not in data}

        def on_labels(*labels: np.ndarray) -> list[np.ndarray]:
            given = others | {at: own.astype(np.float64) for at, own in zip(data, labels, strict=True)}
            return self.evaluate([given[at] for at in range(len(given))])

        return [
            Symbol(node, kind=self[data[0]].kind)
            for node in rearranged(on_labels, [self.node(at) for at in data])
        ]
