"""From a torch network to graphs that run without torch, each checked against the network itself."""

import inspect
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.nn._execution.options import step_for
from gatewise.nn._execution.sequences import as_state, state_parts
from gatewise.nn.layer import Layer
from gatewise.tasks.inference.graph import Graph, Operation, Port, named_arrays
from gatewise.tasks.inference.parallel import Item, Result
from gatewise.tasks.inference.recorder import NotRecordableError, Recorder, dtype_name
from gatewise.tasks.inference.runner import GraphRunner
from gatewise.tasks.inference.torch_rules import COMPOSITES, PRIMITIVES
from gatewise.training.devices import working_on
from gatewise.training.objective import Network, as_tensors

# (steps, rows) of the example that is recorded, and of the one that checks it.
_RECORDED, _CHECKED = (5, 3), (8, 4)
# Recording replaces the layers' `forward` for a moment.
_lock = threading.Lock()


@dataclass(frozen=True)
class TorchRunner:
    """The network itself: in training, on another device than the CPU, or if it cannot be recorded."""

    network: Network
    device: str

    def __call__(self, method: str, *arguments: Any) -> Any:
        with torch.no_grad(), working_on(self.device):
            function = self.network if method == "forward" else getattr(self.network, method)
            results = function(*as_tensors(arguments))
        if isinstance(results, Tensor):
            return results.numpy(force=True)
        return tuple(each.numpy(force=True) for _, each in named_arrays(["output"], [results]))

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(function, items))


def weights_of(network: Network) -> dict[str, np.ndarray]:
    """On the CPU they share the network's memory."""
    return {name: weight.numpy(force=True) for name, weight in network.state_dict().items()}


def record(network: Network, device: str = "cpu") -> GraphRunner:
    """Each method that `network.example_calls` names. Raises `NotRecordableError`."""
    graphs, weights = {}, weights_of(network)
    with _lock, torch.no_grad(), working_on(device):
        examples, others = (network.eval().example_calls(*sizes) for sizes in (_RECORDED, _CHECKED))
        for method, arguments in examples.items():
            expected = TorchRunner(network, device)(method, *others[method])
            graphs[method] = _graph(network, method, as_tensors(arguments), others[method], expected)
            _check(graphs[method], weights, others[method], expected)
    return GraphRunner(graphs, weights)


def _check(graph: Graph, weights: dict[str, np.ndarray], arguments: Sequence[Any], expected: Any) -> None:
    problem = "its graph gives other results on a batch of another size"
    try:
        found = graph.run(weights, arguments)
    except (ValueError, IndexError) as error:
        raise NotRecordableError(f"{problem}: {error}") from error
    for own, right in zip(state_parts(found), state_parts(expected), strict=True):
        scale = np.abs(right[np.isfinite(right)].astype(float)).max(initial=1)
        if own.shape != right.shape or not np.allclose(own, right, 0, 1e-3 * scale, equal_nan=True):
            raise NotRecordableError(problem)


def _graph(
    network: Network, method: str, arguments: Sequence[Any], others: Sequence[Any], expected: Any
) -> Graph:
    """The sizes that differ in the `others`, and in the results `expected` of them, are those that vary."""
    function, recorder = getattr(network, method), Recorder(PRIMITIVES, COMPOSITES)
    parameters = tuple(inspect.signature(function).parameters)[: len(arguments)]
    for name, weight in network.state_dict(keep_vars=True).items():
        recorder.emit(weight, "Weight", name=name)
    given = [(name, recorder.emit(x, "Input")) for name, x in named_arrays(parameters, arguments)]
    input_places = [recorder.place(x) for _, x in given]
    with _recorded_layers(network, recorder), recorder:
        try:
            results = (network if method == "forward" else function)(*arguments)
        except TypeError as error:
            # A rule does not take every argument that torch's function does.
            raise NotRecordableError(str(error)) from error
    returned = list(named_arrays(["output"], [results]))
    output_places = [recorder.place(y) for _, y in returned]
    operations, renumbered = _needed(recorder.operations, output_places)

    def ports(named: list[tuple[str, Tensor]], places: list[int], twins: Iterable[Any]) -> tuple[Port, ...]:
        return tuple(
            Port(name, renumbered[place], dtype_name(x.dtype), _fixed_sizes(x.shape, np.shape(twin)))
            for (name, x), place, twin in zip(named, places, twins, strict=True)
            if place in renumbered
        )

    inputs = ports(given, input_places, (twin for _, twin in named_arrays(parameters, others)))
    outputs = ports(returned, output_places, state_parts(expected))
    return Graph(operations, parameters, inputs, outputs, isinstance(results, Tensor))


def _fixed_sizes(shape: Sequence[int], other: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(size if size == twin else None for size, twin in zip(shape, other, strict=True))


def _needed(operations: list[Operation], outputs: list[int]) -> tuple[tuple[Operation, ...], dict[int, int]]:
    """Those that the outputs depend on, and the new place of each."""
    needed: set[Any] = set(outputs)
    for place in reversed(range(len(operations))):
        if place in needed:
            needed.update(operations[place].args)
    places = {old: new for new, old in enumerate(sorted(needed - {None}))}
    kept = (operations[old] for old in places)
    return tuple(own._replace(args=tuple(map(places.get, own.args))) for own in kept), places


@contextmanager
def _recorded_layers(network: Network, recorder: Recorder) -> Iterator[None]:
    layers = [each for each in network.modules() if isinstance(each, Layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_layer, recorder, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _layer(
    r: Recorder, layer: Layer, input: Tensor, hx: Any = None, lengths: Any = None, **inputs: Any
) -> Any:
    """Stands for `Layer.forward`. Recording needs only the shapes of its results."""
    if (
        layer.zoneout
        or inputs.keys() - layer.cell.inputs.keys()
        or layer.traced_layers()[0].draws
        or input.dim() != 3
    ):
        raise NotRecordableError("a layer has zoneout, resets, noise of its own or no batch axis")
    directions, finals = 1 + layer.bidirectional, []
    x = input.transpose(0, 1) if layer.batch_first else input
    steps, rows = x.shape[:2]
    for number, traced in enumerate(layer.traced_layers()):
        step, own = step_for(traced, ()), []
        for node, (name, spec) in zip(step.inputs[1:], layer.cell.inputs.items(), strict=True):
            value = torch.as_tensor(spec.default if inputs.get(name) is None else inputs[name], dtype=x.dtype)
            value = value.transpose(0, 1) if value.dim() and layer.batch_first else value
            own.append(value if value.dim() else value.expand(steps, rows, node.size))
        given = [None] * len(step.states) if hx is None else state_parts(hx)
        initial = [s if s is None else s[number * directions : (number + 1) * directions] for s in given]
        weights = chain(*(layer.cell_parameters(traced, number, way) for way in range(directions)))
        text = json.dumps(step.to_data(), separators=(",", ":"))
        results = r.emit(
            object(), "Recurrence", lengths, *initial, x, *own, *weights, step=text, directions=directions
        )
        shapes = [
            (steps, rows, directions * traced.output_size),
            *((directions, rows, n.size) for n in step.states),
        ]
        x, *states = (
            r.emit(torch.zeros([*map(int, shape)]), "Item", results, number=at)
            for at, shape in enumerate(shapes)
        )
        finals.append(
            [
                s.reshape(directions, rows, *shape)
                for s, shape in zip(states, traced.state_shapes, strict=True)
            ]
        )
    stacked = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*finals, strict=True)]
    return x.transpose(0, 1) if layer.batch_first else x, as_state(stacked)
