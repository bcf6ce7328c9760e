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
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gatewise.compat import is_forward_mode, is_placeholder
from gatewise.graph.ops import Op
from gatewise.graph.step import Step
from gatewise.nn._execution.launch.dispatch import launch_for
from gatewise.nn._execution.launch.job import Job
from gatewise.nn._execution.sequences import padded_batch
from gatewise.runtime import stored_graph


class Description(NamedTuple):
    """What is fixed about a job while its graph lives."""

    step: Step
    directions: int
    batch_first: bool
    bfloat16: bool
    reverse: bool = False


@lru_cache(maxsize=512)
def _written(description: Description) -> str:
    return json.dumps(description._asdict(), default=Step.to_data)


@lru_cache(maxsize=512)
def _read(text: str) -> Description:
    settings = json.loads(text)
    return Description(**settings | {"step": stored_graph.from_data(settings["step"])})


def _job(text: str, lengths: Tensor | None, tensors: list[Tensor]) -> Job:
    step, directions, batch_first, bfloat16, reverse = _read(text)
    *states, x = tensors[: len(step.states) + 1]
    shapes = [state.shape for state in states]
    return Job(step, padded_batch(x, batch_first, lengths), directions, shapes, bfloat16, 0, reverse)


class OperatorLaunch(NamedTuple):
    """A job whose batch is a `SymbolicBatch`, as one operator."""

    job: Job

    def __call__(self, tensors: Sequence[Any], checked: bool = False) -> Sequence[Tensor]:
        step, batch, directions, shapes, bfloat16, _, reverse = self.job
        x = tensors[len(step.states)]
        states = [
            x.new_full(shape, value) if state is None else state
            for state, shape, value in zip(tensors, shapes, step.initial, strict=False)
        ]
        description = Description(step, directions, batch.batch_first, bfloat16, reverse)
        return torch.ops.gatewise.scan(
            _written(description), batch.lengths, [*states, *tensors[len(states) :]]
        )


def _scan(text: str, lengths: Tensor | None, tensors: list[Tensor]) -> list[Tensor]:
    if not any(map(is_placeholder, tensors)):
        return list(launch_for(_job(text, lengths, tensors), tensors)(tensors))
    if torch.onnx.is_in_onnx_export():
        from gatewise.nn._torch.onnx_export import onnx_scan

        step, directions, batch_first, _, reverse = _read(text)
        return onnx_scan(step, directions, batch_first, reverse, lengths, tensors)
    saving = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return _forward(text, lengths, tensors, saving)[:-1]


torch.library.define("gatewise::scan", "(str description, Tensor? lengths, Tensor[] tensors) -> Tensor[]")
torch.library.impl("gatewise::scan", "CompositeImplicitAutograd", _scan)

# What forward saves has a size that depends on the lengths and the threads, which a graph cannot express.
# The graph holds a handle in its place, and autograd's record stays here for as long as the handle's memory
# lives.
_kept: dict[int, "_Record"] = {}
_serials = count()


class _Record(NamedTuple):
    leaves: list[Tensor]
    ends: list[GradientEdge | None]


def _run(
    text: str, lengths: Tensor | None, tensors: list[Tensor], saving: bool
) -> tuple[list[Tensor], _Record]:
    # An operator runs below autograd. Leaving inference mode brings it back.
    with torch.inference_mode(False) if saving else torch.no_grad():
        leaves = [tensor.detach().requires_grad_(saving) for tensor in tensors]
        job = _job(text, lengths, leaves)
        kinds = [
            node.op for node in job.step.states + (job.step.inputs + job.step.parameters) * job.directions
        ]
        given = [
            leaf.detach() if op in (Op.FLAG, Op.MASK) else leaf
            for leaf, op in zip(leaves, kinds, strict=True)
        ]
        results = launch_for(job, given)(given)
        ends = [get_gradient_edge(result) if result.requires_grad else None for result in results]
    return [result.detach().contiguous() for result in results], _Record(leaves, ends)


@torch.library.custom_op("gatewise::scan_forward", mutates_args=())
def _forward(text: str, lengths: Tensor | None, tensors: list[Tensor], saving: bool) -> list[Tensor]:
    """The job's results, then the handle."""
    if is_forward_mode():
        raise RuntimeError("forward-mode AD cannot see into a compiled layer; call the layer itself")
    serial = next(_serials)
    handle, (results, record) = torch.full((), serial, device="cpu"), _run(text, lengths, tensors, saving)
    if saving:
        _kept[serial] = record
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
    # A handle that has been moved, as offloading does, has lost its record.
    leaves, ends = _kept.get(int(handle)) or _run(text, lengths, tensors, True)[1]
    wanted, reached = list(compress(leaves, needed)), [end for end in ends if end]
    with torch.inference_mode(False), torch.no_grad():
        found = torch.autograd.grad(
            reached, wanted, list(compress(gradients, ends)), retain_graph=True, materialize_grads=True
        )
    # An operator's results may not share memory with anything else.
    seen = {gradient.untyped_storage().data_ptr() for gradient in gradients}
    results = []
    for gradient in found:
        is_shared = gradient.untyped_storage().data_ptr() in seen
        results.append(
            gradient.clone(memory_format=torch.contiguous_format) if is_shared else gradient.contiguous()
        )
        seen.add(gradient.untyped_storage().data_ptr())
    return results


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
