"""Leave the length that a step attends over open until its kernel runs, and fill it in again."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gatewise.graph import views
from gatewise.graph.node import Body, Node, make, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.axes import AxisError, Resizer
from gatewise.graph.step import LEAF_FIELDS, ROOT_FIELDS, Step
from gatewise.graph.strides import DYNAMIC, at_length, dense_strides


def with_dynamic_length(step: Step) -> tuple[Step, int]:
    """The step with `DYNAMIC` for one axis of its STATIC matrices, and that axis's size; or as it is, and
    0."""
    matrices = [node for node in step.inputs if node.op is Op.STATIC and node.rank > 1]
    # Features come last, and heads before the length.
    candidates = [(node, axis) for node in matrices for axis in reversed(range(node.rank - 1))]
    candidates += [(node, node.rank - 1) for node in matrices]
    found, length, seeds = step, 0, dict[Node, int]()
    for node, axis in candidates:
        if node not in seeds and length in (0, node.shape[axis]):
            with suppress(views.ShapeError):
                found, seeds = _resized(
                    step, seeds | {node: dense_strides(node.shape)[axis]}, node.shape[axis]
                )
                length = node.shape[axis]
    return found, length


def _resized(step: Step, seeds: dict[Node, int], length: int) -> tuple[Step, dict[Node, int]]:
    """Also the stride of the axis in each leaf that turns out to have it."""
    leaves = step.states + step.inputs + step.parameters
    while True:
        resizer = Resizer(leaves + step.roots, seeds, length, DYNAMIC, sums=True).checked()
        found = {node: stride for node, stride in resizer.leaves if stride}
        found |= {
            old: own
            for old, new in zip(step.states, step.updates, strict=True)
            if (own := resizer.strides.get(new))
        }
        if weights := [node for node in found if node.op is Op.PARAMETER]:
            raise AxisError(weights[0])
        if found.keys() <= seeds.keys():
            break
        seeds = found | seeds
    fields = {
        field: tuple(resizer.get(node, seeds.get(node)).base for node in getattr(step, field))
        for field in LEAF_FIELDS
    }
    outputs = (resizer.get(node, resizer.strides.get(node)) for node in step.outputs)
    updates = (resizer.get(new, seeds.get(old)) for old, new in zip(step.states, step.updates, strict=True))
    return replace(step, **fields, outputs=tuple(outputs), updates=tuple(updates)), seeds  # type: ignore[arg-type]


@lru_cache(maxsize=128)
def with_length(step: Step, length: int) -> Step:
    """The inverse, also for a lowered step."""
    if not length:
        return step
    fields = LEAF_FIELDS + ROOT_FIELDS
    new = _at_length([node for field in fields for node in getattr(step, field)], length)
    return replace(step, **{field: tuple(new[node] for node in getattr(step, field)) for field in fields})  # type: ignore[arg-type]


def _at_length(roots: Sequence[Node], length: int) -> dict[Node, Node]:
    def filled(value: Any) -> Any:
        if isinstance(value, Body):
            inner = _at_length(value.arguments + value.results, length)
            arguments, results = (tuple(map(inner.__getitem__, nodes)) for nodes in value[:2])
            return value._replace(arguments=arguments, results=results)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(filled, value))
        return at_length(value, length) if type(value) is int else value

    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = make(
            node.op, tuple(new[arg] for arg in node.args), filled(node.shape), filled(node.attribute)
        )
    return new
