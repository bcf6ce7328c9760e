"""What the layers with weights do to tracked tensors. Other modules are traced down to functions."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_map_only

from gatewise.capture.assembly import Assembly
from gatewise.capture.torch.functions import as_array, layer_norm
from gatewise.capture.tracker import Tokens, Tracked, Tracker, same_for_all_rows
from gatewise.graph import build, functions
from gatewise.graph.cell import Traced
from gatewise.graph.node import Node
from gatewise.graph.step import Step
from gatewise.nn._execution.options import step_for
from gatewise.nn._execution.sequences import as_state
from gatewise.nn.accelerate import accelerate
from gatewise.nn.cells import SingleStep
from gatewise.nn.directions import Directions
from gatewise.nn.layer import Layer
from gatewise.runtime.model import UnsupportedError


@dataclass(frozen=True)
class Argument:
    """A further argument of `forward`, or a part of one: a state, or an input of a cell."""

    name: str

    def __getitem__(self, key: Any) -> "Argument":
        return self


def _ours(module: nn.Module) -> Any:
    """The module as one of our classes. The caller's own stays as it is."""
    if isinstance(module, Layer | SingleStep):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(
        {key: copy(value) if isinstance(value, dict) else value for key, value in vars(module).items()}
    )
    return accelerate(twin)


def _initial(hx: Any, count: int, index: int | None) -> list[np.ndarray | None]:
    """The constants that a layer is told to start from."""
    if hx is None or isinstance(hx, Argument):
        return [None] * count
    states = hx if isinstance(hx, tuple | list) else [hx]
    if len(states) != count or any(isinstance(state, Tracked) for state in states):
        raise UnsupportedError("its initial state has to be a constant, or an argument of forward")
    return [
        same_for_all_rows(as_array(state if index is None else state[index]))
        if isinstance(state, torch.Tensor)
        else None
        for state in states
    ]


def _cell_inputs(
    assembly: Assembly, layer: Layer, traced: Traced, step: Step, given: dict
) -> dict[Node, Node]:
    nodes = {}
    for node in step.inputs[1:]:
        value = given.get(node.attr)
        if node.op == "mask":
            nodes[node] = build.constant(layer.options.zoneout)
        elif value is None:
            nodes[node] = assembly.extra_input(node.attr, node.shape, traced.cell.inputs[node.attr].default)
        elif isinstance(value, Argument):
            nodes[node] = assembly.extra_input(value.name, node.shape, traced.cell.inputs[node.attr].default)
        else:
            nodes[node] = value if isinstance(value, Node) else build.constant(value)
    return nodes


def _stacked(
    assembly: Assembly, name: str, layer: Layer, x: Node, hx: Any, inputs: dict, reverse: bool
) -> tuple[Node, list[list[Node]]]:
    """A layer's output, and the next states of each of its layers and directions."""
    directions = 1 + layer.bidirectional
    finals: list[list[Node]] = []
    for depth, traced in enumerate(layer.traced_layers()):
        step, outputs = step_for(traced, layer.options.active(False)), []
        given = {step.inputs[0]: x} | _cell_inputs(assembly, layer, traced, step, inputs)
        for direction in range(directions):
            tensors = map(as_array, layer.cell_parameters(traced, depth, direction))
            output, *updates = assembly.instantiate(
                name,
                step,
                given,
                dict(zip((spec.name for spec in traced.parameters), tensors, strict=True)),
                _initial(hx, len(step.states), len(finals)),
                suffix=f"_l{depth}{'_reverse' * direction}",
                reverse=reverse or direction == 1,
            )
            outputs.append(output)
            finals.append(updates)
        x = build.concat(outputs)
    if x.shape[0] > 1:
        raise UnsupportedError("its output is a matrix, and a stream's is a vector")
    return x, finals


def _sequence(
    tracker: Tracker, name: str, layer: Layer, x: Tracked, hx: Any, inputs: dict, reverse: bool
) -> tuple[Tracked, list[Tracked]]:
    axes = (1, 0, 2) if layer.batch_first else (0, 1, 2)
    node = tracker.sequence(Tracked(x.labels.transpose(axes)))
    for key, value in inputs.items():
        if value is not None and key not in layer.cell.inputs:
            raise UnsupportedError(f"a stream has no {key}=; it has step(rows=) and reset(rows)")
        if isinstance(value, Tracked):
            inputs[key] = tracker.sequence(Tracked(np.atleast_3d(value.labels).transpose(axes)))
    output, finals = _stacked(tracker.assembly, name, layer, node, hx, inputs, reverse)
    assert tracker.grid is not None
    last, directions = tracker.grid[-1], 1 + layer.bidirectional
    ends = [
        [tracker.put_state(node, last, usable=not (reverse or index % directions)).labels for node in nodes]
        for index, nodes in enumerate(finals)
    ]
    y = Tracked(tracker.put(output, tracker.grid).labels.transpose(axes))
    return y, [Tracked(np.stack(labels)) for labels in zip(*ends, strict=True)]


def _recurrent(
    tracker: Tracker, name: str, module: nn.Module, x: Tracked, hx: Any = None, **inputs: Any
) -> Any:
    y, states = _sequence(tracker, name, _ours(module), x, hx, inputs, False)
    return y, as_state(states)


def _directions(
    tracker: Tracker, name: str, module: Directions, x: Tracked, hx: Any = None, lengths: Any = None
) -> Any:
    if hx is None and module.initial is not None:
        hx = list(module.initial)
    inputs, runs = {"lengths": module.lengths if lengths is None else lengths}, []
    for index, (layer, reverse) in enumerate(zip(module.directions, module.reversed, strict=True)):
        own = tree_map_only(torch.Tensor, itemgetter(slice(index, index + 1)), hx)
        runs.append(_sequence(tracker, f"{name}{index}.", _ours(layer), x, own, inputs, reverse))
    outputs, states = zip(*runs, strict=True)
    joined = [Tracked(np.concatenate([side.labels for side in both])) for both in zip(*states, strict=True)]
    return Tracked(np.concatenate([y.labels for y in outputs], -1)), as_state(joined)


def _single_step(tracker: Tracker, name: str, module: nn.Module, x: Tracked, hx: Any = None) -> Any:
    cell = _ours(module)
    if tracker.places.ndim != 1:
        raise UnsupportedError("a one-step cell takes (batch, features)")
    node, places = tracker.vectors(x)
    step = cell.cell.trace(cell.input_size, cell.hidden_size, cell.bias_ih is not None).step
    weights = {parameter.attr: as_array(getattr(cell, parameter.attr)) for parameter in step.parameters}
    initial = _initial(hx, len(step.states), None)
    _, *updates = tracker.assembly.instantiate(name, step, {step.inputs[0]: node}, weights, initial)
    return as_state([tracker.put_state(update, places) for update in updates])


def _embedding(tracker: Tracker, name: str, module: nn.Embedding, x: Tokens) -> Tracked:
    if not isinstance(x, Tokens) or module.max_norm is not None:
        raise UnsupportedError("an embedding has to take the model's input as it is, and have no max_norm")
    return tracker.put(tracker.assembly.embed(f"{name}weight", as_array(module.weight)), x.labels)


def reach(module: nn.Conv1d) -> int:
    """How many earlier frames a convolution sees."""
    return (module.kernel_size[0] - 1) * module.dilation[0]


def _convolution(tracker: Tracker, name: str, module: nn.Conv1d, x: Tracked) -> Tracked:
    padding = module._reversed_padding_repeated_twice
    if module.stride != (1,) or (module.padding_mode != "zeros" and any(padding)):
        raise UnsupportedError("a convolution needs a stride of 1, and zeros for padding")
    weight, bias = as_array(module.weight), as_array(module.bias)
    return tracker.convolve(name, x, weight, bias, padding, module.dilation[0], module.groups)


def _batch_norm(tracker: Tracker, name: str, module: nn.BatchNorm1d, x: Tracked) -> Tracked:
    if module.running_mean is None or module.running_var is None:
        raise UnsupportedError("without running statistics it mixes different frames")
    gain, shift = (as_array(module.weight), as_array(module.bias)) if module.affine else (1, 0)
    statistics = as_array(module.running_mean), as_array(module.running_var)
    return tracker.batch_norm(name, x, gain, 0 if shift is None else shift, *statistics, module.eps)


def _rms_norm(tracker: Tracker, name: str, module: nn.RMSNorm, x: Tracked) -> Tracked:
    if tuple(module.normalized_shape) != x.labels.shape[-1:]:
        raise UnsupportedError(f"it normalises over {module.normalized_shape}, not over a frame's features")
    eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    scaled = tracker.along(lambda v: v * (1 / functions.sqrt((v * v).mean() + eps)), x)
    return tracker.affine(name, scaled, as_array(module.weight), None)


RULES: dict[type, Callable[..., Any]] = {
    Layer: _recurrent,
    Directions: _directions,
    SingleStep: _single_step,
    **dict.fromkeys((nn.RNN, nn.LSTM, nn.GRU), _recurrent),
    **dict.fromkeys((nn.RNNCell, nn.LSTMCell, nn.GRUCell), _single_step),
    nn.Embedding: _embedding,
    nn.Conv1d: _convolution,
    nn.BatchNorm1d: _batch_norm,
    nn.RMSNorm: _rms_norm,
    nn.Linear: lambda tracker, name, m, x: tracker.linear(name, x, as_array(m.weight), as_array(m.bias)),
    nn.LayerNorm: lambda tracker, name, m, x: layer_norm(
        tracker, name, x, m.normalized_shape, m.weight, m.bias, m.eps
    ),
}


def rule_for(module: nn.Module) -> Callable[..., Any] | None:
    """None for a module of another kind, and for a subclass with a `forward` of its own."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if "forward" in vars(module) or not owner.__module__.startswith(("torch.nn.modules.", "gatewise.nn")):
        return None
    return next((rule for kind, rule in RULES.items() if isinstance(module, kind)), None)


def run_hooks(module: nn.Module) -> None:
    """Those that compute a module's weights before each call. Any other hook could change its result."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            raise UnsupportedError("it has a forward hook, which a stream would not run")
        hook(module, ())
