"""A whole network without torch: one step, and its weights as NumPy arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from gatewise.backends.cpu.stream.layout import Layout
from gatewise.backends.cpu.target import KernelConfig
from gatewise.errors import InputError, ModelFileError
from gatewise.graph.step import Step
from gatewise.outputs import StrPath
from gatewise.runtime import folding, stored_graph
from gatewise.runtime.modelfile import ModelFile, interpreting

KIND = "network"
PRECISIONS = ("float32", "int8")


class UnsupportedError(InputError):
    """A network does something that cannot be streamed or exported. The message names it."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """model = gatewise.load("model.safetensors"); gatewise.Stream(model)

    The step has one output. Its first input is the frame, or if `embedding` names a weight, the row of that
    table which a token picks. Its other inputs, such as `elapsed`, may have `defaults`. A state starts from
    the weight that `starts` names for it, or else from the step's initial value. The `backward` states belong
    to layers that read a sequence from its end.
    """

    step: Step
    weights: Mapping[str, np.ndarray]
    embedding: str | None = None
    defaults: Mapping[str, float] = field(default_factory=dict)
    starts: Mapping[str, str] = field(default_factory=dict)
    backward: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        step = self.step
        if len(step.outputs) != 1 or any(node.shape[0] != 1 for node in (step.inputs[0], *step.outputs)):
            raise ValueError("a model has one output, and both that and its frame are vectors")
        states = {node.attr: node for node in step.states}
        if not self.backward <= states.keys():
            raise ValueError("its backward states are not among its states")
        needed = [(node.attr, node.size) for node in step.parameters]
        needed += [(weight, states[name].size) for name, weight in self.starts.items()]
        if self.embedding is not None:
            needed.append((self.embedding, max(1, self.vocabulary) * step.inputs[0].size))
        for name, size in needed:
            weight = self.weights[name]
            if weight.dtype != np.float32 or weight.size != size:
                raise ValueError(f"{name} should be {size} of float32, not {weight.size} of {weight.dtype}")
            # Streams keep a packed copy, which would not follow a change.
            weight.flags.writeable = False

    def __repr__(self) -> str:
        frame = f"{self.vocabulary} tokens" if self.vocabulary else f"{self.input_size} features"
        return f"<Model from {frame} to {self.output_size}, with a state of {self.state_size}>"

    @property
    def vocabulary(self) -> int:
        """The number of tokens, or 0 if frames are floats."""
        return 0 if self.embedding is None else len(self.weights[self.embedding])

    @cached_property
    def input_size(self) -> int:
        return 1 if self.vocabulary else self.step.inputs[0].size

    @cached_property
    def output_size(self) -> int:
        return self.step.outputs[0].size

    @cached_property
    def extra_inputs(self) -> dict[str, int]:
        """The size of each input besides the frame."""
        return {node.attr: node.size for node in self.step.inputs[1:]}

    @property
    def state_size(self) -> int:
        return sum(node.size for node in self.step.states)

    @property
    def state_columns(self) -> dict[str, slice]:
        """Where each named state lies in a row of `Stream.state`."""
        ends = accumulate(node.size for node in self.step.states)
        return {
            node.attr: slice(end - node.size, end) for node, end in zip(self.step.states, ends, strict=True)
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

    def packed(self, format: KernelConfig, precision: str) -> tuple[Layout, np.ndarray]:
        """The layout of a streaming kernel, and the weights as that reads them."""
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        folded, expressions = self.step.folded
        defaults = tuple(float(self.defaults.get(name, 0)) for name in self.extra_inputs)
        layout = Layout(folded, format, self.vocabulary, defaults, precision == "int8")
        table = None if self.embedding is None else self.weights[self.embedding]
        return layout, layout.pack(folding.evaluate(expressions, self.weights), table)

    def description(self) -> dict[str, Any]:
        """All but the weights, as JSON."""
        return {
            "step": stored_graph.to_data(self.step),
            "embedding": self.embedding,
            "defaults": {name: repr(float(value)) for name, value in self.defaults.items()},
            "starts": dict(self.starts),
            "backward": sorted(self.backward),
        }

    @classmethod
    def described(cls, network: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> "Model":
        return cls(
            stored_graph.from_data(network["step"]),
            weights,
            network["embedding"],
            {name: float(value) for name, value in network["defaults"].items()},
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
                    "streamed or exported; gatewise.load opens it"
                )
            network = stored.config["network"]
            # Views, so that making the weights read-only leaves the file's own arrays as they are.
            weights = {name: stored.tensors[array].view() for name, array in network["arrays"].items()}
            return cls.described(network, weights)


def _is_same(weight: np.ndarray, other: np.ndarray) -> bool:
    return weight.dtype == other.dtype and np.array_equal(weight, other, equal_nan=True)


# Pickles name the public path.
Model.__module__ = "gatewise"
