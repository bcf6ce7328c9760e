"""Choose the back end for a job."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.backends.reference import fold
from gatewise.capture.torch.tracer import is_capturing
from gatewise.compat import has_storage, is_transformed
from gatewise.extras import naming_extras
from gatewise.graph.passes.dynamic_length import with_length
from gatewise.graph.passes.lowering import lower
from gatewise.nn._execution.launch.autograd import ReferenceLaunch
from gatewise.nn._execution.launch.cpu import CpuLaunch
from gatewise.nn._execution.launch.job import Job, Launch
from gatewise.nn._execution.launch.matrix_states import matrix_launch


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether kernels may work on these tensors' memory, unseen by torch."""
    return not (is_transformed() or is_capturing()) and all(map(has_storage, tensors))


def fits_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.float64)


class _Folding(NamedTuple):
    """A launch of the lowered step, behind torch's arithmetic on the parameters."""

    job: Job
    lowered: Launch

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        step = self.job.step
        listed = list(tensors[: len(step.states)])
        for start in range(len(listed), len(tensors), len(step.inputs) + len(step.parameters)):
            middle = start + len(step.inputs)
            listed += tensors[start:middle]
            listed += fold(step, tensors[middle : middle + len(step.parameters)], tensors[start])
        return self.lowered(listed)


def _lowered(job: Job, prepare: Callable[[Job], Launch]) -> Launch:
    lowered = lower(job.step)
    launch = prepare(Job(lowered.step, *job[1:]))
    return launch if lowered.is_direct else _Folding(job, launch)


def cpu_launch(job: Job, dtype: torch.dtype, threads: int) -> Launch:
    return matrix_launch(job, dtype, threads, cpu_launch) or _lowered(
        job, lambda own: CpuLaunch(own, dtype, threads)
    )


def launch_for(job: Job, tensors: Sequence[Any], backend: str | None = None) -> Launch:
    """The job's tensors all have the type and device of its first input."""
    x = tensors[len(job.step.states)]
    if backend == "triton":
        with naming_extras():
            from gatewise.nn._execution.launch.gpu import TritonLaunch

        fixed = job._replace(step=with_length(job.step, job.length), length=0)
        launch = _lowered(fixed, lambda own: TritonLaunch(own, x))
        return launch if job.batch.row_steps and are_plain(tensors) else ReferenceLaunch(job)
    if backend is None and job.batch.row_steps and fits_cpu_kernels(x) and are_plain(tensors):
        return cpu_launch(job, x.dtype, torch.get_num_threads())
    return ReferenceLaunch(job)
