"""Where a sequence kernel keeps things. All sizes and offsets count floats.

A worker takes one direction of one group of rows, a chunk of rows at a time. The members of a thread group
share a worker's `shared` scratch, and each has `private` scratch of its own. Scratch starts as garbage.

| In `shared` | Shape | Lasts for |
|---|---|---|
| packed, addends | a matrix in panels; a padded vector | the call |
| weight_gradients | a matrix's gradient, rows padded | the call |
| history | (row-steps + rows, size): the state at each; a step writes the next step's | a block |
| carries | (2, rows, size): state gradients, by the parity of the step | a chunk |
| buffers | (row-steps, size) for BLOCK scope, (rows, size) for STEP | a block, a step |

| In `private` | Shape | Lasts for |
|---|---|---|
| positions, rows | 64-bit tables: where each row-step of the block lies in the caller's tensors | a block |
| partial, totals | an element-wise parameter gradient | a block, the call |
| narrowed, packed_factors | a product's factor in bfloat16; both factors of a weight's gradient | a product |
| buffers | (size,) for ROW scope | a row-step |

What forward saves for a chunk is (row-steps, `saved_width`), then the state at the start of each block but
the first, as (blocks, rows, `state_width`). Backward only reads it.
"""

from itertools import accumulate

from gatewise.backends.cpu.codegen.arena import Arena
from gatewise.backends.cpu.matmul.matrices import Matrix
from gatewise.backends.cpu.target import KernelConfig, Storage, round_up
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan
from gatewise.graph.planning.schedule import Phase, Scope


def block_size(state_floats: int, matrix_floats: int, product_rows: int, config: KernelConfig) -> int:
    """The row-steps in a block: enough to repay a pass over the weights, and no more than that needs.

    `product_rows` are the fewest that a product has within one row-step, such as the pixels of an image.
    """
    budget = max(config.target.l2_bytes // 4 // config.itemsize, matrix_floats // 2)
    wanted = 96 if matrix_floats * config.itemsize <= config.target.l2_bytes else 256
    return max(3 if product_rows >= wanted else 16, min(wanted, budget // max(1, state_floats)))


def as_matrix(parameter: Node) -> tuple[int, int]:
    height = parameter.shape[0] if parameter.rank > 1 else 1
    return height, parameter.size // height


class SequenceMemory:
    def __init__(self, plan: Plan, config: KernelConfig, block: int, *, packs: bool) -> None:
        """A block holds the steps that start within `block` row-steps; a chunk has at most `block` rows."""
        self.block = block
        step, most = plan.step, 2 * block
        shared, private = Arena(config), Arena(config)

        self.packed: dict[Matrix, int] = {}
        self.addends: dict[Node, int] = {}
        for node in plan.schedule.products:
            (_, weight, *addend), product = node.args, node.product
            matrix = Matrix.of(weight, product, config)
            # Unpacked rows are read in whole vectors, so they have to hold at least one.
            is_short = not product.transposed and product.width < config.lanes
            if (packs or is_short or not product.is_plain) and matrix not in self.packed:
                self.packed[matrix] = shared.take(matrix.size).offset
            for vector in addend:
                if vector.op is Op.PARAMETER and vector not in self.addends:
                    self.addends[vector] = shared.take(vector.size + config.lanes).offset

        self.weight_gradients = {
            weight: shared.take(*as_matrix(weight)[::-1], spread=True)
            for weight in plan.weight_gradient_factors
        }
        self.history = [shared.take(state.size, most + block, spread=True) for state in step.states]
        backward = bool(plan.schedule.stages[Phase.BACKWARD])
        self.carries = [shared.take(state.size, 2 * block * backward, spread=True) for state in step.states]
        self.buffers = shared.take_buffers(plan.schedule.buffers, {Scope.BLOCK: most, Scope.STEP: block})
        self.buffers |= private.take_buffers(plan.schedule.buffers, {Scope.ROW: 1})

        self.positions, self.rows = (private.take(most * 8 // config.itemsize).offset for _ in range(2))
        if config.storage is Storage.BFLOAT16:
            depths = [node.product.depth for node in plan.schedule.products]
            self.narrowed = private.take(config.slots(max(depths, default=0)), most, spread=True)
        shapes = filter(config.packs_factors, map(as_matrix, plan.weight_gradient_factors))
        widths = [round_up(width, config.panel) + config.outer_piece for _, width in shapes]
        self.packed_factors = private.take(max(widths, default=0) * config.slots(most)).offset
        sums = dict.fromkeys(plan.sums.values())
        self.partial = {target: private.take(target.size).offset for target in sums}
        self.totals = {target: private.take(target.size).offset for target in sums}
        # A whole vector may be read from the last float of any region.
        self.shared, self.private = shared.size + config.line, private.size + config.line

        *self.saved_offsets, self.saved_width = accumulate((node.size for node in plan.saved), initial=0)
        *self.state_offsets, self.state_width = accumulate((state.size for state in step.states), initial=0)
