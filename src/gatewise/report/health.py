"""Measures a layer on a sample of its input: gradient flow, memory half-lives, saturated and dead units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gatewise.graph.cell import Traced
from gatewise.graph.node import walk
from gatewise.graph.ops import Op
from gatewise.nn.gradient_flow import gradient_flow
from gatewise.nn.layer import Layer
from gatewise.report.readings import Reading, as_call, traces

MAX_GRADIENT_STEPS = 10_000
# A unit is saturated if a tanh of it is past this for this share of the steps.
_FLAT, _MOSTLY = 0.99, 0.9
_NUDGED_STEPS, _NUDGED_ROWS = 200, 16


@dataclass(frozen=True)
class Health:
    """Of one layer and direction. Arrays have an entry for each unit, except `gradients`."""

    name: str
    cell: str
    is_gated: bool
    #: Whether no layer of its stack lies above it.
    is_top: bool
    typical_length: int
    #: By state, then by distance from the last output: the median norm over the sequences that long.
    gradients: dict[str, np.ndarray]
    #: In steps, and infinite for a memory that does not fade.
    half_lives: np.ndarray
    saturated: np.ndarray
    dead: np.ndarray
    #: By gate, the shares of the steps at which it is below 0.1 and above 0.9.
    gates: dict[str, tuple[np.ndarray, np.ndarray]]
    is_finite: bool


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


def measure(name: str, layer: Layer, sample: Sequence[Reading]) -> list[Health]:
    by_reading = [traces(layer, reading) for reading in sample]
    directions, found = 1 + layer.bidirectional, []
    for index, (label, gradients) in enumerate(
        zip(direction_names(name, layer), _gradients(layer, sample), strict=True)
    ):
        traced = layer.traced_layers()[index // directions]
        values = {key: torch.cat([each[index][key] for each in by_reading]) for key in traced.shown}
        half_lives = _half_lives_by_gate(layer, values)
        found.append(
            Health(
                label,
                layer.cell.__name__,
                is_gated=half_lives is not None,
                is_top=index // directions == layer.num_layers - 1,
                typical_length=int(np.median([len(reading) for reading in sample])),
                gradients=gradients,
                half_lives=_half_lives_by_nudging(layer, max(sample, key=len), index)
                if half_lives is None
                else half_lives,
                saturated=_saturated(traced, values, layer.hidden_size),
                dead=_dead(values[next(iter(layer.cell.states))], traced.state_shapes[0][0]),
                gates={
                    gate: (_share(values[gate] < 0.1), _share(values[gate] > 0.9))
                    for gate in gate_names(traced)
                },
                is_finite=all(values[state].isfinite().all() for state in layer.cell.states),
            )
        )
    return found


def _share(flags: Tensor) -> np.ndarray:
    return flags.double().mean(0).numpy()


def _gradients(layer: Layer, sample: Sequence[Reading]) -> list[dict[str, np.ndarray]]:
    call = as_call([reading.latest(MAX_GRADIENT_STEPS) for reading in sample])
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
    window, memory = reading.latest(_NUDGED_STEPS), memory_name(layer)
    place, is_reverse = list(layer.cell.states).index(memory), layer.bidirectional and index % 2 == 1
    call = as_call([window])
    final = layer.forward(call.pop("x"), **call)[1]
    start = [state[:, 0] for state in ([final] if isinstance(final, Tensor) else final)]
    size = 0.01 * max(1.0, start[place].abs().max().item())

    def nudged(unit: int) -> Reading:
        states = [state.clone() for state in start]
        states[place][index, unit] += size
        return replace(window, states=tuple(states))

    found = []
    for units in torch.arange(start[place].shape[1]).split(_NUDGED_ROWS):
        call = as_call([replace(window, states=tuple(start)), *map(nudged, units.tolist())])
        states = layer.trace(call.pop("x"), **call)[index][memory].flatten(2).double().cpu()
        left = (states[:, 1:] - states[:, :1]).norm(dim=2) / (size * start[place][index, 0].numel() ** 0.5)
        found += [_first_half(curve.numpy()) for curve in (left.flip(0) if is_reverse else left).T]
    return np.array(found)


def _first_half(left: np.ndarray) -> float:
    """`left[t]` is the share that is left after t + 1 steps. Between steps it falls exponentially."""
    logs = np.log2(np.append(1, left).clip(min=1e-30))
    if not (logs <= -1).any():
        return np.inf if np.isfinite(logs).all() else np.nan
    after = int((logs <= -1).argmax())
    return after - 1 + (logs[after - 1] + 1) / (logs[after - 1] - logs[after])


def _saturated(traced: Traced, values: dict[str, Tensor], units: int) -> np.ndarray:
    """Looks at the values that come out of a tanh, and at the states that go into one."""
    squashed = {node.args[0].base for node in walk(traced.step.roots) if node.op is Op.TANH}
    found = np.zeros(units, bool)
    for name, value in values.items():
        node = traced.value(name).base
        if value.shape[1] == units and (node.op is Op.TANH or node in squashed):
            found |= _share((value if node.op is Op.TANH else value.tanh()).abs() > _FLAT) >= _MOSTLY
    return found


def _dead(state: Tensor, units: int) -> np.ndarray:
    """Units whose first state moves a thousand times less than the median unit's."""
    spread = (state.amax(0) - state.amin(0)).view(units, -1).amax(1)
    return ((spread <= max(1e-7, 1e-3 * spread.median().item())) & (len(state) > 1)).numpy()
