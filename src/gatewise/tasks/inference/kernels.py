"""NumPy arrays to and from the layers' CPU kernels. Each size that a kernel will trust is checked here."""

import json
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.sequence.arguments import Pass
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.library import activations
from gatewise.graph.node import leaf
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.lowering import lower
from gatewise.graph.step import Step
from gatewise.graph.symbol import Symbol
from gatewise.runtime import stored_graph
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
    # LLVM is loaded only once a layer runs.
    from gatewise.backends.cpu.sequence.kernel import program

    states, inputs, parameters = len(step.states), len(step.inputs), len(step.parameters)
    if directions not in (1, 2) or not inputs or len(arrays) != states + inputs + directions * parameters:
        raise ValueError("a recurrent layer is not given what its step takes")
    steps, rows = np.shape(arrays[states])[:2]  # type: ignore[arg-type]
    batch = Batch.padded((steps, rows), False, [steps] * rows if lengths is None else lengths.tolist())
    initial = [
        None if own is None else _readable(own, directions * rows * node.size)
        for own, node in zip(arrays, step.states, strict=False)
    ]
    sequences = [
        _readable(own, node.size * (rows if node.op in PER_SEQUENCE else batch.slots))
        for own, node in zip(arrays[states:], step.inputs, strict=False)
    ]
    lowered, leaves = lower(step), []
    for direction in range(directions):
        given = zip(step.parameters, arrays[states + inputs + direction * parameters :], strict=False)
        weights = {node: _readable(own, node.size).reshape(node.shape) for node, own in given}
        folded = zip(
            with_numpy(lowered.expressions, weights.__getitem__), lowered.step.parameters, strict=True
        )
        leaves += [*sequences, *(_readable(own, node.size) for own, node in folded)]

    allocate = np.zeros if batch.has_padding else np.empty
    outputs = [allocate((steps, rows, directions * node.size), np.float32) for node in step.outputs]
    finals = [np.empty((directions, rows, node.size), np.float32) for node in step.states]
    if batch.row_steps:
        compiled = program(lowered.step, 4)
        words = [
            0 if own is None else own.ctypes.data for own in (None, *outputs, *finals, *initial, *leaves)
        ]
        compiled.kernel(batch, Pass.INFERENCE).bound(compiled.partition(batch, directions, thread_count()))(
            words
        )
    else:
        for final, own, value in zip(finals, initial, step.initial, strict=True):
            final[...] = value if own is None else own.reshape(final.shape)
    return outputs + finals
