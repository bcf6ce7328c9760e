"""A recorded network as ONNX: a file for each of its methods, with every size of a batch left open."""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gatewise.export.onnx.writing import OPSET, to_onnx
from gatewise.graph import views
from gatewise.outputs import StrPath, check_output, write_atomically
from gatewise.runtime.model import Model, Port
from gatewise.tasks.inference.graph import Graph, Weights
from gatewise.tasks.inference.kernels import read_step
from gatewise.tasks.inference.operators import OPERATORS

log = logging.getLogger("gatewise")

_FAR = np.iinfo(np.int64).max


def _element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _Writer:
    """A value is its name in the file. An operation with no method here is ONNX's own, as it is."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._names = (f"/v{number}" for number in count())

    def add(self, op: str, *args: Any, **attributes: Any) -> str:
        """An argument that is no name is a constant."""
        inputs = [arg if isinstance(arg, str) else self.constant(np.asarray(arg)) for arg in args]
        self.nodes.append(helper.make_node(op, inputs, [name := next(self._names)], **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        self._arrays[name := next(self._names)] = array
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def name(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def vector(self, *sizes: Any) -> str:
        return self.add("Concat", *(self.add("Reshape", size, [1]) for size in sizes), axis=0)

    def size(self, x: str, axis: int) -> str:
        return self.add("Gather", self.add("Shape", x), axis)

    def gelu(self, x: str) -> str:
        twice = self.add("Add", self.add("Erf", self.add("Mul", x, np.float32(0.5**0.5))), np.float32(1))
        return self.add("Mul", self.add("Mul", x, np.float32(0.5)), twice)

    def linear(self, x: str, weight: str, bias: str | None) -> str:
        product = self.add("MatMul", x, self.add("Transpose", weight))
        return product if bias is None else self.add("Add", product, bias)

    def slice(self, x: str, start: str | None, stop: str | None, axis: int, step: int) -> str:
        first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
        return self.add("Slice", x, self.vector(start or first), self.vector(stop or last), [axis], [step])

    def bag_sum(self, table: str, members: str, starts: str) -> str:
        """A member's bag is the number of bags that have started by its place, less one."""
        places = self.add("Expand", 0, self.vector(self.add("Add", self.size(members, 0), 1)))
        ones = self.add("Expand", 1, self.add("Shape", starts))
        begun = self.add("CumSum", self.add("ScatterElements", places, starts, ones, reduction="add"), 0)
        bags = self.add("Unsqueeze", self.add("Sub", self.add("Slice", begun, [0], [-1]), 1), [1])
        rows = self.add("Gather", table, members)
        zeros = self.add("Expand", np.float32(0), self.vector(self.size(starts, 0), self.size(table, 1)))
        return self.add(
            "ScatterElements", zeros, self.add("Expand", bags, self.add("Shape", rows)), rows, reduction="add"
        )

    def reversed(self, x: str, lengths: str | None) -> str:
        if lengths is None:
            return self.slice(x, None, None, 0, -1)
        return self.add("ReverseSequence", x, self.add("Max", lengths, 1), batch_axis=1, time_axis=0)

    def inlined(self, model: Model, inputs: list[str]) -> list[str]:
        """The outputs of a streamable network that is given `inputs`, states included."""
        graph = to_onnx(model).graph
        _add_prefix(graph, next(self._names) + "/")
        for value, declared in zip(inputs, graph.input, strict=True):
            sizes = [dim.dim_value or 0 for dim in declared.type.tensor_type.shape.dim]
            self.name(self.add("Reshape", value, sizes), declared.name)
        self.nodes += graph.node
        self.initializers += graph.initializer
        return [each.name for each in graph.output]

    def recurrence(
        self, lengths: str | None, *args: Any, step: str, directions: int, with_states: bool
    ) -> list[str]:
        """Each direction runs forwards over the padding too, which changes nothing before a row's end.

        So a final state is picked from the states at all steps, which are only made `with_states`.
        """
        cell = read_step(step)
        states, inputs, parameters = len(cell.states), len(cell.inputs), len(cell.parameters)
        initial, sequences, given = args[:states], args[states : states + inputs], args[states + inputs :]
        picks = lengths is not None and with_states
        shown = [views.reshape(node, [node.size]) for node in (*cell.outputs, *cell.updates * picks)]
        cell = replace(cell, outputs=(views.squeeze(views.concat(shown)),) if picks else cell.outputs)
        ports = tuple(Port(f"input_{at}", (node.size,)) for at, node in enumerate(cell.inputs))
        steps, rows, ends = (
            self.size(sequences[0], 0),
            self.size(sequences[0], 1),
            np.cumsum([n.size for n in shown]),
        )
        outputs, finals = [], []
        for way in range(directions):
            own = zip(cell.parameters, given[way * parameters :], strict=False)
            weights = {node.name: self._arrays[name].view() for node, name in own}
            starts = [
                self.add("Expand", np.float32(value), self.vector(rows, node.size))
                if state is None
                else self.add("Reshape", self.add("Gather", state, way), [-1, node.size])
                for state, node, value in zip(initial, cell.states, cell.initial, strict=True)
            ]
            read = [self.reversed(x, lengths) if way else x for x in sequences]
            model = Model(cell, weights, ports, (Port("output", (int(ends[-1]),)),))
            y, *last = self.inlined(model, read + starts)
            if picks:
                last = [
                    self._after(
                        self.add(
                            "Concat",
                            self.add("Unsqueeze", start, [0]),
                            self.add("Slice", y, [low], [high], [2]),
                            axis=0,
                        ),
                        lengths,
                    )
                    for start, low, high in zip(starts, ends[:-1], ends[1:], strict=True)
                ]
                y = self.add("Slice", y, [0], ends[:1], [2])
            outputs.append(self.reversed(y, lengths) if way else y)
            finals.append(
                [self.add("Reshape", s, [1, -1, n.size]) for s, n in zip(last, cell.states, strict=True)]
            )
        y = self.add("Concat", *outputs, axis=2)
        if lengths is not None:
            is_real = self.add("Less", self.add("Unsqueeze", self.add("Range", 0, steps, 1), [1]), lengths)
            y = self.add("Where", self.add("Unsqueeze", is_real, [2]), y, np.float32(0))
        return [y, *(self.add("Concat", *both, axis=0) for both in zip(*finals, strict=True))]

    def _after(self, states: str, lengths: Any) -> str:
        """Of (steps + 1, rows, size), each row's state after as many steps as `lengths` says."""
        by_row = self.add("Transpose", states, perm=[1, 0, 2])
        return self.add("GatherND", by_row, self.add("Unsqueeze", lengths, [1]), batch_dims=1)

    def forms(self) -> dict[str, Callable[..., Any]]:
        add = self.add
        return {
            "Constant": lambda **attributes: self.constant(OPERATORS["Constant"](**attributes)),
            "Cast": lambda x, to: add("Cast", x, to=_element_type(to)),
            "FloorDiv": lambda a, b: add("Div", add("Sub", a, add("Mod", a, b)), b),
            "Gelu": self.gelu,
            "ReduceSum": lambda x, axes, keepdims: add("ReduceSum", x, axes, keepdims=keepdims),
            "CumSum": lambda x, axis: add("CumSum", x, axis),
            "Size": self.size,
            "Reshape": lambda x, *sizes: add("Reshape", x, self.vector(*sizes), allowzero=1),
            "Expand": lambda x, *sizes: add("Expand", x, self.vector(*sizes)) if sizes else x,
            "Unsqueeze": lambda x, axis: add("Unsqueeze", x, [axis]),
            "Slice": self.slice,
            "Linear": self.linear,
            "BagSum": self.bag_sum,
            "Recurrence": self.recurrence,
            "Item": lambda results, number: results[number],
        }


def graph_to_onnx(graph: Graph, weights: Weights, name: str) -> onnx.ModelProto:
    writer, values = _Writer(), dict[int, Any]({port.place: port.name for port in graph.inputs})
    forms = writer.forms()
    with_states = {
        args[0] for op, args, attributes in graph.operations if op == "Item" and attributes["number"]
    }
    for place, (op, args, attributes) in enumerate(graph.operations):
        given = [None if at is None else values[at] for at in args]
        if op == "Weight":
            values[place] = writer.constant(weights[attributes["name"]])
        elif op == "Recurrence":
            values[place] = forms[op](*given, **attributes, with_states=place in with_states)
        elif op != "Input":
            values[place] = (
                forms[op](*given, **attributes) if op in forms else writer.add(op, *given, **attributes)
            )
    taken = {port.name for port in graph.inputs}
    ends = [port._replace(name=f"next_{port.name}") if port.name in taken else port for port in graph.outputs]
    for port in ends:
        writer.name(values[port.place], port.name)
    inputs, outputs = (
        [
            helper.make_tensor_value_info(
                port.name,
                _element_type(port.dtype),
                [f"{port.name}_{axis}" if size is None else size for axis, size in enumerate(port.shape)],
            )
            for port in side
        ]
        for side in (graph.inputs, ends)
    )
    # A layer has its own arrangement of its weights, and its final states may go unused.
    used, nodes = {port.name for port in ends}, []
    for node in reversed(writer.nodes):
        if not used.isdisjoint(node.output):
            nodes.append(node)
            used |= _names_read(node)
    return helper.make_model_gen_version(
        helper.make_graph(
            nodes[::-1], name, inputs, outputs, [own for own in writer.initializers if own.name in used]
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="gatewise",
    )


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """`onnx.compose` misses the names that a Scan's body reads from outside."""
    for each in (*graph.input, *graph.output, *graph.initializer):
        each.name = prefix + each.name
    for node in graph.node:
        node.name = prefix + node.name
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            _add_prefix(attribute.g, prefix)


def _names_read(node: onnx.NodeProto) -> set[str]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(node.input).union(*map(_names_read, inner))


def write_graphs(graphs: dict[str, Graph], weights: Weights, path: StrPath, inputs: list[Path]) -> list[Path]:
    """The first method goes to `path`, and each other one beside it, as NAME.METHOD.onnx."""
    first = Path(path)
    paths = [first, *(first.with_suffix(f".{method}{first.suffix}") for method in list(graphs)[1:])]
    for own in paths:
        check_output(own, inputs)
    for own, (method, graph) in zip(paths, graphs.items(), strict=True):
        write_atomically(own, graph_to_onnx(graph, weights, method).SerializeToString())
    if paths[1:]:
        log.info("the methods that decoding calls are in %s", ", ".join(map(str, paths[1:])))
    return paths
