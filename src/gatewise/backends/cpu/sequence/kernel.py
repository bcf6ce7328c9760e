"""Compiled kernels as Python calls them. Callers pass addresses, and answer for what lies there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from struct import Struct
from typing import TYPE_CHECKING

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.runtime import library, pool, threads
from gatewise.backends.cpu.sequence.arguments import Header, Pass
from gatewise.backends.cpu.sequence.memory import SequenceMemory, block_size
from gatewise.backends.cpu.sequence.partition import Costs, Partition
from gatewise.backends.cpu.target import KernelConfig, Storage, default_target
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.planning.plan import Plan, plan_backward, plan_forward
from gatewise.graph.planning.saving import choose_saved
from gatewise.graph.planning.schedule import Phase
from gatewise.graph.step import Step
from gatewise.graph.strides import TYPICAL_LENGTH, at_length

if TYPE_CHECKING:
    from llvmlite import ir

# Up to this many row-steps, a call reads the weights where they lie instead of packing them.
_UNPACKED = 8


@cache
def _packer(words: int) -> Callable[..., bytes]:
    return Struct(f"{8 * Header.SCRATCH}s{2 + words}Q").pack


class Kernel:
    def __init__(
        self, plan: Plan, config: KernelConfig, block: int, packs: bool, kind: Pass, key: str
    ) -> None:
        memory = SequenceMemory(plan, config, block, packs=packs)
        self._shared_bytes, self._private_bytes = (
            memory.shared * config.itemsize,
            memory.private * config.itemsize,
        )
        leaves = plan.step.inputs + plan.step.parameters
        written = {*plan.weight_gradient_factors, *plan.sums}
        self._inputs = [leaves.index(node) for node in plan.wanted if node.op is Op.INPUT]
        self._added = [
            leaves.index(node) for node in plan.wanted if node.op is not Op.INPUT and node not in written
        ]

        def generate(module: "ir.Module") -> None:
            from gatewise.backends.cpu.sequence.entry import emit_kernel

            emit_kernel(module, config, plan, memory, kind)

        self._library = library.load(config, repr((key, kind, block, packs)), generate)
        self._run = threads.Kernel(self._library["run"])

    def bound(self, partition: Partition) -> Callable[[list[int]], None]:
        """A function of the words from `Header.SAVED` on, as `arguments` lists them."""
        working = partition.workers * (self._shared_bytes + partition.threads_per_group * self._private_bytes)
        working = at_length(working, partition.length)
        size = working + partition.step_table_bytes

        def call(words: list[int]) -> None:
            address, _ = scratch = pool.scratch(size)
            # The kernel counts in these bytes, which nothing else has seen.
            arguments = _packer(len(words))(partition.header, address, address + working, *words)
            threads.run_on(partition.members, self._run, arguments)
            del scratch

        return call

    def unwritten(self, batch: Batch) -> Sequence[int]:
        """The wanted gradients, by position among inputs and parameters, that the caller has to zero."""
        return self._added + self._inputs if batch.has_padding else self._added


class Program:
    """All kernels of one lowered step in one configuration. Each is compiled when it is first needed."""

    def __init__(self, step: Step, config: KernelConfig) -> None:
        self.step, self._nodes = step, walk(step.roots)
        self.output_sizes = [node.size for node in step.outputs]
        self._products = [node for node in self._nodes if node.op is Op.PRODUCT]
        is_plain = all(node.product.is_plain for node in self._products)
        self.config = config if is_plain else replace(config, storage=Storage.FLOAT)
        self._kernels: dict[tuple, Kernel] = {}

    @cached_property
    def _saved(self) -> tuple[Node, ...]:
        return choose_saved(self.step)

    @cached_property
    def _costs(self) -> Costs:
        """With the dynamic length still in them."""
        stages = plan_forward(self.step).schedule.stages[Phase.FORWARD]
        recurrent = [call.node for stage in stages for call in stage.products]
        matrices, states = (
            sum(node.args[1].size for node in self._products),
            sum(n.size for n in self.step.states),
        )
        loops = sum(8 * node.size for node in self._nodes if node.args and node.op is not Op.VIEW)
        fewest_rows = min(
            (at_length(node.product.rows, TYPICAL_LENGTH) for node in self._products), default=1
        )
        return Costs(
            work=loops + sum(node.args[1].size * node.product.rows for node in self._products),
            matrices=matrices,
            recurrent_matrices=sum(node.args[1].size for node in recurrent),
            recurrent_work=sum(node.args[1].size * node.product.rows for node in recurrent),
            block=block_size(at_length(states, TYPICAL_LENGTH), matrices, fewest_rows, self.config),
            saved_width=sum(node.size for node in self._saved),
            state_width=states,
            length=0,
        )

    def partition(
        self, batch: Batch, directions: int, most_threads: int, length: int = 0, reverse: bool = False
    ) -> Partition:
        """For a batch with at least one step. Backward must get the partition that forward had."""
        costs = self._costs
        if length:
            costs = Costs._make(at_length(cost, length) for cost in costs)._replace(length=length)
        return Partition(batch, directions, threads.most_members(most_threads), costs, self.config, reverse)

    def kernel(self, batch: Batch, kind: Pass, wanted: tuple[bool, ...] = ()) -> Kernel:
        """`wanted` says which of the step's inputs and parameters need a gradient."""
        packs = batch.row_steps > _UNPACKED
        kernel = self._kernels.get((kind, packs, wanted))
        if kernel is None:
            step = self.step
            if kind is Pass.BACKWARD:
                leaves = [
                    node for node, needed in zip(step.inputs + step.parameters, wanted, strict=True) if needed
                ]
                plan = plan_backward(step, self._saved, leaves)
            else:
                plan = plan_forward(step, self._saved if kind is Pass.TRAINING else ())
            config = self.config if packs else replace(self.config, storage=Storage.FLOAT)
            kernel = Kernel(plan, config, self._costs.block, packs, kind, f"{step.digest} {wanted}")
            self._kernels[kind, packs, wanted] = kernel
        return kernel


@lru_cache(maxsize=512)
def program(step: Step, itemsize: int, bfloat16: bool = False) -> Program:
    """`bfloat16` lets products round their factors to that type, where the processor gains by it."""
    target = default_target()
    return Program(
        step,
        KernelConfig(
            target, itemsize, Storage.BFLOAT16 if bfloat16 and target.has_bfloat16 else Storage.FLOAT
        ),
    )
