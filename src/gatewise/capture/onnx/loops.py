"""The Loops of an ONNX graph as cells that can be trained."""

from typing import NamedTuple

import numpy as np
import onnx

from gatewise.capture.assembly import Assembly, ObstacleError
from gatewise.capture.onnx import files
from gatewise.capture.onnx.control import Recorded
from gatewise.capture.onnx.interpreter import Interpreter
from gatewise.capture.onnx.reading import declared_inputs
from gatewise.capture.onnx.site import kind_of
from gatewise.graph import build, views
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.axes import Resizer
from gatewise.graph.step import Step
from gatewise.graph.symbol import Symbol
from gatewise.runtime.model import UnsupportedError
from gatewise.runtime.stored_cell import StoredCell

_TRIAL_SIZE = 3


class LoopCell(NamedTuple):
    cell: StoredCell
    sizes: tuple[int, int]
    weights: dict[str, np.ndarray]


def read_loops(model: onnx.ModelProto) -> dict[str, LoopCell]:
    """By the name of each one's first output."""
    assembly, given = Assembly(), {}
    assembly.loops = {}
    for name, (sizes, dtype) in declared_inputs(model.graph).items():
        shape = [size if isinstance(size, int) else _TRIAL_SIZE for size in sizes or ()]
        given[name] = Symbol(views.reshape(leaf(Op.INPUT, name, shape), shape), kind=kind_of(dtype))
    Interpreter(files.opset(model), assembly, has_trial_axes=True).run(model.graph, given)
    if assembly.obstacles and not assembly.loops:
        raise UnsupportedError(str(ObstacleError(assembly.obstacles, 0)).replace("stream", "import", 1))
    return {name: _as_cell(recorded, assembly) for name, recorded in assembly.loops.items()}


def _as_cell(loop: Recorded, assembly: Assembly) -> LoopCell:
    sequences = sorted(loop.sequences, key=loop.tests.__contains__)
    rows, own = loop.sequences[sequences[0]].shape[1], [*sequences, *loop.states]
    roots = [*loop.outputs[:1], *loop.updates]
    if rows > 1:
        resizer = Resizer([*own, *roots], {node: node.size // rows for node in own}, rows, 1).checked()
        own, roots = ([resizer.get(node, node.size // rows) for node in nodes] for nodes in (own, roots))
    inputs = [
        "x",
        *("mask" if node in loop.tests else f"input{at}" for at, node in enumerate(sequences[1:], 1)),
    ]
    states = (
        ["h", "c"][: len(loop.states)]
        if len(loop.states) <= 2
        else [f"state{at}" for at in range(len(loop.states))]
    )
    stored = [node for node in walk(roots) if node.op is Op.PARAMETER]
    leaves = [
        leaf(Op.INPUT if name in inputs else Op.STATE, name, [n.size])
        for name, n in zip(inputs + states, own, strict=True)
    ]
    parameters = [
        leaf(Op.PARAMETER, f"{'weight' if n.rank > 1 else 'bias'}_{at}", n.shape)
        for at, n in enumerate(stored)
    ]
    named = {
        old.base: views.reshape(new, old.base.shape)
        for old, new in zip([*own, *stored], [*leaves, *parameters], strict=True)
    }
    results = [views.squeeze(views.reshape(node, [node.size])) for node in build.substitute(roots, named)]
    if any(not node.args and node.batched and node not in leaves for node in walk(results)):
        raise UnsupportedError(
            "cannot import a Loop that reads other values of the graph besides its sequences"
        )
    updates = tuple(results[-len(states) :])
    step = Step(
        tuple(leaves[: len(inputs)]),
        tuple(leaves[len(inputs) :]),
        tuple(parameters),
        (results[0], *updates),
        updates,
        tuple(_start(n, assembly) for n in loop.states.values()),
    )
    weights = {new.name: assembly.weights[old.name] for old, new in zip(stored, parameters, strict=True)}
    sizes, shapes = (leaves[0].size, updates[0].size), [[node.size] for node in updates]
    graph = {
        "step": step.to_data(),
        "parameters": [[n.name, n.shape] for n in parameters],
        "states": shapes,
        "shown": dict(zip(states, shapes, strict=True)),
    }
    defaults = {name: 1.0 if name == "mask" else None for name in inputs[1:]}
    description = {
        "name": "onnx_loop",
        "states": states,
        "inputs": defaults,
        "graphs": {f"{sizes[0]} {sizes[1]}": graph},
    }
    return LoopCell(StoredCell(description), sizes, weights)


def _start(initial: Node, assembly: Assembly) -> float:
    """A state that comes from the graph's inputs is the caller's to pass."""
    if initial.batched:
        return 0.0
    (values,) = with_numpy([initial], assembly.value)
    if len(np.unique(values)) > 1:
        raise UnsupportedError("cannot import a Loop with a learnt initial state")
    return float(values.flat[0])
