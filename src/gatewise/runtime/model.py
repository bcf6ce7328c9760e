"""A whole network without torch: one step, its weights as NumPy arrays, and how it is called."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gatewise.backends.cpu.stream.array_layout import MAX_ARRAYS, MAX_AXES
from gatewise.errors import InputError, ModelFileError
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.step import Step
from gatewise.outputs import StrPath
from gatewise.runtime import graph_cache, migration, stored_graph
from gatewise.runtime.modelfile import ModelFile, interpreting

if TYPE_CHECKING:
    from gatewise.backends.cpu.stream.program import StreamProgram
    from gatewise.backends.cpu.target import KernelConfig

KIND = "network"
PRECISIONS = ("float32", "float16", "int8")
# The graph holds integers as floats, which are exact up to here.
LARGEST_INTEGER = 1 << 24
_TYPES = ("float32", "int64", "bool")


class UnsupportedError(InputError):
    """A network does something that cannot be streamed or exported. The message names it."""


class Port(NamedTuple):
    """An input or output of one stream at one step. `time_axis` holds the samples of one frame."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    default: float | None = None
    time_axis: int | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def time_stride(self) -> int:
        """The elements from one frame to the next in a sequence along `time_axis`; 0 without one."""
        return 0 if self.time_axis is None else prod(self.shape[self.time_axis :])


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network that a `Stream` runs. `gatewise.load` gives one, and so does `stream.model`.

    - `step` is the graph of one step, and `weights` has its parameters by name.
    - `inputs` and `outputs` describe the step's. Unless the model `is_shaped`, as one made with
      `example=` is, each is a vector, and there is one output.
    - A state starts from the weight that `starts` names for it, or else from the step's initial value.
    - The `backward` states belong to layers that read a sequence from its end.

    Example:
        model = gatewise.load("model.safetensors")
        first, second = gatewise.Stream(model), gatewise.Stream(model)  # one copy of the weights
    """

    step: Step
    weights: Mapping[str, np.ndarray]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_shaped: bool = False
    starts: Mapping[str, str] = field(default_factory=dict)
    backward: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        step, ports = self.step, (*self.inputs, *self.outputs)
        if not (
            self.inputs
            and self.outputs
            and len(ports) <= MAX_ARRAYS
            and (self.is_shaped or len(self.outputs) == 1)
        ):
            raise ValueError(f"a model has inputs and outputs, and at most {MAX_ARRAYS} of both together")
        for port, node in zip(ports, (*step.inputs, *step.outputs), strict=True):
            is_sound = type(port.name) is str and port.dtype in _TYPES and len(port.shape) < MAX_AXES
            is_sound = is_sound and port.time_axis in (None, *range(len(port.shape)))
            if not (
                is_sound
                and all(type(size) is int and size > 0 for size in port.shape)
                and port.size == node.size
            ):
                raise ValueError(f"the input or output {port.name!r} does not fit the graph")
        is_plain = all(node.op is Op.INPUT for node in step.inputs) and all(
            p.dtype == "float32" for p in self.inputs if p.default is not None
        )
        if not is_plain or any(type(node.name) is not str for node in step.states):
            raise ValueError("its inputs or states are of the wrong kind")
        states = {node.name: node for node in step.states}
        if not self.backward <= states.keys():
            raise ValueError("its backward states are not among its states")
        needed = [(node.name, node.size) for node in step.parameters]
        for name, size in needed + [(weight, states[name].size) for name, weight in self.starts.items()]:
            weight = self.weights[name]
            if weight.dtype != np.float32 or weight.size != size:
                raise ValueError(f"{name} should be {size} of float32, not {weight.size} of {weight.dtype}")
            # Streams keep a packed copy, which would not follow a change.
            weight.flags.writeable = False

    def __repr__(self) -> str:
        frame = f"{self.vocabulary} tokens" if self.vocabulary else f"{self.input_size} features"
        ends = [", ".join(f"{p.name} {p.shape}" for p in ports) for ports in (self.inputs, self.outputs)]
        source, result = ends if self.is_shaped else (frame, self.output_size)
        return f"<Model from {source} to {result}, with a state of {self.state_size}>"

    @cached_property
    def bounds(self) -> list[tuple[int, int] | None]:
        """For each integer input, its lowest value and the first that is too high."""
        lookups = [node.args for node in walk(self.step.roots) if node.op is Op.GATHER]
        found: list[tuple[int, int] | None] = []
        for port, node in zip(self.inputs, self.step.inputs, strict=True):
            rows = [
                table.shape[0] for table, index in lookups if index.base is node and index.size == node.size
            ]
            found.append(
                None
                if port.dtype != "int64"
                else (0, min(rows))
                if rows
                else (-LARGEST_INTEGER, LARGEST_INTEGER)
            )
        return found

    @property
    def vocabulary(self) -> int:
        """The number of tokens, or 0 if frames are not token ids."""
        low, high = self.bounds[0] or (0, 0)
        return 0 if low else high

    @property
    def input_size(self) -> int:
        return self.inputs[0].size

    @property
    def output_size(self) -> int:
        return self.outputs[0].size

    @property
    def extra_inputs(self) -> dict[str, int]:
        """The size of each input besides the first."""
        return {port.name: port.size for port in self.inputs[1:]}

    @property
    def state_size(self) -> int:
        return sum(node.size for node in self.step.states)

    @property
    def state_columns(self) -> dict[str, slice]:
        """Where each named state lies in a row of `Stream.state`."""
        ends = accumulate(node.size for node in self.step.states)
        return {
            node.name: slice(end - node.size, end) for node, end in zip(self.step.states, ends, strict=True)
        }

    def initial_state(self) -> np.ndarray:
        state = np.empty(self.state_size, np.float32)
        for (name, columns), value in zip(self.state_columns.items(), self.step.initial, strict=True):
            state[columns] = self.weights[self.starts[name]].ravel() if name in self.starts else value
        return state

    def require_causal(self, what: str) -> None:
        if self.backward:
            raise UnsupportedError(
                f"{what} cannot run a bidirectional or reversed layer: its output depends on frames that "
                "have not arrived yet. Stream.run takes a whole sequence"
            )

    def values(self, nodes: tuple[Node, ...] | list[Node]) -> list[np.ndarray]:
        """Of nodes that depend on the weights alone."""
        return with_numpy(nodes, lambda node: self.weights[node.name].reshape(node.shape))

    def packed(self, config: "KernelConfig", precision: str) -> tuple["StreamProgram", np.ndarray]:
        """What a streaming kernel is made from, and the weights as that reads them."""
        # These load LLVM, which a task that only names this class may never need.
        from gatewise.backends.cpu.stream.program import InputSpec, StreamProgram
        from gatewise.backends.cpu.target import Storage

        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        step, expressions = graph_cache.lowered(self.step)
        specs = [
            InputSpec(bounds, port.default, port.time_stride)
            for bounds, port in zip(self.bounds, self.inputs, strict=True)
        ]
        program = StreamProgram(step, config, Storage(precision), specs)
        values = dict(zip(step.parameters, self.values(expressions), strict=True))
        return program, program.weights.pack(values)

    def description(self) -> dict[str, Any]:
        """All but the weights, as JSON."""

        def plain(port: Port) -> dict[str, Any]:
            return port._asdict() | {
                "shape": list(port.shape),
                "default": None if port.default is None else repr(float(port.default)),
            }

        return {
            "step": self.step.to_data(),
            "inputs": list(map(plain, self.inputs)),
            "outputs": list(map(plain, self.outputs)),
            "is_shaped": self.is_shaped,
            "starts": dict(self.starts),
            "backward": sorted(self.backward),
        }

    @classmethod
    def described(
        cls, network: Mapping[str, Any], weights: Mapping[str, np.ndarray], *, is_trusted: bool = False
    ) -> "Model":
        """From a description of any format. One from the cache is trusted."""
        step = (graph_cache.trusted_step if is_trusted else stored_graph.from_data)(network["step"])
        if "inputs" not in network:
            step, network = migration.network_of_format_1(step, network, weights)
        inputs, outputs = (
            tuple(
                Port(
                    **own
                    | {"shape": tuple(own["shape"]), "default": own["default"] and float(own["default"])}
                )
                for own in network[side]
            )
            for side in ("inputs", "outputs")
        )
        if any(not isinstance(port.default, float | None) for port in inputs):
            raise ValueError("a default is not a number")
        return cls(
            step,
            weights,
            inputs,
            outputs,
            bool(network["is_shaped"]),
            dict(network["starts"]),
            frozenset(network["backward"]),
        )

    def __reduce__(self) -> tuple:
        return Model.described, (self.description(), self.weights)

    def __deepcopy__(self, memo: dict) -> "Model":
        # Nothing in a model changes, so copies of a stream go on sharing their weights.
        return self

    def save(self, path: StrPath) -> None:
        self.added_to(ModelFile(KIND, {}, {})).write(path)

    def added_to(self, stored: ModelFile) -> ModelFile:
        """A task's file with this network in it. Weights that the file holds already are not stored again."""
        tensors, arrays = dict(stored.tensors), {}
        for name, weight in self.weights.items():
            twins = (known for known, other in stored.tensors.items() if _is_same(weight, other))
            arrays[name] = next(twins, f"network.{name}" if stored.tensors else name)
            tensors.setdefault(arrays[name], weight)
        network = {**self.description(), "arrays": arrays}
        return ModelFile(stored.kind, {**stored.config, "network": network}, tensors)

    @classmethod
    def from_file(cls, stored: ModelFile, path: StrPath) -> "Model":
        """The network in a model file of any kind that describes one."""
        with interpreting(path):
            if stored.kind != KIND and "network" not in stored.config:
                raise ModelFileError(
                    f"{path} holds a {stored.kind!r} model that needs each example whole, so it cannot be "
                    "streamed or made an object file; gatewise.load opens it"
                )
            network = stored.config["network"]
            # Views, so that making the weights read-only leaves the file's own arrays as they are.
            weights = {name: stored.tensors[array].view() for name, array in network["arrays"].items()}
            return cls.described(network, weights)


def _is_same(weight: np.ndarray, other: np.ndarray) -> bool:
    return weight.dtype == other.dtype and np.array_equal(weight, other, equal_nan=True)


# Pickles name the public path.
Model.__module__ = "gatewise"
