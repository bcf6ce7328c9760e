"""Check a captured model against its source on a few random frames, before it is trusted."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from gatewise.capture.assembly import ObstacleError
from gatewise.capture.calls import IS_CAUSAL, Array, TracedCall
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.node import walk
from gatewise.graph.ops import Op
from gatewise.runtime.model import Model
from gatewise.runtime.whole_sequence import WholeSequence

# Of the largest value. Rounding stays far below this, and a wrong reading far above.
TOLERANCE = 2e-3
# Of the root mean square, where values are quantised. ONNX Runtime's 8-bit sums saturate on some processors.
APPROXIMATE_TOLERANCE = 0.4
# Gives the outputs of one call of the source, which goes on from its last call.
Source = Callable[[Mapping[str, np.ndarray]], Sequence[np.ndarray]]


def run_with_numpy(model: Model, inputs: list[Any]) -> list[np.ndarray]:
    """From the initial state. Arrays are (time, batch, size)."""
    if model.backward:
        return WholeSequence(model, run_with_numpy).run(inputs)
    step, rows, start, found = model.step, inputs[0].shape[1], model.initial_state(), []
    values = {node: model.weights[node.name].reshape(node.shape) for node in step.parameters}
    values |= {
        n: np.broadcast_to(start[model.state_columns[n.name]].reshape(n.shape), (rows, *n.shape))
        for n in step.states
    }
    for frames in zip(*inputs, strict=True):
        values |= {
            n: frame.astype(np.float32).reshape(rows, *n.shape)
            for n, frame in zip(step.inputs, frames, strict=True)
        }
        results = [
            np.broadcast_to(v, (rows, *n.shape))
            for v, n in zip(with_numpy(step.roots, values.__getitem__), step.roots, strict=True)
        ]
        found.append([result.reshape(rows, -1) for result in results[: len(step.outputs)]])
        values |= zip(step.states, results[len(step.outputs) :], strict=True)
    return [np.stack(own) for own in zip(*found, strict=True)]


def _by_frame(values: np.ndarray, array: Array, call: TracedCall) -> np.ndarray:
    """One of the source's arrays as (time, batch, size). An axis that it lacks has size 1."""
    rows, steps = (
        size if stride else 1 for size, stride in ((call.rows, array.batch), (call.steps, array.time))
    )
    by_row = values.reshape(-1, rows, array.batch or 1).swapaxes(0, 1)
    return np.moveaxis(by_row.reshape(rows, -1, steps, call.per_row(array) or 1), 2, 0).reshape(
        steps, rows, -1
    )


def _random(
    generator: np.random.Generator, array: Array, bounds: tuple[int, int] | None, positive: bool
) -> np.ndarray:
    if array.dtype == "float32":
        values = generator.standard_normal(array.shape, np.float32)
        return np.abs(values) if positive else values
    return generator.integers(bounds[1] if bounds and not bounds[0] else 2, size=array.shape).astype(
        array.dtype
    )


def check_against_source(
    model: Model, call: TracedCall, start_source: Callable[[], Source], calls: int
) -> None:
    """`call` is what `one_frame` gave for `model`. The source is called so many times."""
    bounds = {port.name: own for port, own in zip(model.inputs, model.bounds, strict=True)}
    # A network for magnitudes takes their logarithm.
    for positive in (False, True):
        generator, source = np.random.default_rng(0), start_source()
        given = [
            {
                name: _random(generator, array, bounds.get(name), positive)
                for name, array in call.inputs.items()
            }
            for _ in range(1 if model.backward else calls)
        ]
        returned = [
            [np.array(own, np.float32) for own in source({n: v.copy() for n, v in arrays.items()})]
            for arrays in given
        ]
        if all(np.isfinite(own).all() for arrays in returned for own in arrays):
            break
    inputs = [
        np.concatenate(
            [
                np.broadcast_to(
                    _by_frame(own[port.name], call.inputs[port.name], call),
                    (call.steps, call.rows, port.size),
                )
                for own in given
            ]
        )
        for port in model.inputs
    ]
    sizes = [array.node.size for array in call.outputs.values()]
    streamed = np.split(
        np.concatenate(run_with_numpy(model, inputs), -1), np.cumsum(sizes[:-1], dtype=int), -1
    )
    rounds = call.assembly.is_approximate or any(node.op is Op.ROUND for node in walk(model.step.roots))
    for (name, array), ours, theirs in zip(
        call.outputs.items(), streamed, zip(*returned, strict=True), strict=True
    ):
        if theirs[0].size != prod(array.shape):
            reason = f"its source gives it the shape {theirs[0].shape}, and a stream would give {array.shape}"
            raise ObstacleError([(f"the output {name!r}", reason)], IS_CAUSAL + 1)
        expected = np.concatenate([_by_frame(own, array, call) for own in theirs])
        ours, expected = np.broadcast_arrays(
            ours if array.time else ours[call.steps - 1 :: call.steps], expected
        )
        finite = np.isfinite(expected)
        error, sizes = np.abs(ours[finite] - expected[finite]), np.abs(expected[finite])
        if rounds:
            # A last bit can change a decision, such as the likeliest class.
            allowed = APPROXIMATE_TOLERANCE * max(0.01, float(np.linalg.norm(sizes)))
            agrees = array.dtype != "float32" or np.linalg.norm(error) <= allowed
        else:
            agrees = (error <= TOLERANCE * sizes.max(initial=0.01)).all()
        if not agrees:
            reason = (
                f"on random frames a stream would differ from its source by {error.max():.2g}, so the source "
                "keeps a state, or reads its input, in a way that a stream cannot follow"
            )
            raise ObstacleError([(f"the output {name!r}", reason)], IS_CAUSAL + 1)
