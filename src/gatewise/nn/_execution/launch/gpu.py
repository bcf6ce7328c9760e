"""Tensors to and from the Triton kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.triton.batch_tables import batch_tables
from gatewise.backends.triton.kernel import is_interpreted
from gatewise.backends.triton.run import TritonRun
from gatewise.graph.node import Node
from gatewise.nn._execution.launch.autograd import KernelLaunch
from gatewise.nn._execution.launch.job import Job


class TritonLaunch(KernelLaunch):
    """A job for the device of `x`. Running it takes at least one row-step."""

    def __init__(self, job: Job, x: Tensor) -> None:
        if x.dtype is not torch.float32:
            raise ValueError(
                f"backend='triton' computes in float32, also for half types, and cannot run {x.dtype}; "
                "use backend='reference'"
            )
        if not (x.is_cuda or (x.is_cpu and is_interpreted())):
            raise ValueError(
                f"backend='triton' needs tensors on a CUDA device, not on {x.device}; to try its kernels on "
                "the CPU, slowly, set TRITON_INTERPRET=1 before Python starts"
            )
        self.job, self.device = job, x.device
        self.states, self.leaves = len(job.step.states), job.step.inputs + job.step.parameters
        # The setting that torch's own products obey. Its older switches set this one too.
        allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.precision = "bfloat16" if job.bfloat16 else "tf32" if allows_tf32 else "float32"

    def forward(
        self, tensors: Sequence[Any], saving: bool, checked: bool = False
    ) -> tuple[list[Tensor], Any]:
        with self._on_device():
            outputs, finals, saved = self._triton_run(tensors).forward(saving)
        results = [output.view(*self.job.batch.shape, output[0].numel()) for output in outputs]
        results += [
            _state_out(final, shape) for final, shape in zip(finals, self.job.state_shapes, strict=True)
        ]
        # Autograd would not let a user change a view in place.
        return [result.detach() for result in results], saved

    def backward(
        self,
        tensors: Sequence[Any],
        saved: Tensor,
        gradients: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        step, batch, directions, *_ = self.job
        states, leaves, outputs = self.states, self.leaves, len(step.outputs)
        wanted = tuple(
            node for index, node in enumerate(leaves) if any(needed[states + index :: len(leaves)])
        )
        of_outputs = []
        for node, gradient in zip(step.outputs, gradients, strict=False):
            shape = (batch.slots, directions, node.size)
            of_outputs.append(saved.new_zeros(shape) if gradient is None else self._dense(gradient, shape))
        with self._on_device():
            run = self._triton_run(tensors)
            of_states, found = run.backward(saved, of_outputs, self._states_in(gradients[outputs:]), wanted)
        results: list[Tensor | None] = [
            _state_out(gradient, tensor.shape) if need else None
            for gradient, tensor, need in zip(of_states, tensors, needed, strict=False)
        ]
        for index, (tensor, need) in enumerate(zip(tensors[states:], needed[states:], strict=True)):
            direction, node = index // len(leaves), leaves[index % len(leaves)]
            results.append(
                found[node][:, direction].reshape(tensor.shape) if need and node in found else None
            )
        return results

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        # Triton launches on the current device, and autocast would round the library's products.
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with current, torch.autocast(self.device.type, enabled=False):
            yield

    def _dense(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`tensor`, or a copy, from whose address a kernel may read values of this shape."""
        if tensor.dtype is not torch.float32 or tensor.device != self.device:
            raise RuntimeError(
                f"expected torch.float32 on {self.device}, not {tensor.dtype} on {tensor.device}"
            )
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(f"the storage of a tensor of shape {tuple(tensor.shape)} has been freed")
        return tensor.reshape(shape).resolve_neg().contiguous()

    def _states_in(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        sides = (self.job.directions, self.job.batch.rows)
        return [
            None if tensor is None else self._dense(tensor, (*sides, node.size)).transpose(0, 1)
            for node, tensor in zip(self.job.step.states, tensors, strict=False)
        ]

    def _leaf(self, node: Node, sides: Sequence[Tensor]) -> Tensor:
        slots = self.job.copies(node)
        parts = [self._dense(side, (slots, 1, node.size)) for side in sides]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _triton_run(self, tensors: Sequence[Any]) -> TritonRun:
        step, batch, directions, *_ = self.job
        leaves = [
            self._leaf(node, tensors[self.states + index :: len(self.leaves)])
            for index, node in enumerate(self.leaves)
        ]
        tables = batch_tables(batch, (self.job.reverse, True)[:directions], self.device)
        return TritonRun(step, tables, self.precision, leaves, self._states_in(tensors))


def _state_out(state: Tensor, shape: Sequence[int]) -> Tensor:
    return state.transpose(0, 1).contiguous().view(*shape)
