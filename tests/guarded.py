"""Kernels with every buffer against a page that may not be touched, and NaN wherever garbage may be."""

import ctypes
import math
import mmap
import sys
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import numpy as np
import torch

from gatewise.backends.cpu.runtime import pool, threads
from gatewise.backends.cpu.sequence import partition
from gatewise.backends.cpu.sequence.kernel import Program
from gatewise.nn._execution.launch import cpu as kernels
from gatewise.nn._execution.launch.autograd import ReferenceLaunch
from gatewise.nn._execution.launch.cpu import CpuLaunch
from gatewise.nn._execution.launch.job import Job


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced_bytes(size, *, at_end=True):
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in (0, page + inner):
        _forbid(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page))
    return memory[page + (inner - size) * at_end :][:size]


def fenced(tensor, at_end, *, copy=True):
    if tensor is None:
        return None
    room = torch.frombuffer(fenced_bytes(tensor.nbytes, at_end=at_end), dtype=tensor.dtype).view(tensor.shape)
    return room.copy_(tensor.detach()) if copy else room


def _fenced_allocator(at_end):
    return lambda shape, dtype: lambda: fenced(torch.empty(shape, dtype=dtype), at_end, copy=False)


_program = cache(Program)


def free_cores(count):
    """As on a machine where so many cores are free, whatever runs beside the tests."""
    scheduler = threads._Scheduler(forked=False)
    scheduler.cores, scheduler.free, scheduler.due = 8, count, math.inf
    return patch.object(threads, "_scheduler", scheduler)


def on_kernels(job, tensors, gradients, config, *, thread_count=1, together=False, at_end=True):
    """Results without saving, results with it, and gradients, on `thread_count` threads however small the
    job."""
    tensors, gradients = ([fenced(tensor, at_end) for tensor in some] for some in (tensors, gradients))
    changes = [
        (kernels, "program", lambda step, *_: _program(step, config)),
        (kernels, "_allocator", _fenced_allocator(at_end)),
        (pool, "KEPT_BYTES", 0),
        (pool._scratch, "size", 0),
        (pool, "_aligned", lambda size: fenced_bytes(size, at_end=at_end)),
        (partition, "_WORK_PER_THREAD", 1),
        (partition, "_better_together", lambda *_: together),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        stack.enter_context(free_cores(thread_count))
        launch = CpuLaunch(job, {4: torch.float32, 8: torch.float64}[config.itemsize], thread_count)
        results, saved = launch.forward(tensors, True)
        found = launch.backward(tensors, saved, gradients, takes_gradient(job))
        return launch.forward(tensors, False)[0], results, [value for value in found if value is not None]


def takes_gradient(job):
    own = [node.op in ("input", "static", "parameter") for node in job.step.inputs + job.step.parameters]
    return [True] * len(job.step.states) + own * job.directions


def random_job(step, batch, directions, dtype):
    """A job, its tensors, and gradients for its results."""
    shapes = [(directions, batch.rows, node.size) for node in step.states]
    tensors = [torch.rand(shape) + 0.5 for shape in shapes]
    for _ in range(directions):
        for node in step.inputs:
            values = torch.randn(
                *((batch.rows,) if node.op in ("mask", "static") else batch.shape), node.size
            )
            tensors.append(values if node.op in ("input", "static") else (values > 0).float())
        tensors += [
            torch.randn(node.shape) / (2 * max(node.shape[-1:], default=1) ** 0.5) for node in step.parameters
        ]
    ends = [(*batch.shape, directions * node.size) for node in step.outputs] + shapes
    gradients = [torch.randn(shape, dtype=dtype) for shape in ends]
    return Job(step, batch, directions, shapes), [tensor.to(dtype) for tensor in tensors], gradients


def on_reference(job, tensors, gradients):
    """What `on_kernels` should give, from torch's operations and autograd in float64."""
    dtype = tensors[0].dtype
    leaves = [t.double().requires_grad_(need) for t, need in zip(tensors, takes_gradient(job), strict=True)]
    results = ReferenceLaunch(job)(leaves)
    loss = sum((result * gradient).sum() for result, gradient in zip(results, gradients, strict=True))
    found = torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad], materialize_grads=True)
    return [[tensor.detach().to(dtype) for tensor in some] for some in (results, results, found)]
