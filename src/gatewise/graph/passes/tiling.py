"""Cut a recurrence into tiles: one head, and as many columns as stay in the first cache through all steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.axes import Stride, locate
from gatewise.graph.passes.factoring import with_small_factors_first
from gatewise.graph.passes.lowering import lower
from gatewise.graph.passes.matrix_states import Axis, follow, largest_state
from gatewise.graph.step import Step


class Split(NamedTuple):
    """An axis as `pieces` of `width`."""

    pieces: int
    width: int


class Source(NamedTuple):
    """The value that a tile's is a piece of, by its position, and where each split's axis lies in it.

    Each stride counts within the piece that the earlier splits leave.
    """

    position: int
    strides: tuple[Stride, ...] = ()

    def split(self, stride: Stride) -> "Source":
        return Source(self.position, (*self.strides, stride))


class Tiling(NamedTuple):
    """`step` is one tile's, and lowered. What is left of the last split's axis comes last in each value."""

    step: Step
    splits: tuple[Split, ...]
    states: list[Source]
    inputs: list[Source]
    outputs: list[Source]


def _columns(size: int, height: int, lanes: int, room: int) -> int:
    """The width of a tile: the widest in whole vectors that fits the room, but not a narrow one."""
    if size < lanes // 2 or height * lanes > room:
        return 1
    widths = [width for width in range(min(size, 4 * lanes), size + 1) if size % width == 0]
    widths = [width for width in widths if width % lanes == 0] or widths
    return max((width for width in widths if width * height <= room), default=widths[0])


def _split(tiling: Tiling, state: int, axis: Axis, width: int) -> Tiling:
    step = tiling.step
    resizer, seeds = follow(step, step.states[state], axis, width)
    own = [resizer.checked().strides.get(node) for node in step.outputs]
    outputs = tuple(map(resizer.get, step.outputs, own))
    states, updates = (
        tuple(map(resizer.get, nodes, map(seeds.get, step.states))) for nodes in (step.states, step.updates)
    )
    read = set(walk(outputs + updates))
    inputs = {
        new: (old, at) for (old, at), new in resizer.leaves.items() if old.op is not Op.STATE and new in read
    }
    if any(old not in step.inputs for old, _ in inputs.values()):
        raise views.ShapeError("the axis cannot be followed to the inputs")
    return Tiling(
        Step(tuple(inputs), tuple(new.base for new in states), (), outputs, updates, step.initial),
        (*tiling.splits, Split(axis.size // width, width)),
        [source.split(seeds.get(old)) for source, old in zip(tiling.states, step.states, strict=True)],
        [tiling.inputs[step.inputs.index(old)].split(stride) for old, stride in inputs.values()],
        list(map(Source.split, tiling.outputs, own)),
    )


def _with_columns_last(tiling: Tiling) -> Step:
    """So that vectors lie along the columns, and sums over the other axes need no shuffles."""
    step, width = tiling.step, tiling.splits[-1].width

    def moved(node: Node, source: Source) -> Node:
        if (stride := source.strides[-1]) is None or width == 1:
            return views.squeeze(node)
        whole = node.size // (stride * width), width, stride
        axis, inner = locate(node.shape, stride, width) or (-1, 0)
        if inner == 1 and node.shape[axis] == width:
            return views.squeeze(views.move_axis(node, axis, -1))
        return views.squeeze(views.move_axis(views.reshape(node, whole), 1, -1))

    def new_leaves(nodes: Sequence[Node], sources: Sequence[Source]) -> tuple[Node, ...]:
        found = []
        for at, (node, source) in enumerate(zip(nodes, sources, strict=True)):
            turned = moved(node, source)
            found.append(leaf(node.op, f"tile {node.op} {at}", turned.shape))
            replacements[node] = views.reshape(
                views.permute(found[-1], turned.strided.memory_order()), node.shape
            )
        return tuple(found)

    replacements: dict[Node, Node] = {}
    inputs, states = new_leaves(step.inputs, tiling.inputs), new_leaves(step.states, tiling.states)
    roots = map(moved, build.substitute(step.roots, replacements), tiling.outputs + tiling.states)
    return replace(step.with_roots(roots), inputs=inputs, states=states)


@lru_cache(maxsize=512)
def tile(step: Step, axes: tuple[Axis, ...], lanes: int, room: int) -> Tiling | None:
    """For the core of some `Parts`. A tile's state should take at most `room` floats."""
    whole = (list(map(Source, range(len(nodes)))) for nodes in (step.states, step.inputs, step.outputs))
    tiling, height = Tiling(step, (), *whole), largest_state(step).size // prod(axis.size for axis in axes)
    try:
        for axis in axes:
            width = _columns(axis.size, height, lanes, room) if axis is axes[-1] else 1
            tiling = _split(tiling, step.states.index(largest_state(step)), axis, width)
    except views.ShapeError:
        return None
    lowered = lower(with_small_factors_first(_with_columns_last(tiling)))
    return None if lowered.expressions else tiling._replace(step=lowered.step)
