"""Open an ONNX file, and evaluate the parts of its graph that are constant."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx.reference import ReferenceEvaluator

from gatewise.errors import ModelFileError
from gatewise.outputs import StrPath
from gatewise.runtime.model import UnsupportedError

# In a model's metadata, followed by an input's name: JSON for one row's value at the start, or by default.
START_KEY = "gatewise.start."
MAX_FILE_BYTES = 2 << 30
MAX_ELEMENTS = 1 << 28

_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min"),
    *("Equal", "Less", "Greater", "Where", "And"),
}
# These are evaluated on constants, since what they make is no larger than `_result_size` says.
FOLDED = {
    *_ARITHMETIC,
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze", "GatherElements", "ScatterND", "ScatterElements", "Trilu", "Range"),
    *(
        "Constant",
        "ConstantOfShape",
        "Cast",
        "CastLike",
        "Shape",
        "Size",
        "DequantizeLinear",
        "QuantizeLinear",
    ),
    *("Not", "Neg", "Abs", "Floor", "Ceil", "Clip", "Sqrt", "Exp", "Log", "Reciprocal", "Sigmoid", "Tanh"),
    *("Softplus", "Or", "LessOrEqual", "GreaterOrEqual", "CumSum", "NonZero", "EyeLike"),
    *("HannWindow", "HammingWindow", "BlackmanWindow"),
    *("ReduceL2", "ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"),
}


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from _tensors(attribute.g) if attribute.HasField("g") else [attribute.t]


def _read_external(tensor: onnx.TensorProto, path: Path) -> None:
    """ONNX's own reader refuses a symbolic link, which is how a model hub's cache holds every file."""
    info = ExternalDataInfo(tensor)
    if PureWindowsPath(info.location).anchor or ".." in PureWindowsPath(info.location).parts:
        raise ModelFileError(f"{path} names weights outside its own folder: {info.location}")
    beside = [folder / info.location for folder in (path.parent, path.resolve().parent)]
    if (found := next((own for own in beside if own.is_file()), None)) is None:
        raise ModelFileError(f"{path} keeps its weights in {info.location}, which is not beside it")
    rest = found.stat().st_size - (info.offset or 0)
    if (info.length or 0) > rest or (info.length or rest) > MAX_FILE_BYTES:
        raise ModelFileError(f"{found} is truncated, or holds a tensor of over {MAX_FILE_BYTES >> 30} GiB")
    with found.open("rb") as file:
        file.seek(info.offset or 0)
        tensor.raw_data = file.read(info.length or rest)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _sort_nodes(graph: onnx.GraphProto) -> set[str]:
    """ONNX Runtime takes nodes in any order, and its tools write them so. Returns the names that are read."""
    nodes = list(graph.node)
    # protobuf gives bytes for a name that is not UTF-8.
    if not all(
        node.output and {type(n) for n in (node.name, *node.input, *node.output)} == {str} for node in nodes
    ):
        raise DecodeError("a node has no output, or a name that is not text")
    reads = [
        {*node.input}.union(*(_sort_nodes(own.g) for own in node.attribute if own.HasField("g")))
        for node in nodes
    ]
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sources = {at: sorted(makers[name] for name in own if name in makers) for at, own in enumerate(reads)}
    if any(own and own[-1] > at for at, own in sources.items()):
        place = {id(nodes[at]): rank for rank, at in enumerate(TopologicalSorter(sources).static_order())}
        graph.node.sort(key=lambda node: place[id(node)])
    return {output.name for output in graph.output}.union(*reads) - makers.keys()


def load(path: StrPath) -> tuple[onnx.ModelProto, bool]:
    """The model, and whether some of its weights came from other files."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ModelFileError(f"{path} is larger than ONNX's limit of {MAX_FILE_BYTES >> 30} GiB")
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise DecodeError("it has no graph")
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        _sort_nodes(model.graph)
        external = list(filter(uses_external_data, _tensors(model.graph)))
        for tensor in external:
            _read_external(tensor, Path(path))
        return model, bool(external)
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror or error}") from error
    except (DecodeError, CycleError, onnx.checker.ValidationError) as error:
        raise ModelFileError(f"{path} is truncated, or is not an ONNX model: {error}") from error


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def operator(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)


def _result_size(node: onnx.NodeProto, inputs: Sequence[Any]) -> float:
    """A bound on what an operator makes, so that a small file cannot ask for all memory."""
    sizes = [float(value.size) for value in inputs if value is not None]
    match node.op_type:
        case "ConstantOfShape" | "HannWindow" | "HammingWindow" | "BlackmanWindow":
            return np.prod(inputs[0], dtype=float)
        case "Expand":
            return np.prod(np.broadcast_shapes(inputs[0].shape, tuple(inputs[1])), dtype=float)
        case "Range":
            return (float(inputs[1]) - float(inputs[0])) / float(inputs[2])
        case "Tile":
            return sizes[0] * np.prod(inputs[1], dtype=float)
        case "Gather":
            return sizes[0] * sizes[1] / max(1, inputs[0].shape[attributes(node).get("axis", 0)])
        case "Pad":
            pads = np.abs(inputs[1] if len(inputs) > 1 else attributes(node)["pads"]).reshape(2, -1)
            return np.prod(
                np.add(inputs[0].shape, pads.sum(0) if pads.shape[1] == inputs[0].ndim else pads.sum()),
                dtype=float,
            )
        case op if op in _ARITHMETIC:
            return np.prod(np.broadcast_shapes(*(value.shape for value in inputs)), dtype=float)
    return sum(sizes)


def evaluate(node: onnx.NodeProto, inputs: Sequence[np.ndarray | None], version: int) -> list[np.ndarray]:
    """One operator on arrays, by ONNX's own reference implementation."""
    original = node
    if _result_size(node, inputs) > MAX_ELEMENTS:
        raise UnsupportedError(
            f"a {node.op_type} node makes more than the limit of {MAX_ELEMENTS:,} elements"
        )
    if node.op_type == "Unsqueeze" and version < 13:
        # The reference inserts the axes one by one, which is right only if they are sorted.
        return [np.expand_dims(inputs[0], tuple(attributes(node)["axes"]))]  # type: ignore[arg-type]
    # One name may stand for two arguments, which differ once they are labels.
    node = helper.make_node(
        node.op_type, [name and f"in{at}" for at, name in enumerate(node.input)], node.output
    )
    node.attribute.extend(original.attribute)
    feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    taken, given = ([onnx.ValueInfoProto(name=n) for n in names if n] for names in (feeds, node.output))
    graph = helper.make_graph([node], "node", taken, given)
    results = ReferenceEvaluator(graph, opsets={"": version}).run(None, feeds)
    return [np.asarray(result) for result in results]


def initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


class Scope:
    """A graph or subgraph, with those of its values that do not depend on the model's inputs."""

    def __init__(
        self, graph: onnx.GraphProto, version: int, outer: "Scope | None" = None, *, shapes: bool = False
    ) -> None:
        """With `shapes`, the shapes that the graph declares count as known, each dynamic size being 1."""
        self.graph, self.version, self.outer, self.shapes = graph, version, outer, shapes
        self._known: dict[str, np.ndarray | None] = dict.fromkeys(value.name for value in graph.input)
        self._known |= initializers(graph)

    @cached_property
    def _makers(self) -> Mapping[str, onnx.NodeProto]:
        return {name: node for node in self.graph.node for name in node.output}

    def constant(self, name: str) -> np.ndarray | None:
        if name not in self._known:
            if (node := self._makers.get(name)) is None:
                return self.outer.constant(name) if self.outer else None
            self._known |= dict.fromkeys(node.output)
            if self.shapes and node.op_type == "Shape":
                inputs: list[Any] = [self._shaped_like(node.input[0])]
            else:
                inputs = [self.constant(source) if source else None for source in node.input]
            is_known = all(
                value is not None for source, value in zip(node.input, inputs, strict=True) if source
            )
            if is_known and not any(attribute.HasField("g") for attribute in node.attribute):
                if operator(node) not in FOLDED:
                    raise UnsupportedError(f"the operator {operator(node)} is not supported")
                self._known |= zip(node.output, evaluate(node, inputs, self.version), strict=False)
        return self._known[name]

    def _shaped_like(self, name: str) -> np.ndarray:
        with suppress(UnsupportedError):
            if (value := self.constant(name)) is not None:
                return value
        return np.broadcast_to(np.float32(0), self._shape(name))

    def _shape(self, name: str) -> list[int]:
        for value in (*self.graph.input, *self.graph.value_info, *self.graph.output):
            if value.name == name and value.type.tensor_type.HasField("shape"):
                return [max(1, axis.dim_value) for axis in value.type.tensor_type.shape.dim]
        # What is asked for is the batch of a recurrent node's input, which has three axes.
        return self.outer._shape(name) if self.outer else [1, 1, 1]

    def nodes(self) -> Iterator[tuple[onnx.NodeProto, "Scope"]]:
        """Every node in the file's order, with those in the branches and bodies of others."""
        for node in self.graph.node:
            yield node, self
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from Scope(attribute.g, self.version, self, shapes=self.shapes).nodes()
