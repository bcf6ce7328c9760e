"""The words through which Python calls a tiled kernel, and the kernel's scratch, which counts floats.

A work item is one tile of one row. After the header comes the count of each split, then the words of each
tensor: its address, its `Strides`, and a stride for each split. A piece of a tensor is dense.

- Forward: inputs, initial states, outputs, final states.
- Backward: inputs, initial states, the gradients of the outputs and of the final states, and those of the
  initial states and of the wanted inputs.

Forward saves nothing. Backward first goes through the steps again to keep the state at the start of each
block, and then replays each block into the second cache.
"""

from enum import IntEnum, auto

from gatewise.backends.cpu.codegen.arena import Arena, Region
from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan
from gatewise.graph.planning.schedule import Phase, Scope


class Header(IntEnum):
    BOUNDS = 0  # the first item of each member, and the number of items
    TIMES = auto()  # for each step, what its time stride is multiplied by
    ROWS = auto()  # for each row: its number among the states, its number among the steps, and its length
    REVERSE = auto()
    SCRATCH = auto()
    SCRATCH_STRIDE = auto()  # between members
    END = auto()


class Strides(IntEnum):
    COPIES = 1  # members that add to one gradient have copies of it, which they take in turn
    COPY = auto()
    TIME = auto()
    ROW = auto()
    END = auto()


def block_steps(state_floats: int, config: KernelConfig) -> int:
    return max(6, min(32, config.target.l2_bytes // 4 // (state_floats * config.itemsize)))


class PlanMemory:
    """A `Region` has a row for each step of a block, or a stride of 0.

    With `history`, the states of all steps stay. Otherwise a state is overwritten where that is safe, and
    else has two rows, which steps take in turn; and so has a carry.
    """

    def __init__(self, plan: Plan, arena: Arena, block: int, *, history: bool) -> None:
        schedule = plan.schedule
        self.regions = arena.take_buffers(schedule.buffers, {Scope.BLOCK: block})
        for node, region in arena.take_buffers(schedule.buffers, {Scope.STEP: 1, Scope.ROW: 1}).items():
            self.regions[node] = region._replace(stride=0)

        def room(old: Node, new: Node, phase: Phase) -> Region:
            if schedule.can_overwrite(old, new, phase):
                return arena.take(old.size)._replace(stride=0)
            return arena.take(old.size, 2, spread=True)

        self.has_history, self.states, self.carries = history, list[Region](), list[Region]()
        for index, state in enumerate(plan.step.states):
            following, *carries = (
                leaf(op, index, state.shape) for op in (Op.NEXT_STATE, Op.CARRY, Op.NEXT_CARRY)
            )
            if history:
                self.states.append(arena.take(state.size, block + 1, spread=True))
                self.carries.append(room(carries[0], carries[1], Phase.BACKWARD))
            else:
                self.states.append(room(state, following, Phase.FORWARD))


class TiledMemory:
    """One member's. The checkpoints, whose number follows the steps, come after `size`."""

    def __init__(self, forward: Plan, backward: Plan | None, config: KernelConfig) -> None:
        arena, checkpoint, states = Arena(config), Arena(config), forward.step.states
        self.block = block_steps(sum(state.size for state in states), config)
        self.forward = PlanMemory(forward, arena, self.block, history=False)
        self.backward = PlanMemory(backward, arena, self.block, history=True) if backward else None
        self.checkpoint_offsets = [checkpoint.take(state.size).offset for state in states]
        self.size, self.checkpoint_size = arena.size + config.line, checkpoint.size if backward else 0
