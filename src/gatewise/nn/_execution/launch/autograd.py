"""A job under autograd: on torch's operations, or on kernels with the reference for what they cannot do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.backends import reference
from gatewise.compat import has_storage, is_transformed, plain_apply, untraced
from gatewise.graph.passes.dynamic_length import with_length
from gatewise.nn._execution.launch.job import Job


class ReferenceLaunch(NamedTuple):
    job: Job

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        return _on_reference(self.job, tensors)


class KernelLaunch(ABC):
    """A job with at least one row-step, on a back end that has a backward pass of its own."""

    job: Job

    @abstractmethod
    def forward(
        self, tensors: Sequence[Any], saving: bool, checked: bool = False
    ) -> tuple[list[Tensor], Any]:
        """The job's results, and if `saving` what `backward` will need."""

    @abstractmethod
    def backward(
        self,
        tensors: Sequence[Any],
        saved: Any,
        gradients: Sequence[Tensor | None],
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of those of the job's tensors that are `needed`, from those of its results."""

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            for tensor in reversed(tensors):
                if tensor is not None and tensor.requires_grad:
                    return _apply(self, checked, *tensors)
        return self.forward(tensors, False, checked)[0]


def _on_reference(job: Job, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    step, states = with_length(job.step, job.length), len(job.step.states)
    given: list[Any] = list(tensors)
    initial = [
        (given[states].new_full(shape, value) if state is None else state).reshape(
            job.directions, job.batch.rows, node.size
        )
        for state, node, shape, value in zip(given, step.states, job.state_shapes, step.initial, strict=False)
    ]
    runs = []
    for direction in range(job.directions):
        own = given[states + direction * (len(step.inputs) + len(step.parameters)) :]
        inputs, parameters = own[: len(step.inputs)], own[len(step.inputs) :][: len(step.parameters)]
        runs.append(
            reference.scan(
                step,
                job.batch,
                direction == 1 or job.reverse,
                inputs,
                [s[direction] for s in initial],
                parameters,
            )
        )
    outputs, finals = (zip(*results, strict=True) for results in zip(*runs, strict=True))
    return [torch.cat(sides, -1) for sides in outputs] + [
        torch.stack(sides).reshape(shape) for sides, shape in zip(finals, job.state_shapes, strict=True)
    ]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: KernelLaunch, checked: bool, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        results, saved = launch.forward(tensors, True, checked)
        ctx.launch = launch
        ctx.save_for_backward(saved, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        needed = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or is_transformed() or not all(map(has_storage, gradients)):
            return None, None, *_reference_gradients(ctx.launch.job, tensors, gradients, needed)
        return None, None, *ctx.launch.backward(tensors, saved, gradients, needed)


_apply = plain_apply(_Scan)


def _reference_gradients(
    job: Job, tensors: Sequence[Any], gradients: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Gradients that can be differentiated or batched again, by running the job once more."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each place, so that a tensor used in two gets each place's own share.
        views = [
            tensor.view_as(tensor) if need else tensor for tensor, need in zip(tensors, needed, strict=True)
        ]
        results = _on_reference(job, views)
    pairs = [(y, dy) for y, dy in zip(results, gradients, strict=True) if dy is not None and y.requires_grad]
    if not pairs:
        return [None] * len(tensors)
    wanted = [view for view, need in zip(views, needed, strict=True) if need]
    ends, end_gradients = [y for y, _ in pairs], [dy.to_dense() if dy.is_sparse else dy for _, dy in pairs]
    found = iter(torch.autograd.grad(ends, wanted, end_gradients, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]
