"""Tensors to and from the CPU kernels. Everything that a pointer will be trusted for is settled here."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.cpu.runtime.pool import borrow
from gatewise.backends.cpu.sequence.arguments import Pass
from gatewise.backends.cpu.sequence.kernel import program
from gatewise.compat import allocator
from gatewise.graph.strides import at_length
from gatewise.nn._execution.launch.autograd import KernelLaunch
from gatewise.nn._execution.launch.job import Job

_address, _allocator = Tensor.data_ptr, lru_cache(maxsize=4096)(allocator)
# The allocator keeps smaller blocks by itself.
_POOLED_FLOATS = 1 << 17


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"


def check_readable(tensor: Tensor | None, size: int, dtype: torch.dtype) -> Tensor:
    if tensor is None or tensor.dtype is not dtype or not tensor.is_cpu or tensor.numel() != size:
        raise RuntimeError(f"expected {size} values of {dtype} on the CPU, got {_describe(tensor)}")
    # Sharded training frees the storage of weights, which keep their shape.
    if tensor.untyped_storage().nbytes() < (size * dtype.itemsize if tensor.is_contiguous() else 1):
        raise RuntimeError(f"the storage of {_describe(tensor)} has been freed")
    return tensor


def _readable(tensor: Tensor | None, size: int, dtype: torch.dtype) -> Tensor:
    """`tensor`, or a copy, from whose address a kernel may read `size` values."""
    tensor = check_readable(tensor, size, dtype)
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def _room(size: int, dtype: torch.dtype) -> Tensor:
    if size < _POOLED_FLOATS:
        return _allocator((size,), dtype)()
    return torch.frombuffer(borrow(size * dtype.itemsize), dtype=dtype)


class CpuLaunch(KernelLaunch):
    """A job with at least one row-step, ready to run on the kernels with a type and a number of threads."""

    def __init__(self, job: Job, dtype: torch.dtype, threads: int) -> None:
        step, batch, directions, _, bfloat16, length, reverse = self.job = job
        self.dtype, self.program = dtype, program(step, dtype.itemsize, bfloat16)
        self.partition = self.program.partition(batch, directions, threads, length, reverse)
        self.states, self.leaves = len(step.states), step.inputs + step.parameters
        self.output_shapes = [
            (*batch.shape, directions * at_length(size, length)) for size in self.program.output_sizes
        ]
        self._allocators = [_allocator(shape, dtype) for shape in (*self.output_shapes, *job.state_shapes)]
        self._calls: dict[Any, Any] = {}

    @cached_property
    def sizes(self) -> list[int]:
        """The values in each of the job's tensors."""
        step, batch, directions, *_ = self.job
        states = [directions * batch.rows * node.size for node in step.states]
        sizes = states + directions * [node.size * self.job.copies(node) for node in self.leaves]
        return [at_length(size, self.job.length) for size in sizes]

    def _checked(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [
            None if tensor is None and index < self.states else _readable(tensor, size, self.dtype)
            for index, (tensor, size) in enumerate(zip(tensors, self.sizes, strict=True))
        ]

    def forward(
        self, tensors: Sequence[Any], saving: bool, checked: bool = False
    ) -> tuple[list[Tensor], Any]:
        if not checked:
            tensors = self._checked(tensors)
        if (call := self._calls.get(saving)) is None:
            kernel = self.program.kernel(self.job.batch, Pass.TRAINING if saving else Pass.INFERENCE)
            call = self._calls[saving] = kernel.bound(self.partition)
        results = [allocate() for allocate in self._allocators]
        if self.job.batch.has_padding:
            for output in results[: len(self.output_shapes)]:
                output.zero_()
        saved = _room(self.partition.saved_floats, self.dtype) if saving else None
        call([0 if t is None else _address(t) for t in (saved, *results, *tensors)])
        return results, saved

    def _plan_backward(
        self, needed: Sequence[bool]
    ) -> tuple[Callable[[list[int]], None], list[bool], list[int]]:
        """The call, which of the job's tensors get a gradient, and which of those have to start as zeros."""
        states, leaves, directions = self.states, len(self.leaves), self.job.directions
        # Both directions share a kernel, so each gets room for whatever either of them needs.
        wanted = tuple([any(needed[states + index :: leaves]) for index in range(leaves)])
        kernel = self.program.kernel(self.job.batch, Pass.BACKWARD, wanted)
        unwritten = kernel.unwritten(self.job.batch)
        zeroed = [
            states + direction * leaves + index for direction in range(directions) for index in unwritten
        ]
        return kernel.bound(self.partition), [*needed[:states], *wanted * directions], zeroed

    def backward(
        self,
        tensors: Sequence[Tensor | None],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        if (plan := self._calls.get(key := tuple(needed))) is None:
            plan = self._calls[key] = self._plan_backward(needed)
        (call, wanted, zeroed), batch, dtype = plan, self.job.batch, self.dtype
        tensors, saved = self._checked(tensors), _readable(saved, self.partition.saved_floats, dtype)
        results = [
            _allocator(tuple(tensor.shape), dtype)() if want and tensor is not None else None
            for tensor, want in zip(tensors, wanted, strict=True)
        ]
        for index in zeroed:
            results[index].zero_()  # type: ignore[union-attr]

        given: list[Tensor | None] = []
        strides = []
        for shape, gradient in zip(self.output_shapes, gradients, strict=False):
            is_one_row = gradient is None or not any(gradient.stride()[:-1])
            strides.append(0 if is_one_row else shape[-1])
            if gradient is None:
                given.append(saved.new_zeros(shape[-1]))
            elif is_one_row:
                # The gradient of a sum is one row, repeated.
                given.append(_readable(gradient[(0,) * len(batch.shape)], shape[-1], dtype))
            else:
                given.append(_readable(gradient, batch.slots * shape[-1], dtype))
        for gradient, size in zip(gradients[len(strides) :], self.sizes, strict=False):
            given.append(None if gradient is None else _readable(gradient, size, dtype))
        call([0 if t is None else _address(t) for t in (saved, *given, *tensors, *results)] + strides)
        return results
