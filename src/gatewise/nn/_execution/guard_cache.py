"""Calls that repeat an earlier one skip its checks, which cost a short call more than its arithmetic does.

torch's own guards say in one step whether tensors have the same class, type, device, shape, strides and
dispatch state (autocast, transforms, a pending negation) as ones that passed before. Values are never kept.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gatewise.capture.torch.tracer import is_tracing
from gatewise.compat import is_transformed, tensor_guards
from gatewise.nn._execution.launch.dispatch import are_plain, fits_cpu_kernels
from gatewise.nn._execution.precision import autocast_type
from gatewise.nn._execution.prepared import PreparedCall

_MOST_KEYS, _MOST_VARIANTS = 1024, 6
_known: dict[Hashable, list[tuple[Callable[..., bool], PreparedCall]]] = {}


def _lie_in_memory(tensors: Sequence[Any]) -> bool:
    """The guards do not notice freed storage, and abort the process on a tensor that has no strides."""
    try:
        for tensor in tensors:
            if tensor.is_nested or tensor.untyped_storage().nbytes() < tensor.nbytes:
                return False
    except (AttributeError, RuntimeError):
        # No tensor at all, or a sparse one.
        return False
    return True


def recall(key: Hashable, tensors: Sequence[Any]) -> PreparedCall | None:
    """What `remember` was given for this key and tensors like these."""
    variants = _known.get((key, len(tensors)))
    if not variants or is_tracing() or is_transformed() or not _lie_in_memory(tensors):
        return None
    for guards, prepared in variants:
        if guards(*tensors):
            return prepared
    return None


def remember(
    key: Hashable, tensors: Sequence[Tensor], loose: Mapping[int, Sequence[int]], prepared: PreparedCall
) -> None:
    """Note that `prepared` has just run on `tensors`, if the CPU kernels could take those.

    For the tensor at each index in `loose`, the strides and the listed axes are left to the caller.
    """
    x = tensors[0]
    if (
        is_tracing()
        or autocast_type(x)
        or not (fits_cpu_kernels(x) and are_plain(tensors) and _lie_in_memory(tensors))
    ):
        return
    sizes: list[Any] = []
    strides: list[Any] = []
    for index, tensor in enumerate(tensors):
        if tensor.is_neg() or not (index in loose or tensor.is_contiguous()):
            return
        sizes.append([None if axis in loose.get(index, ()) else n for axis, n in enumerate(tensor.shape)])
        strides.append([None if index in loose else stride for stride in tensor.stride()])
    if len(_known) >= _MOST_KEYS:
        _known.clear()
    if guards := tensor_guards(tensors, sizes, strides):
        key = (key, len(tensors))
        _known[key] = [(guards, prepared), *_known.get(key, ())][:_MOST_VARIANTS]
