"""Where a kernel keeps things. All sizes and offsets count floats.

A worker takes one direction of one group of rows, a chunk of rows at a time. A team of threads shares a
worker's `shared` scratch, and each thread has `private` scratch of its own. Scratch starts as garbage.

| In `shared` | Shape | Lasts for |
|---|---|---|
| packed | a matrix in panels, or a padded vector | the call |
| weight_gradient_factors | a matrix's gradient, rows padded | the call |
| history | (tokens + rows, size): each token's state; a step writes the next step's | a block |
| carries | (2, rows, size): state gradients, by the parity of the step | a chunk |
| buffers | (tokens, size) for BLOCK scope, (rows, size) for STEP | a block, a step |

| In `private` | Shape | Lasts for |
|---|---|---|
| tokens, rows | 64-bit tables: where each token of the block lies in the caller's tensors | a block |
| partial, totals | an element-wise parameter gradient | a block, the call |
| narrowed, narrowed_outer | factors in bfloat16 pairs | a product |
| buffers | (size,) for ROW scope | a token |

What forward saves for a chunk is (tokens, `saved_width`), then the state at the start of each block but the
first, as (blocks, rows, `state_width`). Backward only reads it.
"""

from itertools import accumulate
from typing import NamedTuple

from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.node import Node, viewed
from gatewise.graph.plan import Plan
from gatewise.graph.schedule import Phase, Scope
from gatewise.graph.step import Step


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Region(NamedTuple):
    offset: int
    stride: int


class Arena:
    def __init__(self, format: KernelConfig) -> None:
        self.line, self.size = format.line, 0

    def take(self, width: int, count: int = 1, *, spread: bool = False) -> Region:
        """Room for `count` rows, each on cache lines of its own."""
        stride = round_up(width, self.line)
        # Rows an odd number of lines apart fall into different cache sets.
        if spread and stride % (4 * self.line) == 0:
            stride += self.line
        region = Region(self.size, stride)
        self.size += stride * count
        return region


def block_tokens(step: Step, matrix_floats: int, format: KernelConfig) -> int:
    """The tokens in a block: enough to repay a pass over the weights, and no more than that needs."""
    state_floats = sum(state.size for state in step.states)
    budget = max(format.target.l2_bytes // 4 // format.itemsize, matrix_floats // 2)
    wanted = 96 if matrix_floats * format.itemsize <= format.target.l2_bytes else 256
    return max(16, min(wanted, budget // max(1, state_floats)))


class Memory:
    def __init__(self, plan: Plan, format: KernelConfig, block: int, *, packs: bool) -> None:
        """A block holds the steps that start within `block` tokens; a chunk has at most `block` rows."""
        self.block = block
        step, tokens = plan.step, 2 * block
        shared, private = Arena(format), Arena(format)

        self.packed: dict[tuple[Node, bool], int] = {}
        self.addends: dict[Node, int] = {}
        for node in plan.schedule.products:
            x, weight, *addend = node.args
            # Unpacked rows are read in whole vectors, so they have to hold at least one.
            if (packs or (not node.attr and node.width < format.lanes)) and (
                weight,
                node.attr,
            ) not in self.packed:
                self.packed[weight, node.attr] = shared.take(
                    round_up(node.width, format.panel) * format.slots(x.width)
                ).offset
            for vector in addend:
                if viewed(vector).op == "parameter" and vector not in self.addends:
                    self.addends[vector] = shared.take(vector.width).offset

        self.weight_gradient_factors = {
            weight: shared.take(weight.width, weight.shape[0], spread=True)
            for weight in plan.weight_gradient_factors
        }
        self.history = [shared.take(state.size, tokens + block, spread=True) for state in step.states]
        backward = bool(plan.schedule.stages[Phase.BACKWARD])
        self.carries = [shared.take(state.size, 2 * block * backward, spread=True) for state in step.states]
        self.buffers = {
            node: private.take(node.size)
            if scope is Scope.ROW
            else shared.take(node.size, tokens if scope is Scope.BLOCK else block, spread=True)
            for node, scope in plan.schedule.buffers.items()
        }

        self.tokens, self.rows = (private.take(tokens * 8 // format.itemsize).offset for _ in range(2))
        if format.bfloat16:
            depths = [node.args[0].width for node in plan.schedule.products]
            widths = [
                round_up(weight.width, format.panel) + format.panel for weight in plan.weight_gradient_factors
            ]
            self.narrowed = private.take(format.slots(max(depths, default=0)), tokens, spread=True)
            self.narrowed_outer = private.take(max(widths, default=0) * format.slots(tokens)).offset
        sums = dict.fromkeys(plan.sums.values())
        self.partial = {place: private.take(place.size).offset for place in sums}
        self.totals = {place: private.take(place.size).offset for place in sums}
        # A whole vector may be read from the last float of any region.
        self.shared, self.private = shared.size + format.line, private.size + format.line

        *self.saved_offsets, self.saved_width = accumulate((node.size for node in plan.saved), initial=0)
        *self.state_offsets, self.state_width = accumulate((state.size for state in step.states), initial=0)
