"""Write a lowered step's nodes as ONNX nodes.

A value has its leading axes (time and batch, or inside a Scan the batch alone) and then its node's shape. A
constant has no leading axes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gatewise.graph import views
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import ELEMENTWISE, Op
from gatewise.graph.strides import Strided, as_slicing
from gatewise.runtime.model import Model

_RENAMED = {Op.MAXIMUM: "Max", Op.LESS_EQUAL: "LessOrEqual", Op.COPY: "Identity", Op.DETACH: "Identity"}
_COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)


def declared(name: str, shape: Sequence[int | str], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


class Expressions:
    """The nodes of one graph. A body shares `initializers` and `numbers` with the graph around it."""

    def __init__(self, model: Model, numbers: Iterator[int], initializers: list, leading: int) -> None:
        self.model, self.numbers, self.initializers, self.leading = model, numbers, initializers, leading
        self.nodes: list[onnx.NodeProto] = []
        self.names: dict[Node, str] = {}
        # A value that has the leading axes.
        self.like = ""
        self._matrices: dict[tuple, str] = {}

    def fresh(self) -> str:
        return f"/{next(self.numbers)}"

    def add(self, op: str, *inputs: str | Sequence[int], outputs: Sequence[str] = (), **settings: Any) -> str:
        """Returns the first output. Lists among the `inputs` become constants."""
        names = [
            name if isinstance(name, str) else self.constant(np.array(name, np.int64)) for name in inputs
        ]
        results = list(outputs) or [self.fresh()]
        self.nodes.append(helper.make_node(op, names, results, name=f"{op}{next(self.numbers)}", **settings))
        return results[0]

    def constant(self, array: np.ndarray) -> str:
        self.initializers.append(numpy_helper.from_array(np.array(array, order="C"), self.fresh()))
        return self.initializers[-1].name

    def evaluated(self, node: Node) -> np.ndarray:
        return self.model.values([node])[0]

    def reshaped(self, name: str, old: Sequence[int], new: Sequence[int], leading: int | None = None) -> str:
        kept = [0] * (self.leading if leading is None else leading)
        return name if tuple(old) == tuple(new) else self.add("Reshape", name, [*kept, *new])

    def value(self, node: Node) -> str:
        for below in walk([node], stop=lambda below: below in self.names or not below.batched):
            if below not in self.names and below.batched:
                self.names[below] = RULES[below.op](self, below)
        if node not in self.names:
            self.names[node] = self.constant(self.evaluated(node))
        return self.names[node]

    def batched(self, node: Node) -> str:
        """With the leading axes, even if it is a constant."""
        if node.batched:
            return self.value(node)
        shape = self.add("Concat", self.add("Shape", self.like, end=self.leading), node.shape, axis=0)
        return self.add("Expand", self.value(node), shape)

    def compact(self, node: Node) -> str:
        """An operand that ONNX may broadcast by itself."""
        if node in self.names:
            return self.names[node]
        shape = tuple(size if axis in views.varying_axes(node) else 1 for axis, size in enumerate(node.shape))
        return self.value(
            views.view(node, Strided.of(zip(shape, Strided.dense(node.shape).strides, strict=True)))
        )

    def matrix(self, node: Node) -> str:
        """A product's weights as (groups, depth, width), or without the first axis for one group."""
        (_, groups, depth, width, transposed), key = node.product, (node.args[1], node.product[1:])
        if key not in self._matrices:
            values = self.evaluated(node.args[1]).reshape(groups, *(depth, width)[:: -1 if transposed else 1])
            values = values.mT if transposed else values
            self._matrices[key] = self.constant(values if groups > 1 else values[0])
        return self._matrices[key]


def _elementwise(graph: Expressions, node: Node) -> str:
    operands = [graph.value(arg) if node.op is Op.COPY else graph.compact(arg) for arg in node.args]
    if node.op is Op.WHERE:
        operands[0] = graph.add("Cast", operands[0], to=TensorProto.BOOL)
    result = graph.add(_RENAMED.get(node.op, node.op.capitalize()), *operands)
    return graph.add("Cast", result, to=TensorProto.FLOAT) if node.op in _COMPARISONS else result


def _view(graph: Expressions, node: Node) -> str:
    base, strided, lead = node.base, node.strided, graph.leading
    if strided.is_reshape_of(base.size):
        return graph.reshaped(graph.value(base), base.shape, node.shape)
    if (slicing := as_slicing(strided, base.size)) is None:
        flat = graph.reshaped(graph.value(base), base.shape, [base.size])
        return graph.add("Gather", flat, graph.constant(strided.positions()), axis=lead)
    name, bounds = graph.reshaped(graph.value(base), base.shape, slicing.shape), slicing.slices
    if any(own.stop - own.start < size for own, size in zip(bounds, slicing.shape, strict=True)):
        name = graph.add(
            "Slice",
            name,
            [own.start for own in bounds],
            [own.stop for own in bounds],
            range(lead, lead + len(bounds)),
        )
    if list(slicing.order) != sorted(slicing.order):
        name = graph.add("Transpose", name, perm=[*range(lead), *(lead + axis for axis in slicing.order)])
    name = graph.add("Reshape", name, [0] * lead + list(slicing.sizes))
    return name if slicing.sizes == node.shape else graph.add("Expand", name, node.shape)


def _product(graph: Expressions, node: Node) -> str:
    (x, _, *addend), (rows, groups, depth, width, _) = node.args, node.product
    shape = [*[rows] * (rows > 1), *[groups, 1] * (groups > 1)]
    result = graph.add("MatMul", graph.reshaped(graph.value(x), x.shape, [*shape, depth]), graph.matrix(node))
    result = graph.reshaped(result, [*shape, width], node.shape)
    return graph.add("Add", result, graph.value(addend[0])) if addend else result


def _gather(graph: Expressions, node: Node) -> str:
    table, index = node.args
    if not index.batched:
        return graph.add(
            "Gather",
            graph.value(table),
            graph.constant(graph.evaluated(index).astype(np.int64)),
            axis=graph.leading,
        )
    chosen = graph.add("Cast", graph.value(index), to=TensorProto.INT64)
    if not table.batched:
        return graph.add("Gather", graph.value(table), chosen)
    rest = table.size // table.shape[0]
    spread = graph.add("Expand", graph.reshaped(chosen, index.shape, [index.size, 1]), [index.size, rest])
    taken = graph.add(
        "GatherElements",
        graph.reshaped(graph.value(table), table.shape, [table.shape[0], rest]),
        spread,
        axis=graph.leading,
    )
    return graph.reshaped(taken, [index.size, rest], node.shape)


def _axes(graph: Expressions, node: Node) -> list[int]:
    return [graph.leading + axis for axis in node.axes]


RULES: dict[Op, Callable[[Expressions, Node], str]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    Op.VIEW: _view,
    Op.PRODUCT: _product,
    Op.GATHER: _gather,
    Op.SUM: lambda graph, node: graph.add(
        "ReduceSum", graph.value(node.args[0]), _axes(graph, node), keepdims=0
    ),
    Op.MAX: lambda graph, node: graph.add(
        "ReduceMax", graph.value(node.args[0]), axes=_axes(graph, node), keepdims=0
    ),
    Op.CUMSUM: lambda graph, node: graph.add(
        "CumSum", graph.value(node.args[0]), graph.constant(np.array(graph.leading))
    ),
    Op.CONCAT: lambda graph, node: graph.add(
        "Concat", *map(graph.batched, node.args), axis=_axes(graph, node)[0]
    ),
    Op.CUSTOM_GRADIENT: lambda graph, node: graph.batched(node.args[0]),
}
