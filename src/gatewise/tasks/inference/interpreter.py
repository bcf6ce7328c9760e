"""A recurrence step by step in NumPy, for a process whose whole work costs less than loading LLVM would."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gatewise.graph.evaluate import Library, evaluate
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.step import Step

Array = np.ndarray
# About what it takes to load LLVM and to plan and link a few cached kernels.
_SECONDS_TO_LOAD = 0.3
# Estimates, so that the choice does not depend on a clock: for a node, a weight, a value and a value of erf.
_SECONDS = 5e-6, 1e-10, 3e-9, 1e-7

_seconds_left = ContextVar("seconds_left", default=0.0)


@contextmanager
def interpreting_short_work() -> Iterator[None]:
    """Inside, layers are interpreted until their work adds up to what kernels cost to load."""
    token = _seconds_left.set(_SECONDS_TO_LOAD)
    try:
        yield
    finally:
        _seconds_left.reset(token)


def is_short(step: Step, steps: int, rows: int) -> bool:
    """Whether this work should be interpreted. After one that is not, none is."""
    if _seconds_left.get() <= 0:
        return False
    nodes, (a_node, a_weight, a_value, an_erf) = [n for n in walk(step.roots) if n.batched], _SECONDS
    each_row = a_weight * sum(node.size for node in step.parameters)
    each_row += sum(node.size * (an_erf if node.op is Op.ERF else a_value) for node in nodes)
    _seconds_left.set(_seconds_left.get() - steps * (a_node * len(nodes) + rows * each_row))
    return _seconds_left.get() > 0


def interpret(
    step: Step,
    lengths: Array,
    inputs: Sequence[Array],
    states: Sequence[Array],
    weights: Mapping[Node, Array],
    reverse: bool,
) -> list[Array]:
    """One direction: its outputs (steps, rows, size), then its final states (rows, size), as `states` are."""
    library, order, (steps, rows) = Library(), walk(step.roots), inputs[0].shape[:2]
    recurrent = set(step.states)
    for node in order:
        if not recurrent.isdisjoint(node.args):
            recurrent.add(node)
    ahead = dict(weights)
    for node, x in zip(step.inputs, inputs, strict=True):
        shape = (steps, rows, *node.shape)
        ahead[node] = (
            np.broadcast_to(x.reshape(shape[1:]), shape) if node.op in PER_SEQUENCE else x.reshape(shape)
        )
    # What no state reaches is computed for all steps at once.
    evaluate(library, [node for node in order if node not in recurrent], ahead)
    read = {arg for node in recurrent for arg in node.args}.union(step.roots) - recurrent
    looped = [node for node in order if node in recurrent]
    outputs = [np.zeros((steps, rows, node.size), np.float32) for node in step.outputs]
    states = [state.copy() for state in states]
    for time in range(steps)[:: -1 if reverse else 1]:
        values = {node: ahead[node][time] if node.batched else ahead[node] for node in read}
        values |= {
            node: own.reshape(rows, *node.shape).copy() for node, own in zip(step.states, states, strict=True)
        }
        evaluate(library, looped, values)
        is_running = (time < lengths)[:, None]
        for node, result in zip(step.roots, (*(output[time] for output in outputs), *states), strict=True):
            np.copyto(result, values[node].reshape(-1, node.size), where=is_running)
    return outputs + states
