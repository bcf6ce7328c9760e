"""A job as an operator in a compiled or exported graph, whose sizes and lengths are known only when it runs.

`gatewise::scan` is what an exported graph holds: given real tensors, it does all that a layer's call does.
The compiler lowers it to `scan_forward` and `scan_backward`. Each takes a `Description` as JSON, the lengths
if any, and the job's tensors.
"""

import json
import weakref
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress, count
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gatewise.compat import is_forward_mode, is_placeholder
from gatewise.graph.node import Node, make
from gatewise.graph.step import Step
from gatewise.nn._execution.autograd import ReferenceLaunch
from gatewise.nn._execution.cpu import CpuLaunch
from gatewise.nn._execution.dispatch import launch_for
from gatewise.nn._execution.job import Job
from gatewise.nn._execution.sequences import padded_batch


class Description(NamedTuple):
    """What is fixed about a job while its graph lives."""

    step: Step
    directions: int
    batch_first: bool
    bfloat16: bool


@lru_cache(maxsize=512)
def _read(text: str) -> Description:
    settings = json.loads(text)
    data = settings.pop("step")
    nodes: list[Node] = []
    for op, args, shape, attr in data.pop("nodes"):
        nodes.append(make(op, tuple(nodes[index] for index in args), tuple(shape), attr))
    initial = tuple(data.pop("initial"))
    listed = {field: tuple(nodes[index] for index in indices) for field, indices in data.items()}
    return Description(Step(**listed, initial=initial), **settings)


def _job(text: str, lengths: Tensor | None, tensors: list[Tensor]) -> Job:
    step, directions, batch_first, bfloat16 = _read(text)
    *states, x = tensors[: len(step.states) + 1]
    shapes = [state.shape for state in states]
    return Job(step, padded_batch(x, batch_first, lengths), directions, shapes, bfloat16)


class OperatorLaunch(NamedTuple):
    """A job whose batch is a `SymbolicBatch`, as one operator."""

    job: Job

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        step, batch, directions, shapes, bfloat16 = self.job
        x = tensors[len(step.states)]
        states = [
            x.new_full(shape, value) if state is None else state
            for state, shape, value in zip(tensors, shapes, step.initial, strict=False)
        ]
        description = Description(step, directions, batch.batch_first, bfloat16)
        text = json.dumps(description._asdict(), default=Step.to_data)
        return torch.ops.gatewise.scan(text, batch.lengths, [*states, *tensors[len(states) :]])


def _scan(text: str, lengths: Tensor | None, tensors: list[Tensor]) -> list[Tensor]:
    if not any(map(is_placeholder, tensors)):
        return list(launch_for(_job(text, lengths, tensors), tensors)(tensors))
    if torch.onnx.is_in_onnx_export():
        from gatewise.nn._torch.onnx_export import onnx_scan

        step, directions, batch_first, _ = _read(text)
        return onnx_scan(step, directions, batch_first, lengths, tensors)
    saving = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _forward(text, lengths, tensors, saving)[:-1]


torch.library.define("gatewise::scan", "(str description, Tensor? lengths, Tensor[] tensors) -> Tensor[]")
torch.library.impl("gatewise::scan", "CompositeImplicitAutograd", _scan)

# What forward saves has a size that depends on the lengths and the threads, which a graph cannot express.
# The graph holds a handle in its place, and the values stay here for as long as the handle's memory lives.
_kept: dict[int, tuple[CpuLaunch, Tensor]] = {}
_serials = count()


@torch.library.custom_op("gatewise::scan_forward", mutates_args=())
def _forward(text: str, lengths: Tensor | None, tensors: list[Tensor], saving: bool) -> list[Tensor]:
    """The job's results, then the handle."""
    if is_forward_mode():
        raise RuntimeError("forward-mode AD cannot see into a compiled layer; call the layer itself")
    job, serial = _job(text, lengths, tensors), next(_serials)
    handle = torch.full((), serial, device="cpu")
    if not job.batch.tokens:
        return [*ReferenceLaunch(job)(tensors), handle]
    launch = CpuLaunch(job, tensors[0].dtype, torch.get_num_threads())
    results, saved = launch.forward(tensors, saving)
    if saving:
        _kept[serial] = launch, saved
        weakref.finalize(handle.untyped_storage(), _kept.pop, serial)
    return [*results, handle]


@_forward.register_fake
def _forward_shapes(text: str, lengths: Tensor | None, tensors: list[Tensor], saving: bool) -> list[Tensor]:
    step, directions, *_ = _read(text)
    *states, x = tensors[: len(step.states) + 1]
    shapes = [(*x.shape[:2], directions * node.size) for node in step.outputs] + [s.shape for s in states]
    return [*map(x.new_empty, shapes), x.new_empty((), dtype=torch.int64)]


@torch.library.custom_op("gatewise::scan_backward", mutates_args=())
def _backward(
    text: str,
    lengths: Tensor | None,
    tensors: list[Tensor],
    handle: Tensor,
    gradients: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """The gradients of those of the job's tensors that are `needed`."""
    if kept := _kept.get(int(handle)):
        found = kept[0].backward(tensors, kept[1], gradients, needed)
    elif (job := _job(text, lengths, tensors)).batch.tokens:
        # The handle has been moved, as offloading does, so its values are worked out again.
        launch = CpuLaunch(job, tensors[0].dtype, torch.get_num_threads())
        found = launch.backward(tensors, launch.forward(tensors, True)[1], gradients, needed)
    else:
        # Without a step, the final states are the initial ones.
        found = [
            final.clone(memory_format=torch.contiguous_format) for final in gradients[len(job.step.outputs) :]
        ]
        found += [tensor.new_zeros(tensor.shape) for tensor in tensors[len(found) :]]
    return cast(list[Tensor], list(compress(found, needed)))


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    *_, tensors, _, _, needed = arguments
    return [tensor.new_empty(tensor.shape) for tensor in compress(tensors, needed)]


def _keep_for_backward(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.text, lengths, tensors, _ = inputs
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(lengths, output[-1], *tensors)


def _gradients(ctx: Any, gradients: list[Tensor]) -> tuple:
    lengths, handle, *tensors = ctx.saved_tensors
    found = iter(_backward(ctx.text, lengths, tensors, handle, gradients[:-1], ctx.needed))
    return None, None, [next(found) if need else None for need in ctx.needed], None


_forward.register_autograd(_gradients, setup_context=_keep_for_backward)
