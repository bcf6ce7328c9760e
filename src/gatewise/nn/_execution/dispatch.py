"""Choose the back end for a job."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.compat import has_storage, is_transformed
from gatewise.extras import naming_extras
from gatewise.nn._execution.autograd import ReferenceLaunch
from gatewise.nn._execution.cpu import CpuLaunch
from gatewise.nn._execution.job import Job, Launch


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether kernels may work on these tensors' memory, unseen by torch."""
    return not is_transformed() and all(map(has_storage, tensors))


def fits_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.float64)


def launch_for(job: Job, tensors: Sequence[Any], backend: str | None = None) -> Launch:
    """The job's tensors all have the type and device of its first input."""
    x = tensors[len(job.step.states)]
    if backend == "triton":
        with naming_extras():
            from gatewise.nn._execution.gpu import TritonLaunch

        launch = TritonLaunch(job, x)
        return launch if job.batch.tokens and are_plain(tensors) else ReferenceLaunch(job)
    if backend is None and job.batch.tokens and fits_cpu_kernels(x) and are_plain(tensors):
        return CpuLaunch(job, x.dtype, torch.get_num_threads())
    return ReferenceLaunch(job)
