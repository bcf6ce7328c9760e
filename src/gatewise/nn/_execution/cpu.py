"""Tensors to and from the CPU kernels. Everything that a pointer will be trusted for is settled here."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.cpu.runtime.pool import borrow
from gatewise.backends.cpu.sequence.arguments import Pass
from gatewise.backends.cpu.sequence.kernel import program
from gatewise.graph.strides import at_length
from gatewise.nn._execution.autograd import KernelLaunch
from gatewise.nn._execution.job import Job

_address = Tensor.data_ptr
# The allocator keeps smaller blocks by itself.
_POOLED_FLOATS = 1 << 17


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"


def _readable(tensor: Tensor | None, size: int, dtype: torch.dtype) -> Tensor:
    """`tensor`, or a copy, from whose address a kernel may read `size` values."""
    if tensor is None or tensor.dtype is not dtype or not tensor.is_cpu or tensor.numel() != size:
        raise RuntimeError(f"expected {size} values of {dtype} on the CPU, got {_describe(tensor)}")
    # Sharded training frees the storage of weights, which keep their shape.
    if tensor.untyped_storage().nbytes() < (tensor.nbytes if tensor.is_contiguous() else 1):
        raise RuntimeError(f"the storage of {_describe(tensor)} has been freed")
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def _room(size: int, like: Tensor) -> Tensor:
    if size < _POOLED_FLOATS:
        return like.new_empty(size)
    return torch.frombuffer(borrow(size * like.element_size()), dtype=like.dtype)


class CpuLaunch(KernelLaunch):
    """A job with at least one row-step, ready to run on the kernels with a type and a number of threads."""

    def __init__(self, job: Job, dtype: torch.dtype, threads: int) -> None:
        step, batch, directions, _, bfloat16, length, reverse = self.job = job
        self.dtype, self.program = dtype, program(step, dtype.itemsize, bfloat16)
        self.partition = self.program.partition(batch, directions, threads, length, reverse)
        self.states, self.leaves = len(step.states), step.inputs + step.parameters
        self.output_shapes = [
            (*batch.shape, directions * at_length(node.size, length)) for node in step.outputs
        ]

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
        batch, states = self.job.batch, self.states
        x = tensors[states]
        allocate = x.new_zeros if batch.has_padding else x.new_empty
        outputs = [allocate(*shape) for shape in self.output_shapes]
        finals = [x.new_empty(*shape) for shape in self.job.state_shapes]
        saved = _room(self.partition.saved_floats, x) if saving else None
        words = [
            0 if t is None else _address(t)
            for t in (saved, *tensors[:states], *finals, *outputs, *tensors[states:])
        ]
        self.program.kernel(batch, Pass.TRAINING if saving else Pass.INFERENCE)(self.partition, words)
        return outputs + finals, saved

    def backward(
        self,
        tensors: Sequence[Tensor | None],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        batch, states, leaves, outputs = self.job.batch, self.states, self.leaves, len(self.output_shapes)
        tensors, saved = self._checked(tensors), _readable(saved, self.partition.saved_floats, self.dtype)
        wanted = tuple([any(needed[states + index :: len(leaves)]) for index in range(len(leaves))])
        kernel = self.program.kernel(batch, Pass.BACKWARD, wanted)

        # Both directions share a kernel, so each gets room for whatever either of them needs.
        results: list[Tensor | None] = [
            torch.empty_like(tensor, memory_format=torch.contiguous_format)
            if want and tensor is not None
            else None
            for tensor, want in zip(tensors, (*needed[:states], *wanted * self.job.directions), strict=True)
        ]
        for index in kernel.unwritten(batch):
            for result in results[states + index :: len(leaves)]:
                result.zero_()  # type: ignore[union-attr]

        # Tensors, None for one that is absent, and strides.
        listed: list[Any] = [saved, *tensors[:states]]
        for gradient, size in zip(gradients[outputs:], self.sizes, strict=False):
            listed.append(None if gradient is None else _readable(gradient, size, self.dtype))
        listed += results[:states]
        for shape, gradient in zip(self.output_shapes, gradients, strict=False):
            if gradient is None:
                listed += saved.new_zeros(shape[-1]), 0
            elif not any(gradient.stride()[:-1]):
                # The gradient of a sum is one row, repeated.
                listed += _readable(gradient[(0,) * len(batch.shape)], shape[-1], self.dtype), 0
            else:
                listed += _readable(gradient, batch.slots * shape[-1], self.dtype), shape[-1]
        for first in range(states, len(tensors), len(leaves)):
            listed += *tensors[first : first + len(leaves)], *results[first : first + len(leaves)]
        words = [item or 0 if item is None or type(item) is int else _address(item) for item in listed]
        kernel(self.partition, words)
        return results
