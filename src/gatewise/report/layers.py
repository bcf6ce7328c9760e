"""A recurrent layer's maps and health, from running it again on what it read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from gatewise.graph.cell import Traced
from gatewise.graph.node import walk
from gatewise.graph.ops import Op
from gatewise.nn.gradient_flow import gradient_flow
from gatewise.nn.layer import Layer
from gatewise.report.health import (
    MAX_GRADIENT_STEPS,
    NUDGED_STEPS,
    Health,
    affordable_steps,
    dead_units,
    first_half,
    gate_shares,
    nudge_size,
    saturated_units,
)
from gatewise.report.heat import Run, Trace, values_of
from gatewise.report.readings import Reading, as_call, traces

_NUDGED_ROWS = 16
_USUAL_NAMES = {
    "i": "input gate",
    "f": "forget gate",
    "o": "output gate",
    "r": "reset gate",
    "z": "update gate",
    "h": "hidden state",
    "c": "cell state",
}


def describe(name: str, layer: Layer) -> str:
    cell, count = layer.cell.__name__, f"{layer.num_layers} × " * (layer.num_layers > 1)
    text = f"{cell}, {count}{layer.hidden_size} units{', bidirectional' * layer.bidirectional}"
    return f"{name}: {text}" if name else text


def _title(layer: Layer, name: str) -> str:
    states = layer.cell.states
    is_candidate = (name == "n" and name not in states) or (name == "g" and "c" in states)
    usual = "candidate" if is_candidate else _USUAL_NAMES.get(name)
    return f"{name}: {usual}" if layer.cell.is_built_in and usual else name


def layer_run(name: str, layer: Layer, reading: Reading) -> Run:
    def traced() -> list[Trace]:
        shapes = dict(zip(layer.cell.states, layer.traced_layers()[0].state_shapes, strict=True))
        return [
            Trace(
                label,
                {key: values_of(_title(layer, key), own, shapes.get(key)) for key, own in trace.items()},
                memory_name(layer),
            )
            for label, trace in zip(direction_names(name, layer), traces(layer, reading), strict=True)
        ]

    maps = (1 + layer.bidirectional) * sum(len(each.shown) for each in layer.traced_layers())
    return Run(len(reading), maps, traced, reading.tokens)


def _affordable_steps(layer: Layer) -> int:
    return affordable_steps(sum(map(prod, layer.traced_layers()[0].state_shapes)))


def memory_name(layer: Layer) -> str:
    return "c" if "c" in layer.cell.states else next(iter(layer.cell.states))


def direction_names(name: str, layer: Layer) -> list[str]:
    """In the order of `layer.trace`."""
    sides = ("forward", "backward") if layer.bidirectional else ("",)
    count = layer.num_layers
    places = [f"layer {number + 1} of {count}" for number in range(count)] if count > 1 else [""]
    return [", ".join(filter(None, (name, place, side))) or "the layer" for place in places for side in sides]


def gate_names(traced: Traced) -> list[str]:
    return [name for name in traced.shown if traced.value(name).base.op is Op.SIGMOID]


def measure(name: str, layer: Layer, sample: Sequence[Reading]) -> Iterator[Health]:
    by_reading, directions = [traces(layer, reading) for reading in sample], 1 + layer.bidirectional
    for index, (label, gradients) in enumerate(
        zip(direction_names(name, layer), _gradients(layer, sample), strict=True)
    ):
        traced = layer.traced_layers()[index // directions]
        values = {key: torch.cat([each[index][key] for each in by_reading]) for key in traced.shown}
        by_gate, dead = _half_lives_by_gate(layer, values), dead_units(values[next(iter(layer.cell.states))])
        yield Health(
            label,
            is_gated=by_gate is not None,
            is_top=index // directions == layer.num_layers - 1,
            lengths=[len(reading) for reading in sample],
            gradients=gradients,
            half_lives=_half_lives_by_nudging(layer, max(sample, key=len), index)
            if by_gate is None
            else by_gate,
            saturated=saturated_units(_tanhs(traced, values), layer.hidden_size),
            dead=dead,
            gates=gate_shares({gate: values[gate] for gate in gate_names(traced)}),
            is_finite=all(values[state].isfinite().all() for state in layer.cell.states),
        )


def _gradients(layer: Layer, sample: Sequence[Reading]) -> list[dict[str, np.ndarray]]:
    budget = _affordable_steps(layer)
    steps = min(MAX_GRADIENT_STEPS, budget, max(map(len, sample)))
    call = as_call([reading.latest(steps) for reading in sample[: budget // steps]])
    flow = gradient_flow(layer, **call)

    def by_distance(norms: Tensor, is_reverse: bool) -> np.ndarray:
        aligned = np.ma.masked_all(norms.shape)
        for row, length in enumerate(call["lengths"]):
            own = norms[:length, row].numpy(force=True)
            aligned[:length, row] = own if is_reverse else own[::-1]
        return np.ma.median(aligned, axis=1).filled(np.nan)

    return [
        {state: by_distance(norms, layer.bidirectional and index % 2 == 1) for state, norms in states.items()}
        for index, states in enumerate(flow.states)
    ]


def _half_lives_by_gate(layer: Layer, values: dict[str, Tensor]) -> np.ndarray | None:
    """The steps in which the gate, at its geometric mean, lets half of the memory go."""
    keep, write = layer.cell.keep, layer.cell.write
    if not (keep or write):
        return None
    kept = values[keep].double() if keep else 1 - values[write or ""].double()
    return (np.log(2) / kept.clamp(min=1e-30).log().mean(0).abs()).numpy()


@torch.no_grad()
def _half_lives_by_nudging(layer: Layer, reading: Reading, index: int) -> np.ndarray:
    """The steps until a nudge to one unit's memory has shrunk to half, wherever it has moved to."""
    window, memory = reading.latest(min(NUDGED_STEPS, _affordable_steps(layer))), memory_name(layer)
    rows = max(1, min(_NUDGED_ROWS, _affordable_steps(layer) // (4 * len(window))))
    place, is_reverse = list(layer.cell.states).index(memory), layer.bidirectional and index % 2 == 1
    call = as_call([window])
    final = layer.forward(call.pop("x"), **call)[1]
    start = [state[:, 0] for state in ([final] if isinstance(final, Tensor) else final)]
    size = nudge_size(start[place])

    def nudged(unit: int) -> Reading:
        states = [state.clone() for state in start]
        states[place][index, unit] += size
        return replace(window, states=tuple(states))

    found = []
    for units in torch.arange(start[place].shape[1]).split(rows):
        call = as_call([replace(window, states=tuple(start)), *map(nudged, units.tolist())])
        states = layer.trace(call.pop("x"), **call)[index][memory].flatten(2).double().cpu()
        left = (states[:, 1:] - states[:, :1]).norm(dim=2) / (size * start[place][index, 0].numel() ** 0.5)
        found += [first_half(curve.numpy()) for curve in (left.flip(0) if is_reverse else left).T]
    return np.array(found)


def _tanhs(traced: Traced, values: dict[str, Tensor]) -> Iterator[Tensor]:
    """The values that come out of a tanh, and what one makes of the vectors that go into it."""
    squashed = {node.args[0].base for node in walk(traced.step.roots) if node.op is Op.TANH}
    for name, value in values.items():
        node = traced.value(name).base
        if value.shape[1] == node.size and (node.op is Op.TANH or node in squashed):
            yield value if node.op is Op.TANH else value.tanh()
