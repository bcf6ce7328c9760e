"""Where each value of a plan lies in the device's memory.

Every value has a float32 tensor (slots, directions, size). All tokens of a call are one block of the plan.
They are numbered step by step, with the rows in order of falling length.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from gatewise.graph.node import VIEWS, Node, viewed
from gatewise.graph.plan import Plan
from gatewise.graph.schedule import Loop, Phase, Scope, Stage


class Slot(StrEnum):
    """Which slot of a tensor holds the value for a token."""

    TOKEN = "at_token"
    FOLLOWING = "at_following"  # the row's next token, or after its last one `tokens + row`
    BEFORE = "at_before"  # one of two slots for each row, which swap at every step
    AFTER = "at_after"  # the other one
    LANE = "at_lane"  # scratch of whoever works on the token; while stepping, that is its row
    PLACE = "at_place"  # the token's position in the caller's tensors
    SEQUENCE = "at_sequence"  # its row's position there
    SHARED = "at_shared"


_LEAVES = {
    **dict.fromkeys(("input", "flag", "output", "output_gradient", "input_gradient"), Slot.PLACE),
    "mask": Slot.SEQUENCE,
    "parameter": Slot.SHARED,
    "saved": Slot.TOKEN,
    "running_sum": Slot.LANE,
    "carry": Slot.AFTER,
    "next_carry": Slot.BEFORE,
}


class Carry(NamedTuple):
    """Names the tensor that holds a state's gradient."""

    state: Node

    @property
    def size(self) -> int:
        return self.state.size


Home = Node | Carry


class Location(NamedTuple):
    """Element (i, j) of a value is `offset + i * distance + j` in its slot of the tensor `home`."""

    home: Home
    slot: Slot
    offset: int
    distance: int


def loaded(loop: Loop) -> list[Node]:
    """The values that `loop` takes from memory."""
    computed = set(loop.nodes)
    operands = [arg for node in loop.nodes for arg in node.args] + [write.value for write in loop.writes]
    return [node for node in dict.fromkeys(operands) if node not in computed and node.op != "constant"]


def touched(stages: Iterable[Stage]) -> Iterator[Node]:
    """All that `stages` read or write, except the matrices of products."""
    for stage in stages:
        for node, place in stage.products:
            yield from (node.args[0], *node.args[2:], place)
        for loop in stage.loops:
            yield from (*loaded(loop), *(write.place for write in loop.writes))


class Layout:
    def __init__(self, plan: Plan) -> None:
        self.plan, stages = plan, plan.schedule.stages
        factors = [
            factor for pairs in plan.weight_gradient_factors.values() for pair in pairs for factor in pair
        ]
        later = [*touched(stages[Phase.BACKWARD] + stages[Phase.AFTER]), *factors]
        self.keeps_history = any(viewed(node).op == "state" for node in later)
        everything = [*touched(stages[Phase.BEFORE] + stages[Phase.FORWARD]), *later]
        self.slots = {location.home: location.slot for location in map(self.locate, everything)}
        # Phases that take all tokens at once have lanes of their own, whatever the number of rows.
        self.in_whole_phases = {
            self.locate(node).home for node in touched(stages[Phase.BEFORE] + stages[Phase.AFTER])
        }

    def locate(self, node: Node) -> Location:
        if node.op in VIEWS:
            whole = self.locate(node.args[0])
            if node.op == "slice":
                return whole._replace(offset=whole.offset + node.attr)
            return whole._replace(distance=node.width)
        return Location(*self._home(node), 0, node.width)

    def _home(self, node: Node) -> tuple[Home, Slot]:
        states = self.plan.step.states
        if node.op == "state":
            return node, Slot.TOKEN if self.keeps_history else Slot.BEFORE
        if node.op == "next_state":
            return states[node.attr], Slot.FOLLOWING if self.keeps_history else Slot.AFTER
        if node.op in ("carry", "next_carry"):
            return Carry(states[node.attr]), _LEAVES[node.op]
        if not node.args:
            return node, _LEAVES[node.op]
        return node, Slot.TOKEN if self.plan.schedule.buffers[node] is Scope.BLOCK else Slot.LANE
