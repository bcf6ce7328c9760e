"""What a stream's kernel is made from, the words through which it is called, and the layout of its scratch.

| Memory | Holds | Shared |
|---|---|---|
| weights | parameters and packed matrices; only read | by all streams of a model |
| state | (rows, `state_size`), each row its states side by side | no |
| scratch | inputs, states and stored nodes for a block of row-steps; means nothing between calls | no |

Inputs and outputs are contiguous, and unless `ALONG_TIME` (steps, rows, size).
A null input stands for its default.
"""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from gatewise.backends.cpu.codegen.arena import Arena, Region
from gatewise.backends.cpu.matmul.matrices import Matrix
from gatewise.backends.cpu.stream.weights import WeightLayout, uses_of_parameters
from gatewise.backends.cpu.target import KernelConfig, Storage
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import plan_stream
from gatewise.graph.planning.schedule import Scope
from gatewise.graph.step import Step

_BLOCK, _BLOCK_FLOATS = 96, 3 << 19


class Word(IntEnum):
    """The arguments of `advance`. The addresses of the inputs and then of the outputs follow."""

    WEIGHTS = 0
    SCRATCH, STATE, ROWS, STEPS = auto(), auto(), auto(), auto()
    CHOSEN = auto()  # the state's row for each of ROWS, or null for the first ones
    MEMBERS = auto()
    TOGETHER = auto()  # whether the members share each step, or each has rows of its own
    POOL = auto()  # `parallel_for`, or null to run all members on this thread
    ALONG_TIME = auto()  # whether inputs with a `time_stride` are (rows, ..., steps, time stride)
    END = auto()


CALL_SIZES = Word.STEPS, Word.ROWS, Word.ALONG_TIME


class InputSpec(NamedTuple):
    """An input with `bounds` is given as integers, from the first bound to before the second."""

    bounds: tuple[int, int] | None
    default: float | None
    time_stride: int = 0


class StreamProgram:
    """`step` is lowered."""

    def __init__(
        self, step: Step, config: KernelConfig, storage: Storage, inputs: Sequence[InputSpec]
    ) -> None:
        self.step, self.config, self.inputs = step, config, tuple(inputs)
        self.weights = WeightLayout(step, config, storage)
        *self.state_offsets, self.state_size = accumulate((state.size for state in step.states), initial=0)
        self.matrices = [key for key in self.weights.offsets if isinstance(key, Matrix)]

    @property
    def key(self) -> str:
        return repr((self.step.digest, self.inputs, self.weights.storage))

    @property
    def outgrows_cache(self) -> bool:
        """Whether the matrices do not stay in one core's L2 cache."""
        return 4 * sum(matrix.size for matrix in self.matrices) > self.config.target.l2_bytes * 3 // 4

    @cached_property
    def work(self) -> int:
        """The multiply-adds of one row-step, roughly."""
        return sum(node.size * use.rows for node, use in uses_of_parameters(self.step.roots) if use)

    @cached_property
    def block(self) -> int:
        """The row-steps that share a pass over the weights. Convolutions share it among their own rows."""
        shared = sum(node.size for node, use in uses_of_parameters(self.step.roots) if use and use.rows == 1)
        values = sum(node.size for node in walk(self.step.roots) if node.batched and node.op is not Op.VIEW)
        return max(1, min(_BLOCK, max(_BLOCK_FLOATS, shared) // max(1, values))) if shared >= values else 1


class StreamMemory:
    """The scratch for blocks of up to `block` row-steps.

    Each member has `private` floats after the `shared`.
    """

    def __init__(self, program: StreamProgram, block: int) -> None:
        step, self.block = program.step, block
        self.schedule = plan_stream(step, "many" if block > 1 else "one").schedule
        shared, private = Arena(program.config), Arena(program.config)
        self.regions: dict[Node, Region] = {
            node: shared.take(node.size, block, spread=block > 1) for node in step.inputs
        }
        for index, state in enumerate(step.states):
            # A block keeps the state at each row-step. One row-step works on the caller's, in place if it
            # can.
            if block > 1 or not self.schedule.can_overwrite(state, leaf(Op.NEXT_STATE, index, state.shape)):
                self.regions[state] = shared.take(state.size, 2 * block if block > 1 else 1, spread=block > 1)
        if block > 1:
            self.regions |= shared.take_buffers(
                self.schedule.buffers, {Scope.BLOCK: block, Scope.STEP: block}
            )
            self.regions |= private.take_buffers(self.schedule.buffers, {Scope.ROW: 1})
        else:
            self.regions |= shared.take_in_turn(self.schedule)
        slots = max(
            (matrix.slots for matrix in program.matrices if matrix.config.storage is Storage.INT8), default=0
        )
        self.quantised, self.scales = private.take(slots, block), private.take(block * bool(slots)).offset
        self.turn = private.take(1).offset
        # A whole vector may be read from the last float of any region.
        self.shared, self.private = shared.size + shared.line, private.size
