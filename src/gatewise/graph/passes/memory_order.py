"""Choose the order in which a loop goes over its axes, and its result lies in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from gatewise.graph.strides import TYPICAL_LENGTH, Shape, Strided, at_length, compose, dense_strides

# Choices assume the widest vectors, so that a graph does not depend on the processor.
_LANES = 16
# The arithmetic on a vector, counted in loads.
_ARITHMETIC = 3


class Access(NamedTuple):
    """One loop, with where it reads its batched operands and its parameters."""

    shape: Shape
    batched: list[Strided]
    parameters: list[Strided]


def _cost(access: Access, axis: int) -> float:
    """Of a loop whose vectors lie along `axis`."""
    run, operands = access.shape[axis], access.batched + access.parameters
    others = [other for other in range(len(access.shape)) if other != axis and access.shape[other] > 1]
    while follows := [a for a in others if all(o.strides[a] == o.strides[axis] * run for o in operands)]:
        run *= access.shape[follows[0]]
        others.remove(follows[0])
    run, loads = at_length(run, TYPICAL_LENGTH), float(_ARITHMETIC)
    for operand in access.batched:
        stride = operand.strides[axis]
        loads += 1 if stride in (0, 1) else 3 if abs(stride) <= 2 else min(run, _LANES)
    # A parameter can be transposed once for the whole call.
    loads += sum(1 if operand.strides[axis] in (0, 1) else 1.5 for operand in access.parameters)
    return at_length(Strided.dense(access.shape).size, TYPICAL_LENGTH) * -(-run // _LANES) / run * loads


def best_order(accesses: Sequence[Access]) -> list[int]:
    """For loops that write one value. Vectors lie along the last axis."""
    rank = len(accesses[0].shape)
    if rank < 2:
        return list(range(rank))
    last = min(reversed(range(rank)), key=lambda axis: sum(_cost(access, axis) for access in accesses))
    operands = [operand for access in accesses for operand in access.batched]
    model = max(
        operands, key=lambda o: (sum(map(bool, o.strides)), o.size), default=Strided.dense(accesses[0].shape)
    )
    others = [axis for axis in range(rank) if axis != last]
    if all(model.strides[axis] for axis in others):
        others.sort(key=lambda axis: -abs(model.strides[axis]))
    return [*others, last]


def readable_by(order: Sequence[int], shape: Shape, view: Strided) -> list[int]:
    """The nearest order in which axes stay neighbours where `view` runs from one into the next."""
    groups, dense = [[0]] if shape else [], dense_strides(shape)
    for axis in range(1, len(shape)):
        with_gap = Strided(shape, tuple(stride * (2 if at < axis else 1) for at, stride in enumerate(dense)))
        if compose(view, with_gap) is None:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return [axis for group in sorted(groups, key=lambda g: max(map(order.index, g))) for axis in group]
