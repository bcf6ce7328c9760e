"""Where each value of a plan lies in the device's memory.

Every value has a float32 tensor (slots, directions, size). All row-steps of a call are one block of the plan.
They are numbered step by step, with the rows in order of falling length.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan
from gatewise.graph.planning.schedule import Phase, Scope, Stage


class Slot(StrEnum):
    """Which slot of a tensor holds the value for a row-step."""

    ROW_STEP = "at_row_step"
    FOLLOWING = "at_following"  # the row's next row-step, or after its last one `count + row`
    BEFORE = "at_before"  # one of two slots for each row, which swap at every step
    AFTER = "at_after"  # the other one
    LANE = "at_lane"  # scratch of whoever works on the row-step; while stepping, that is its row
    POSITION = "at_position"  # the row-step's position in the caller's tensors
    SEQUENCE = "at_sequence"  # its row's position there
    SHARED = "at_shared"


_LEAVES = {
    **dict.fromkeys((Op.INPUT, Op.FLAG, Op.OUTPUT, Op.OUTPUT_GRADIENT, Op.INPUT_GRADIENT), Slot.POSITION),
    Op.MASK: Slot.SEQUENCE,
    Op.PARAMETER: Slot.SHARED,
    Op.SAVED: Slot.ROW_STEP,
    Op.RUNNING_SUM: Slot.LANE,
    Op.CARRY: Slot.AFTER,
    Op.NEXT_CARRY: Slot.BEFORE,
}


class Carry(NamedTuple):
    """Names the tensor that holds a state's gradient."""

    state: Node

    @property
    def size(self) -> int:
        return self.state.size


Home = Node | Carry


class Location(NamedTuple):
    """A value starts at `offset` in its slot of the tensor `home`."""

    home: Home
    slot: Slot
    offset: int


def touched(stages: Iterable[Stage]) -> Iterator[Node]:
    """All that `stages` read or write, except the matrices of products."""
    for stage in stages:
        for node, targets in stage.products:
            yield from (node.args[0], *node.args[2:], *targets)
        for loop in stage.loops:
            yield from (*loop.loaded, *loop.targets)


class Layout:
    def __init__(self, plan: Plan) -> None:
        self.plan, stages = plan, plan.schedule.stages
        factors = [
            factor for pairs in plan.weight_gradient_factors.values() for pair in pairs for factor in pair[:2]
        ]
        later = [*touched(stages[Phase.BACKWARD] + stages[Phase.AFTER]), *factors]
        self.keeps_history = any(node.base.op is Op.STATE for node in later)
        everything = [*touched(stages[Phase.BEFORE] + stages[Phase.FORWARD]), *later]
        self.slots = {location.home: location.slot for location in map(self.locate, everything)}
        # Phases that take all row-steps at once have lanes of their own, whatever the number of rows.
        self.in_whole_phases = {
            self.locate(node).home for node in touched(stages[Phase.BEFORE] + stages[Phase.AFTER])
        }

    def locate(self, node: Node) -> Location:
        return Location(*self._home(node.base), node.strided.offset)

    def _home(self, node: Node) -> tuple[Home, Slot]:
        states = self.plan.step.states
        if node.op is Op.STATE:
            return node, Slot.ROW_STEP if self.keeps_history else Slot.BEFORE
        if node.op is Op.NEXT_STATE:
            return states[node.index], Slot.FOLLOWING if self.keeps_history else Slot.AFTER
        if node.op in (Op.CARRY, Op.NEXT_CARRY):
            return Carry(states[node.index]), _LEAVES[node.op]
        if not node.args:
            return node, _LEAVES[node.op]
        return node, Slot.ROW_STEP if self.plan.schedule.buffers[node] is Scope.BLOCK else Slot.LANE
