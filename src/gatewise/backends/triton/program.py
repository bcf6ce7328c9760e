"""A plan as launches.

While its matrices fit the GPU's caches, a phase that goes through time is one launch. Past that, each step
is torch's product and a fused kernel. What needs no earlier step is done that way for all row-steps at once.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from gatewise.backends.triton.batch_tables import BatchTables
from gatewise.backends.triton.kernel import Kernel
from gatewise.backends.triton.layout import Layout, Slot
from gatewise.backends.triton.loops import TILE, reduced_axis
from gatewise.backends.triton.operations import OPERATIONS
from gatewise.backends.triton.products import Packed, operand_type
from gatewise.backends.triton.source import power_of_two
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan, plan_backward, plan_forward
from gatewise.graph.planning.saving import choose_saved
from gatewise.graph.planning.schedule import Call, Loop, Mode, Phase, Stage
from gatewise.graph.step import Step

Tensors = dict[Hashable, Tensor]

# Every program reads all of a step's matrices. Past this, that is likely to take longer than two launches.
ONE_LAUNCH_BYTES = 2 << 20
# Row-steps in work at a time in the phases that take them all. Each needs scratch of its own.
LANES = 2048
# Few rows a program spread a batch over more processors, until there are no idle ones left.
_FEW_ROWS, _MANY_ROWS, _PROCESSORS = 4, 16, 128
# Within a row-step's value, offsets are 32-bit.
_MOST_VALUES = 1 << 30


def _unsupported(plan: Plan) -> Iterator[str]:
    for item in plan.schedule.items():
        if isinstance(item, Call):
            if item.node.op is not Op.PRODUCT:
                yield item.node.op.value
            elif not item.node.product.is_plain:
                yield "a product with heads or several rows, such as a convolution"
            continue
        yield from (node.op.value for node in item.nodes if node.op not in OPERATIONS)
        for write in item.writes:
            if write.mode is Mode.ADD and write.target.args:
                yield "the gradient of a strided or overlapping view"
            if reduced_axis(write) == 0 and any(write.positions.strides[:-1]):
                yield "a sum over one inner axis of three or more"


def _check_supported(plan: Plan) -> None:
    if lacking := sorted(set(_unsupported(plan))):
        raise ValueError(f"backend='triton' cannot run this cell: it lacks {'; '.join(lacking)}")


class Program:
    """`precision` is that of the products inside kernels: "float32", "tf32" or "bfloat16"."""

    def __init__(self, plan: Plan, precision: str) -> None:
        _check_supported(plan)
        self.plan, self.layout, self.precision = plan, Layout(plan), precision
        if any(home.size > _MOST_VALUES for home in self.layout.slots):
            raise ValueError(
                f"backend='triton' cannot run this cell: it has a value of over {_MOST_VALUES:,} numbers"
            )
        self._kernels: dict[tuple, Kernel] = {}

    def _matrices(self, phase: int) -> set[Packed]:
        stages = self.plan.schedule.stages[phase]
        return {
            Packed(node.args[1], node.product.transposed) for stage in stages for node, _ in stage.products
        }

    def is_one_launch(self, phase: int) -> bool:
        size = sum(packed.weight.size for packed in self._matrices(phase))
        fits = size * operand_type(self.precision).itemsize <= ONE_LAUNCH_BYTES
        return fits and phase in (Phase.FORWARD, Phase.BACKWARD)

    def kernels(self, phase: int, sequences: int) -> list[Kernel | None]:
        """The kernel of a phase that is one launch, or one for each stage, with None for products."""
        stages, whole = self.plan.schedule.stages[phase], self.is_one_launch(phase)
        if not (whole and stages):
            return [
                self._kernel((phase, index), [stage], "row_steps", _filling_rows([stage]))
                if stage.loops
                else None
                for index, stage in enumerate(stages)
            ]
        rows = _filling_rows(stages)
        if self._matrices(phase):
            rows = _FEW_ROWS if sequences <= _FEW_ROWS * _PROCESSORS else _MANY_ROWS
        return [self._kernel((phase,), stages, Phase(phase).name.lower(), rows)]

    def _kernel(self, key: tuple, stages: Sequence[Stage], frame: str, rows: int) -> Kernel:
        if (key, rows) not in self._kernels:
            self._kernels[key, rows] = Kernel(self.layout, stages, frame, rows, self.precision)
        return self._kernels[key, rows]

    def run(self, tables: BatchTables, memory: Tensors) -> None:
        """`memory` has the tensor of each home in the layout, and of each parameter."""
        for phase, stages in self.plan.schedule.stages.items():
            kernels = self.kernels(phase, tables.rows * tables.directions)
            if kernels and kernels[0] and self.is_one_launch(phase):
                for packed in self._matrices(phase):
                    memory[packed] = packed.pack(memory[packed.weight], self.precision)
                _launch(kernels[0], tables, memory, tables.rows, 0, 0, 0)
                continue
            spans, most = list(enumerate(tables.steps)), tables.rows
            if phase in (Phase.BEFORE, Phase.AFTER):
                spans, most = [(0, (0, tables.count))], LANES
            for step, (first, count) in reversed(spans) if phase == Phase.BACKWARD else spans:
                for stage, kernel in zip(stages, kernels, strict=True):
                    if kernel:
                        _launch(kernel, tables, memory, min(count, most), first, count, step)
                    for product in stage.products:
                        self._multiply(product, tables, memory, first, count, step)

    def matrix(
        self, node: Node, tables: BatchTables, memory: Tensors, first: int, count: int, step: int
    ) -> Tensor:
        """(directions, count, width): a vector's values for the row-steps from `first` on, without a copy."""
        home, slot, offset = self.layout.locate(node)
        starts = {
            Slot.ROW_STEP: first,
            Slot.BEFORE: step % 2 * tables.rows,
            Slot.AFTER: (step + 1) % 2 * tables.rows,
        }
        tensor, start = memory[home], starts.get(slot, 0)
        distance = 0 if slot is Slot.SHARED else tables.directions * home.size
        shape, strides = (tables.directions, count, node.size), (home.size, distance, 1)
        return tensor.as_strided(shape, strides, tensor.storage_offset() + start * distance + offset)

    def _multiply(self, product: Call, tables: BatchTables, memory: Tensors, *span: int) -> None:
        x, weight, *addends = product.node.args
        left, out, *added = (
            self.matrix(node, tables, memory, *span) for node in (x, *product.targets, *addends)
        )
        right = Packed(weight, product.node.product.transposed).view(memory[weight])
        if added:
            torch.baddbmm(added[0], left, right, out=out)
        else:
            torch.bmm(left, right, out=out)


def _filling_rows(stages: Sequence[Stage]) -> int:
    """Rows enough to give each thread a value, for a kernel without products."""
    largest = max(
        (prod(loop.shape) for stage in stages for loop in stage.loops if isinstance(loop, Loop)), default=1
    )
    return min(max(TILE // 4 // power_of_two(largest), 1), _MANY_ROWS)


def _launch(kernel: Kernel, tables: BatchTables, memory: Tensors, lanes: int, *span: int) -> None:
    grid = (-(-lanes // kernel.rows), tables.directions)
    kernel.launch(grid, (tables.rows, tables.directions, *span), tables.arguments, memory)


saved_values = lru_cache(maxsize=512)(choose_saved)


@lru_cache(maxsize=512)
def forward_program(step: Step, precision: str, saving: bool) -> Program:
    return Program(plan_forward(step, saved_values(step) if saving else ()), precision)


@lru_cache(maxsize=512)
def backward_program(step: Step, precision: str, wanted: tuple[Node, ...]) -> Program:
    return Program(plan_backward(step, saved_values(step), wanted), precision)
