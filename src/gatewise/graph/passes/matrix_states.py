"""Find the recurrence on a large matrix state whose heads and columns do not interact.

Products by weights, and whatever mixes heads or columns, have to come before it or after it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from gatewise.graph import views
from gatewise.graph.node import Node, dependents, leaf, walk
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.axes import Resizer
from gatewise.graph.step import Step
from gatewise.graph.strides import dense_strides

# A smaller state is not worth keeping in the cache at the price of a pass over the inputs for each row.
_SMALLEST_STATE = 1024
# What passes in or out at each step has to be so many times smaller than the state.
_RATIO = 4


class Axis(NamedTuple):
    """An axis of the largest state, along which the recurrence falls apart."""

    size: int
    stride: int


class Part(NamedTuple):
    """A piece of a step. `inputs` and `outputs` are what those of its own `step` are in the whole one."""

    step: Step
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


class Parts(NamedTuple):
    """Only the `core` has states, and it has no parameters: what follows from those is a STATIC input of
    it."""

    before: Part | None
    core: Part
    after: Part | None
    axes: tuple[Axis, ...]
    # The elements of the largest state that are left in one head and column.
    height: int


def largest_state(step: Step) -> Node:
    return max(step.states, key=lambda state: state.size)


def follow(step: Step, state: Node, axis: Axis, new_size: int) -> tuple[Resizer, dict[Node, int]]:
    """An axis of `state` through the step, and its stride in each state that has it."""
    seeds = {state: axis.stride}

    def rename(node: Node, stride: int | None, shape: tuple[int, ...]) -> Node:
        return (
            leaf(Op.ARGUMENT, 0, shape)
            if node.args or node.op is Op.TABLE
            else leaf(node.op, f"{node.name} {stride}", shape)
        )

    while True:
        resizer = Resizer(step.states + step.roots, seeds, axis.size, new_size, rename, cut=True)
        pairs = [*resizer.leaves, *zip(step.states, map(resizer.strides.get, step.updates), strict=True)]
        found = {node: stride for node, stride in pairs if stride and node.op is Op.STATE}
        if found.keys() <= seeds.keys():
            return resizer, seeds
        seeds = found | seeds


def _takes_weights(node: Node) -> bool:
    return node.op in (Op.CONTRACT, Op.GATHER) and any(not a.batched and a.rank > 1 for a in node.args)


class _Search:
    """`early` nodes are computed before the recurrence, and `late` ones after it."""

    def __init__(self, step: Step) -> None:
        self.step, self.order = step, walk(step.roots)
        self.stepwise, self.most = dependents(self.order, step.states), largest_state(step).size // _RATIO
        self.early = {node for node in self.order if node not in self.stepwise and self._is_given(node)}
        self.late = dependents(self.order, filter(_takes_weights, self.stepwise))

    def _is_given(self, node: Node) -> bool:
        if node.op is Op.VIEW:
            return node.batched and prod(node.shape[a] for a in views.varying_axes(node)) < node.base.size
        is_fixed = not node.batched and node.op is not Op.CONSTANT
        return is_fixed or (not node.args and node.batched) or _takes_weights(node) or node.op is Op.GATHER

    def outputs(self, late: set[Node]) -> list[Node] | None:
        """What the recurrence has to give; None if it cannot do without `late`."""
        read = [arg.base for node in self.order if node in late for arg in node.args]
        read = [node for node in read if node in self.stepwise and node not in late]
        if not late.isdisjoint(self.step.updates) or any(node.size > self.most for node in read):
            return None
        return list(dict.fromkeys([*read, *(n for n in self.step.outputs if n in self.stepwise - late)]))

    def take(self, axis: Axis) -> bool:
        resizer, _ = follow(self.step, largest_state(self.step), axis, 1)
        late = self.late | dependents(self.order, (error.node for error in resizer.errors))
        early = {node for node, _ in resizer.leaves if node.args}
        is_small = all(node.size <= self.most and node not in self.stepwise for node in early)
        if not is_small or self.outputs(late) is None:
            return False
        self.late, self.early = late, self.early | early
        return True


def _part(step: Step, outputs: Sequence[Node], given: set[Node], *, is_core: bool = False) -> Part:
    """What computes `outputs` from the `given` nodes, each of which it takes without its repeats."""
    roots = [*outputs, *step.updates * is_core]
    order = walk(roots, given.__contains__)
    inputs, replacements = dict[Node, Node](), {}
    # Back ends expect a value for each step first.
    for node in sorted((n for n in order if n in given), key=lambda n: n.op in PER_SEQUENCE or not n.batched):
        axes = views.varying_axes(node)
        values, op = (
            views.permute(node, axes),
            Op.STATIC if not node.batched else Op.INPUT if node.args else node.op,
        )
        inputs.setdefault(values, leaf(op, f"input {len(inputs)}", values.shape))
        replacements[node] = views.spread(inputs[values], axes, node.shape)
    own = replace(step, inputs=tuple(inputs.values()), outputs=tuple(outputs))
    own = replace(own, parameters=()) if is_core else replace(own, states=(), updates=(), initial=())
    return Part(own.rewritten(replacements), tuple(inputs), tuple(outputs))


@lru_cache(maxsize=512)
def find_parts(step: Step) -> Parts | None:
    if not step.states or (state := largest_state(step)).rank < 2 or state.size < _SMALLEST_STATE:
        return None
    search = _Search(step)
    if search.outputs(search.late) is None or any(node.op is Op.LOOP for node in search.order):
        return None
    axes = tuple(filter(search.take, map(Axis, state.shape, dense_strides(state.shape))))
    height = state.size // prod(axis.size for axis in axes)
    if not axes or height < _RATIO:
        return None
    core = _part(step, search.outputs(search.late) or (), search.early, is_core=True)
    rest = [node for node in dict.fromkeys(step.outputs) if node not in core.outputs]
    after = _part(step, rest, {*core.outputs, *(n for n in search.early if n.batched)}) if rest else None
    taken = dict.fromkeys(core.inputs + (after.inputs if after else ()))
    computed = [node for node in taken if node.batched and node.args and node not in core.outputs]
    before = _part(step, computed, set(step.inputs)) if computed else None
    parts = [part.step for part in (before, core, after) if part]
    if any(n.size > search.most for n in computed) or any(
        not s.inputs or s.inputs[0].op in PER_SEQUENCE for s in parts
    ):
        return None
    return Parts(before, core, after, axes, height)
