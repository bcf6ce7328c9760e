"""NumPy arrays to and from the layers' CPU kernels. Each size that a kernel will trust is checked here."""

import json
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gatewise.backends.batch import Batch
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.library import activations
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.step import Step
from gatewise.graph.symbol import Symbol
from gatewise.runtime import stored_graph
from gatewise.tasks.inference.interpreter import interpret, is_short
from gatewise.tasks.inference.parallel import thread_count

Array = np.ndarray
_GELU_WIDTH = 256


@lru_cache(maxsize=128)
def read_step(text: str) -> Step:
    return stored_graph.from_data(json.loads(text))


def recurrence(lengths: Array | None, *arrays: Array | None, step: str, directions: int) -> list[Array]:
    """One recurrent layer over (steps, rows, ...): its output, then each final state.

    `arrays` are the initial states (directions, rows, ...) or None, the step's inputs, and then each
    direction's parameters.
    """
    return _run(read_step(step), directions, lengths, arrays)


def gelu(x: Array) -> Array:
    """NumPy has no error function, so a step without a state computes this."""
    rows = np.zeros((1, max(9, -(-x.size // _GELU_WIDTH)), _GELU_WIDTH), np.float32)
    rows.reshape(-1)[: x.size].reshape(x.shape)[...] = x
    return _run(_gelu_step(), 1, None, [rows])[0].reshape(-1)[: x.size].reshape(x.shape)


@lru_cache(maxsize=1)
def _gelu_step() -> Step:
    x = leaf(Op.INPUT, "x", (_GELU_WIDTH,))
    return Step((x,), (), (), (activations.gelu(Symbol(x)).node,), (), ())


def _readable(array: Array | None, size: int) -> Array:
    if array is None or array.size != size:
        raise ValueError(
            f"a recurrent layer needs {size} values, and is given {array is not None and array.size}"
        )
    return np.require(array, np.float32, ["C", "A"])


def _run(step: Step, directions: int, lengths: Array | None, arrays: Sequence[Array | None]) -> list[Array]:
    states, inputs, parameters = len(step.states), len(step.inputs), len(step.parameters)
    if directions not in (1, 2) or not inputs or len(arrays) != states + inputs + directions * parameters:
        raise ValueError("a recurrent layer is not given what its step takes")
    steps, rows = np.shape(arrays[states])[:2]  # type: ignore[arg-type]
    lengths = np.full(rows, steps) if lengths is None else lengths
    batch = Batch.padded((steps, rows), False, lengths.tolist())
    initial = [
        np.full((directions, rows, node.size), value, np.float32)
        if own is None
        else _readable(own, directions * rows * node.size).reshape(directions, rows, node.size)
        for own, node, value in zip(arrays, step.states, step.initial, strict=False)
    ]
    sequences = [
        _readable(own, node.size * (rows if node.op in PER_SEQUENCE else batch.slots))
        for own, node in zip(arrays[states:], step.inputs, strict=False)
    ]
    given = iter(arrays[states + inputs :])
    weights = [
        {node: _readable(next(given), node.size).reshape(node.shape) for node in step.parameters}
        for _ in range(directions)
    ]
    if batch.row_steps and not is_short(step, directions * steps, rows):
        return _launch(step, batch, initial, sequences, weights)
    runs = [
        interpret(step, lengths, sequences, [state[way] for state in initial], own, reverse=way == 1)
        for way, own in enumerate(weights)
    ]
    results, outputs = list(zip(*runs, strict=True)), len(step.outputs)
    return [*(np.concatenate(both, 2) for both in results[:outputs]), *map(np.stack, results[outputs:])]


def _launch(
    step: Step, batch: Batch, initial: list[Array], sequences: list[Array], weights: list[dict[Node, Array]]
) -> list[Array]:
    from gatewise.backends.cpu.sequence.arguments import Pass
    from gatewise.backends.cpu.sequence.kernel import program
    from gatewise.graph.passes.lowering import lower

    lowered, directions, leaves = lower(step), len(weights), []
    for own in weights:
        folded = zip(with_numpy(lowered.expressions, own.__getitem__), lowered.step.parameters, strict=True)
        leaves += [*sequences, *(_readable(weight, node.size) for weight, node in folded)]
    allocate = np.zeros if batch.has_padding else np.empty
    results = [allocate((*batch.shape, directions * node.size), np.float32) for node in step.outputs]
    results += map(np.empty_like, initial)
    compiled = program(lowered.step, 4)
    kernel = compiled.kernel(batch, Pass.INFERENCE).bound(
        compiled.partition(batch, directions, thread_count())
    )
    kernel([0, *(own.ctypes.data for own in (*results, *initial, *leaves))])
    return results
