"""Compiled kernels as Python calls them. Callers pass addresses, and answer for what lies there."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.runtime import jit, threads
from gatewise.backends.cpu.runtime.pool import KEPT_BYTES, Scratch
from gatewise.backends.cpu.sequence.memory import Memory, block_tokens
from gatewise.backends.cpu.sequence.partition import Costs, Partition
from gatewise.backends.cpu.target import KernelConfig, Target, host
from gatewise.graph.node import Node, walk
from gatewise.graph.plan import Plan, plan_backward, plan_forward
from gatewise.graph.saving import choose_saved
from gatewise.graph.schedule import Phase
from gatewise.graph.step import Step

if TYPE_CHECKING:
    from llvmlite import ir
    from llvmlite.binding import ResourceTracker

# Up to this many tokens, a call reads the weights where they lie instead of packing them.
_UNPACKED_TOKENS = 8
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def default_target() -> Target:
    return host(os.environ.get("GATEWISE_CPU", ""))


_scratch = Scratch()


@cache
def routine(format: KernelConfig, name: str) -> "ResourceTracker":
    def generate(module: "ir.Module") -> None:
        from gatewise.backends.cpu.codegen.thread_group import emit_barrier
        from gatewise.backends.cpu.matmul.routines import ROUTINES

        {**ROUTINES, "barrier": emit_barrier}[name](module, format)

    code = jit.cached_object(format.target, repr((name, format)), generate)
    return jit.link(code, [name], threads.symbols())


def _routines_used(plan: Plan, memory: Memory, format: KernelConfig) -> set[str]:
    names = {"barrier"} | {"pack_transposed" if transposed else "pack" for _, transposed in memory.packed}
    for node in plan.schedule.products:
        names.add(
            "multiply_unpacked" if node.attr and (node.args[1], True) not in memory.packed else "multiply"
        )
    names |= {"multiply_outer"} if plan.weight_gradient_factors else set()
    return names | ({"narrow", "pack"} if format.bfloat16 else set())


class Kernel:
    def __init__(
        self, plan: Plan, format: KernelConfig, block: int, packs: bool, mode: str, key: str
    ) -> None:
        memory = Memory(plan, format, block, packs=packs)
        self._shared_bytes, self._private_bytes = (
            memory.shared * format.itemsize,
            memory.private * format.itemsize,
        )
        leaves = plan.step.inputs + plan.step.parameters
        wanted = [(leaves.index(node), node) for node in plan.wanted]
        self._input_gradients = [index for index, node in wanted if node.op == "input"]
        self._unused = [
            index
            for index, node in wanted
            if node.op != "input" and node not in {*plan.weight_gradient_factors, *plan.sums}
        ]

        def generate(module: "ir.Module") -> None:
            from gatewise.backends.cpu.sequence.entry import emit_kernel

            emit_kernel(module, format, plan, memory, backward=mode == "backward", saving=mode == "training")

        with jit.lock:
            code = jit.cached_object(format.target, repr((key, mode, block, packs, format)), generate)
            routines = {name: routine(format, name) for name in _routines_used(plan, memory, format)}
            self._library = jit.link(code, ["run", "run_in_pool"], threads.symbols(), routines)
        self._run, self._run_in_pool = _Run(self._library["run"]), self._library["run_in_pool"]

    def __call__(self, partition: Partition, words: list[int]) -> None:
        """`words` are those after the header, as `arguments` lists them."""
        working = partition.workers * (self._shared_bytes + partition.threads_per_group * self._private_bytes)
        size = working + partition.step_table_bytes
        scratch = _scratch if size <= KEPT_BYTES else Scratch()
        address = scratch.address if size <= scratch.size else scratch.grow(size)
        arguments = partition.header + array("q", [address, address + working, *words])
        if partition.threads == 1:
            self._run(arguments.buffer_info()[0], 0, 1)
        else:
            threads.run_on(partition.threads, self._run, self._run_in_pool, arguments.buffer_info()[0])

    def unwritten(self, batch: Batch) -> Sequence[int]:
        """The wanted gradients, by position among inputs and parameters, that the caller has to zero."""
        return self._unused + self._input_gradients if batch.has_padding else self._unused


class Program:
    """All kernels of one folded step in one format. Each is compiled when it is first needed."""

    def __init__(self, step: Step, format: KernelConfig) -> None:
        self.step, self.format = step, format
        self._kernels: dict[tuple, Kernel] = {}

    @cached_property
    def _saved(self) -> tuple[Node, ...]:
        return choose_saved(self.step)

    @cached_property
    def _costs(self) -> Costs:
        nodes = walk(self.step.roots)
        matrices = sum(node.args[1].size for node in nodes if node.op == "product")
        stages = plan_forward(self.step).schedule.stages[Phase.FORWARD]
        return Costs(
            work=matrices + sum(8 * node.size for node in nodes if node.args),
            matrices=matrices,
            recurrent_matrices=sum(node.args[1].size for stage in stages for node, _ in stage.products),
            block=block_tokens(self.step, matrices, self.format),
            saved_width=sum(node.size for node in self._saved),
            state_width=sum(state.size for state in self.step.states),
        )

    def partition(self, batch: Batch, directions: int, most_threads: int) -> Partition:
        """For a batch with at least one token. Backward must get the partition that forward had."""
        # Threads that wait for each other must not outnumber the cores.
        return Partition(batch, directions, min(most_threads, threads.cores()), self._costs, self.format)

    def kernel(self, batch: Batch, mode: str, wanted: tuple[bool, ...] = ()) -> Kernel:
        """`mode` is "inference", "training" (forward, saving) or "backward".

        `wanted` says which of the step's inputs and parameters need a gradient.
        """
        packs = batch.tokens > _UNPACKED_TOKENS
        kernel = self._kernels.get((mode, packs, wanted))
        if kernel is None:
            step = self.step
            if mode == "backward":
                leaves = [
                    node for node, needed in zip(step.inputs + step.parameters, wanted, strict=True) if needed
                ]
                plan = plan_backward(step, self._saved, leaves)
            else:
                plan = plan_forward(step, self._saved if mode == "training" else ())
            format = self.format if packs else replace(self.format, bfloat16=False)
            kernel = Kernel(plan, format, self._costs.block, packs, mode, f"{step.digest} {wanted}")
            self._kernels[mode, packs, wanted] = kernel
        return kernel


@lru_cache(maxsize=512)
def program(step: Step, itemsize: int, bfloat16: bool = False) -> Program:
    """`bfloat16` lets products round their factors to that type, where the processor gains by it."""
    target = default_target()
    return Program(step, KernelConfig(target, itemsize, bfloat16 and target.has_bfloat16))
